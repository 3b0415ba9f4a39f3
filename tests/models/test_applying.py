import copy
import gc
import inspect
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import models
from support.models import CPU, Calling, Norm, Tiny, extracted, kernels, stand_in, workload
from torch import nn
from torch.testing import assert_close

from evolve.models.applying import Applied, Kernel, Patch
from evolve.models.tracing import names
from evolve.models.workloads import Workload

SHAPE = (4, 32)
DROPOUT = nn.functional.dropout  # a test that loads a problem switches it off for the whole process
EVERY_CALL = {"rmsnorm": 3, "softmax": 3, "swap_halves": 3}


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, extracted(workload(Tiny(), SHAPE), folder)


@pytest.fixture
def patched(problems):
    model = Tiny().eval()
    plain = copy.deepcopy(model)
    with torch.no_grad(), Applied(Patch(model, kernels(*problems))) as applied:
        yield model, plain, applied


def compiled_if(form, model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True) if form else model


def test_modules_helpers_and_operators_all_reach_their_kernels(patched):
    model, plain, applied = patched
    x = torch.randn(SHAPE)
    assert_close(model(x), plain(x))
    assert (applied.calls, applied.fallbacks) == (EVERY_CALL, {})


def test_it_can_be_undone_and_leaves_no_trace(problems):
    model, helper = Tiny(), models.swap_halves
    state, signature = list(model.state_dict()), inspect.signature(model.forward)
    applied = Applied(Patch(model, kernels(*problems)))
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (state, signature)
    applied.undo()
    with torch.no_grad():
        model(torch.randn(SHAPE))
    assert not any(applied.calls.values())
    assert models.swap_halves is helper
    assert not any("forward" in vars(module) for module in model.modules())


def test_it_stays_when_its_handle_is_dropped(problems):
    model, ours = Tiny(), kernels(*problems)
    Applied(Patch(model, ours))
    gc.collect()
    with torch.no_grad():
        model(torch.randn(SHAPE))
    assert [tensor.calls for tensor in ours] == [3, 3, 3]
    del model
    gc.collect()
    assert inspect.isfunction(models.swap_halves)


@pytest.mark.parametrize(
    "change",
    [
        lambda norm: norm.weight.mul_(3),
        lambda norm: setattr(norm.weight, "data", torch.arange(32.0)),
        lambda norm: setattr(norm, "weight", nn.Parameter(torch.arange(32.0))),
        lambda norm: norm.load_state_dict({"weight": torch.arange(32.0)}, assign=True),
    ],
)
def test_it_follows_a_change_of_weights(patched, change):
    model, plain, applied = patched
    before = model(x := torch.randn(SHAPE))
    for net in (model, plain):
        change(net.norms[2])
    assert_close(model(x), plain(x))
    assert not torch.allclose(model(x), before)
    assert applied.calls["rmsnorm"] == 9


def test_a_module_that_comes_to_compute_something_else_takes_its_own_path(patched):
    model, plain, applied = patched
    model(x := torch.randn(SHAPE))
    model.norms[0].eps = plain.norms[0].eps = 5.0
    assert_close(model(x), plain(x))
    assert applied.fallbacks == {"the call computes something other than the kernel": 1}


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(5, 32),
        torch.randn(32, 4).t(),
        torch.randn(4, 32).double(),
        torch.randn(129)[1:].view(SHAPE),
    ],
)
def test_a_layout_that_was_not_judged_takes_the_original_path(patched, x):
    model, plain, applied = patched
    assert_close(model.norms[0](x), plain.norms[0](x))
    assert applied.fallbacks == {"the kernel was not judged at these shapes, strides or dtypes": 1}


def test_calls_that_need_gradients_or_autocast_take_the_original_path(patched):
    model, plain, applied = patched
    x = torch.randn(SHAPE)
    with torch.enable_grad():
        for net in (model, plain):
            net(x)[0, 0].backward()
    assert_close(model.norms[0].weight.grad, plain.norms[0].weight.grad)
    with torch.autocast("cpu"):
        model(x)
    assert applied.fallbacks == {"the call needs gradients": 9, "autocast is on": 9}


def test_another_architecture_takes_the_original_path(problems):
    folder, manifest = problems
    winner = stand_in(folder, manifest.problems[0])
    elsewhere = replace(winner, bench=replace(winner.bench, facts={"vector instructions": "RVV"}))
    with torch.no_grad(), Applied(Patch(model := Tiny(), [Kernel(elsewhere, in_graphs=None)])) as applied:
        model(torch.randn(SHAPE))
    [reason] = applied.fallbacks
    assert reason.endswith("not RVV")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_of_the_original_model(patched, clone):
    model, plain, applied = patched
    other = clone(model)
    model.norms[0].weight.mul_(2)
    assert_close(other(x := torch.randn(SHAPE)), plain(x))
    assert not any(applied.calls.values())


def test_hooks_and_training_mode_of_a_fused_module_are_honoured(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(32), nn.Tanh())
    manifest = extracted(workload(model, SHAPE), tmp_path)
    x, seen = torch.randn(SHAPE), []
    with torch.no_grad(), Applied(Patch(model, kernels(tmp_path, manifest))) as applied:
        model(x)
        with model[1].register_forward_hook(lambda *_: seen.append(1)):
            model(x)
        model.train()(x)
    assert (applied.calls, seen) == ({"sequential": 1}, [1])
    assert model[0].num_batches_tracked == 1
    assert_close(model[0].running_mean, 0.1 * x.mean(0))


@pytest.mark.parametrize("form", [None, "traced", "opaque"])
def test_results_keep_the_strides_that_the_model_counts_on(tmp_path, form):
    model = Calling(lambda x: (x.permute(1, 2, 0) * 2, x.sum()))
    manifest = extracted(workload(model, (2, 3, 4)), tmp_path)
    expected = model(x := torch.randn(2, 3, 4))
    with Applied(Patch(model, kernels(tmp_path, manifest, form))) as applied:
        assert_close(compiled_if(form, model)(x), expected, check_stride=True)
    assert applied.calls == {"calling": 1}


@pytest.mark.parametrize("form", [None, "traced", "opaque"])
def test_a_kernel_that_returns_its_input_cannot_expose_it_to_a_write(tmp_path, form):
    model = Calling(lambda x: x.clone())
    [problem] = extracted(workload(model, SHAPE), tmp_path).problems
    lazy = Kernel(stand_in(tmp_path, problem, (".clone()", "")), in_graphs=form)
    with Applied(Patch(model, [lazy])):
        compiled_if(form, model)(x := torch.ones(SHAPE)).zero_()
    assert lazy.calls == 1
    assert x.all()


def test_kernels_run_inside_one_compiled_graph_and_other_shapes_beside_them(patched):
    model, plain, applied = patched
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for rows in (4, 7, 9, 4):
        assert_close(compiled(x := torch.randn(rows, 32)), plain(x))
    assert applied.calls == {name: 2 * calls for name, calls in EVERY_CALL.items()}
    for net in (model, plain):
        net.norms[2].weight = nn.Parameter(torch.arange(32.0))
    assert_close(compiled(x), plain(x))
    applied.undo()
    assert_close(compiled(x), plain(x))
    assert applied.calls["rmsnorm"] == 9


def test_a_traced_kernel_takes_the_originals_place_in_the_graph_at_its_own_shapes_alone(tmp_path):
    model = Norm(32)
    plain = copy.deepcopy(model)
    [problem] = extracted(workload(model, SHAPE), tmp_path).problems
    doubled = Kernel(stand_in(tmp_path, problem, ("return t", "return 2 * t")), in_graphs="traced")
    with torch.no_grad(), Applied(Patch(model, [doubled])):
        compiled = compiled_if("traced", model)
        for rows, factor in [(4, 2), (7, 1), (9, 1), (4, 2)]:
            assert_close(compiled(x := torch.randn(rows, 32)), factor * plain(x))
            model.weight = plain.weight = nn.Parameter(torch.randn(32))
    assert doubled.calls == 1


def test_a_kernel_that_is_not_kept_for_graphs_stays_out_of_them(tmp_path):
    model = Norm(32)
    [problem] = extracted(workload(model, SHAPE), tmp_path).problems
    kernel = Kernel(stand_in(tmp_path, problem), in_graphs=None)
    with torch.no_grad(), Applied(Patch(model, [kernel])):
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(x := torch.randn(SHAPE)), model(x))
    assert kernel.calls == 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.kept, self.wants_last = SimpleNamespace(gain=2.0), None, False
        self.activation, self.dropout = nn.GELU(), nn.Dropout(0.5, inplace=True)

    def forward(self, x):
        y = self.dropout(self.activation(x) * self.config.gain)
        if self.wants_last:
            self.last = y
        if self.kept is not None:
            self.kept.append(y)
        return y.sin()


@pytest.fixture
def block(tmp_path, monkeypatch):
    monkeypatch.setattr(nn.functional, "dropout", DROPOUT)
    names._table.cache_clear()
    manifest = extracted(workload(model := Block(), SHAPE), tmp_path)
    plain = copy.deepcopy(model)
    with torch.no_grad(), Applied(Patch(model, kernels(tmp_path, manifest))) as applied:
        model(torch.randn(SHAPE))
        assert applied.calls == {"block": 1}
        yield model, plain, applied


def seeded_call(model, x):
    torch.manual_seed(0)
    return model(x)


@pytest.mark.parametrize(
    ("change", "backend"),
    [
        (lambda net: setattr(net.config, "gain", 3.0), None),
        (lambda net: setattr(net, "activation", nn.Tanh()), None),
        (lambda net: net.dropout.train(), None),
        (lambda net: setattr(net, "activation", nn.Tanh()), "eager"),
        (lambda net: setattr(net.activation, "approximate", "tanh"), "eager"),
        (lambda net: net.dropout.train(), "eager"),
    ],
)
def test_a_change_within_a_module_is_followed(block, change, backend):
    model, plain, applied = block
    torch.compiler.reset()
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    run(x := torch.randn(SHAPE))
    for net in (model, plain):
        change(net)
    assert torch.equal(seeded_call(run, x), seeded_call(plain, x))
    assert applied.calls == {"block": 2}


def test_side_effects_that_are_switched_on_later_happen_once_for_each_call(block):
    model, _, _ = block
    model.kept = []
    y = model(x := torch.randn(SHAPE))
    assert [torch.equal(tensor.sin(), y) for tensor in model.kept] == [True]
    model.kept, model.wants_last = None, True
    assert torch.equal(model(x), model.last.sin())


def test_transforms_take_the_original_path(patched):
    model, plain, applied = patched
    x = torch.randn(2, *SHAPE)
    assert_close(torch.vmap(model)(x), torch.vmap(plain)(x))
    assert_close(*(torch.func.jvp(net, (x[0],), (x[1],)) for net in (model, plain)))
    assert not any(applied.calls.values())


def test_a_constant_of_another_type_takes_the_original_path(tmp_path):
    model, x = Calling(lambda x, k: x * k + x), torch.arange(64)
    manifest = extracted(Workload(model, CPU, driver=lambda model: model(x, 2)), tmp_path)
    with Patch(model, found := kernels(tmp_path, manifest)).on():
        assert [model(x, k).dtype for k in (2, 2.0)] == [torch.int64, torch.float32]
    assert found[0].calls == 1
