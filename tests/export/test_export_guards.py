"""An export computes what its reference computes, in training and after any change to the model."""

import copy
import gc
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.judging import kernel, problem
from support.stored import SHAPE, Stored
from torch.testing import assert_close

from evolve.export import module
from evolve.intake import project
from evolve.problems.loading import FUNCTIONAL_DROPOUTS
from evolve.runtime.checking import import_file
from evolve.runtime.overlap import any_overlap
from evolve.runtime.serializer import Serializer

pytestmark = pytest.mark.usefixtures("surveyed_here")
LAYERS = """
    self.a, self.b, self.scale, self._sizes = nn.Linear(4, 4), nn.Linear(4, 4), 2.0, [1.0]
    self.register_buffer("mask", torch.tensor([1.0, 0, 1, 0]))
"""
FORWARD = "return self.b(self.a(x)) * self.scale * self._sizes[0] * self.mask"
DROPOUTS = {name: getattr(torch.nn.functional, name) for name in FUNCTIONAL_DROPOUTS}
X = torch.linspace(-1, 1, 32).view(8, 4)


@pytest.fixture
def export_sources(tmp_path, monkeypatch):
    """Exports a kernel, and imports it here. Reading a problem switches dropout off, which is undone."""

    def write_and_import(problem_source, kernel_source, overwrites=()):
        facts = {"vector instructions": torch.backends.cpu.get_cpu_capability()}
        campaign = Stored(
            tmp_path / "run", problem_source, replace(SHAPE, overwrites=overwrites), facts=facts
        )
        campaign.grow(kernel_source, 50)
        campaign.export(tmp_path / "fast.py")
        for name, function in DROPOUTS.items():
            monkeypatch.setattr(torch.nn.functional, name, function)
        return import_file(tmp_path / "fast.py")

    monkeypatch.setattr(module, "test", lambda *_: "")  # gathering the code of these two takes seconds
    monkeypatch.setattr(module, "benchmark", lambda *_: "")
    return write_and_import


@pytest.fixture
def export(export_sources):
    return lambda forward, init="", kernel_forward=None, kernel_init=None: export_sources(
        problem(forward, "torch.randn(8, 4)", init=init),
        kernel(kernel_forward or forward, init=kernel_init or init),
    )


def target_of(fast, model, call=None):
    """Where a call goes, once it is seen to return what the reference does."""
    fast.calls.clear()
    with torch.no_grad():
        assert_close(
            (model if call is None else call)(X), fast._bundle.problem.module.Model.forward(model, X)
        )
    [target] = fast.calls
    return target


def fused_step(model):
    model(X).sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.5, fused=True).step()


def test_it_is_right_after_any_change_to_the_model(export):
    fast = export(
        FORWARD, LAYERS, FORWARD.replace("self.mask", "self.evens"), f"{LAYERS}    self.evens = self.mask + 0"
    )
    changes = {
        "kernel": [
            fused_step,
            lambda model: model.a.weight.data.mul_(2),
            lambda model: model.b.bias.detach().numpy().fill(3),
            lambda model: setattr(model.a.weight, "data", torch.randn(4, 4)),
            lambda model: model.load_state_dict(fast.ModelNew().state_dict(), assign=True),
            lambda model: setattr(model, "a_note", "of the user's"),
            lambda model: model.eval(),
        ],
        "reference": [
            lambda model: setattr(model, "scale", 3.0),
            lambda model: model._sizes.insert(0, 5.0),
            lambda model: model.mask.data.fill_(1),
            lambda model: setattr(model.a.weight, "data", model.a.weight.data.t()),
            lambda model: setattr(model.b, "weight", model.a.weight),
            lambda model: model.a.register_forward_hook(lambda *_: torch.ones(8, 4)),
            lambda model: setattr(model.a, "forward", torch.relu),
            lambda model: torch.nn.utils.parametrizations.weight_norm(model.a),
        ],
    }
    for target, ways in changes.items():
        for number, change in enumerate(ways):
            model = fast.ModelNew()
            assert target_of(fast, model) == "kernel"
            change(model)
            assert target_of(fast, model) == target, (number, fast.fallbacks)
    assert target_of(fast, copy.deepcopy(fast.ModelNew())) == "kernel"


@pytest.mark.parametrize(
    "keeping",
    [
        "if not hasattr(self, 'kept'): self.kept = self.a.bias.clone()",
        "self.kept = self.view",
        "if not hasattr(self, 'kept'): self.a.bias.mul_(2)\nself.kept = self.a.bias / 2",
    ],
    ids=["a copy", "a view from its constructor", "a repack in place"],
)
def test_a_kernel_that_keeps_weights_runs_only_once_they_are_frozen(export, keeping):
    init = "self.a = nn.Linear(4, 4)"
    forward = f"{keeping}\nreturn x @ self.a.weight.t() + self.kept"
    fast = export("return self.a(x)", init, forward, f"{init}\nself.view = self.a.bias.detach()[:]")
    model = fast.ModelNew()
    before = copy.deepcopy(model.state_dict())
    assert target_of(fast, model) == "reference"
    assert_close(model.state_dict(), before)
    assert target_of(fast, model.freeze()) == "kernel"
    model.a.bias.data.add_(1)
    model.refresh()
    assert target_of(fast, model) == "kernel"


def test_a_frozen_model_follows_a_load_into_one_layer_and_any_model_a_global_hook(export):
    init = "self.a = nn.Linear(4, 4)"
    keeping = "if not hasattr(self, 'kept'): self.kept = self.a.bias.clone()"
    fast = export("return self.a(x)", init, f"{keeping}\nreturn x @ self.a.weight.t() + self.kept")
    with torch.inference_mode():
        for model in (frozen := fast.ModelNew().freeze(), copy.deepcopy(frozen)):
            for source, part in [(torch.nn.Linear(4, 4), model.a), (fast.ModelNew(), model)]:
                assert target_of(fast, model) == "kernel"
                part.load_state_dict(source.state_dict())
            assert target_of(fast, model) == "kernel"
        with torch.nn.modules.module.register_module_forward_hook(
            lambda layer, _, out: out if layer is model else -out
        ):
            assert target_of(fast, model) == "reference"
        assert target_of(fast, model) == "kernel"


OPS = """
def raw(x, total, w, alpha=0.5, beta=1):
    x, sums, w = (tensor.detach().numpy() for tensor in (x, total, w))
    scale = w.copy()
    sums += alpha * x
    return torch.from_numpy(beta * sums * scale)

def plain(x, total, w, alpha=0.5):
    return total.add_(alpha * x) * w
"""


def test_a_function_keeps_its_guards_for_arguments_that_were_not_judged(
    export_sources, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("ops.py").write_text(f"import torch\n{OPS}")
    torch.save([(X, X + 1, X[0].clone())], "calls.pt")
    project.init(Path("out"), "ops.py:raw", "ops.py:plain", Path("calls.pt"), None)
    sources = (Path("out", name).read_text() for name in ("problem.py", "seed.py"))
    fast = export_sources(*sources, overwrites=("input[1]",))
    x, w = X.clone().requires_grad_(), torch.ones(4)

    assert_close(fast.raw(X, X + 1, w, alpha=2), 3 * X + 1)
    assert fast.calls == {"seed": 1}
    assert_close(torch.autograd.grad(fast.raw(x, X + 1, w, alpha=2).sum(), x)[0], torch.full_like(X, 2))
    for call in (fast.raw, torch.compile(fast.raw, backend="eager")):
        total = X + 1
        assert_close(call(X, total, total[5], alpha=2), (3 * X + 1) * (3 * X + 1)[5])

    loss = (x * total).sum()
    fast.raw(X, total, w, alpha=2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for arguments in [(x, total, w), (X, total, total[5])]:
        with pytest.raises(RuntimeError, match="the reference does not take these arguments"):
            fast.raw(*arguments, beta=2)


def test_the_tensors_in_any_mapping_are_checked(export_sources):
    forward = "return x['a'] * 2"
    fast = export_sources(problem(forward, "{'a': torch.randn(8, 4)}"), kernel(forward))
    model = fast.ModelNew()
    for x in (X, X.t().contiguous().t()):  # they print alike
        model(UserDict(a=x))
    assert fast.calls == {"kernel": 1, "reference": 1}


def test_a_call_that_needs_gradients_gets_the_references(export):
    fast = export("return self.a(x)", "self.a = nn.Linear(4, 4)", "return self.a(x).detach()")
    model = fast.ModelNew()
    for call in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        [found] = torch.autograd.grad(call(X).sum(), model.a.weight)
        assert_close(found, X.sum(0).expand(4, 4))
    model.requires_grad_(False)
    assert_close(torch.func.jvp(model, (X,), (X,))[1], X @ model.a.weight.t())
    assert_close(torch.vmap(model)(X[None]), model.a(X)[None])


@pytest.mark.parametrize(
    ("forward", "init", "in_eval"),
    [
        ("return self.drop(x)", "self.drop = nn.Dropout(0.5)", "kernel"),
        ("return F.dropout(x, 0.5, self.training)", "", "kernel"),
        ("return F.dropout(x, 0.5)", "", "reference"),
    ],
)
def test_dropout_drops(export, forward, init, in_eval):
    fast = export(forward, init, "return x.clone()")
    model = fast.ModelNew()
    with torch.no_grad():
        for call in (model, model, torch.compile(model, fullgraph=True, backend="aot_eager")):
            torch.manual_seed(0)
            found = call(X)
            torch.manual_seed(0)
            assert_close(found, torch.dropout(X, 0.5, train=True))
        assert (model(torch.ones(99, 4)) == 0).any()  # in a call that falls back anyway
        fast.calls.clear()
        assert (model.eval()(X) == 0).any() == (in_eval == "reference")
    assert fast.calls == {in_eval: 1}


def test_a_users_function_still_drops_after_init_and_export(export_sources, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops.py").write_text(
        "import torch.nn.functional as F\ndef noisy(x):\n    return F.dropout(x, 0.5) * 2"
    )
    torch.save([(X,)], "calls.pt")
    project.init(Path("out"), "ops.py:noisy", "ops.py:noisy", Path("calls.pt"), None)
    fast = export_sources(Path("out/problem.py").read_text(), Path("out/seed.py").read_text())
    for x in (X, X, X.double(), X[:5]):
        torch.manual_seed(0)
        found = fast.noisy(x)
        torch.manual_seed(0)
        assert_close(found, torch.dropout(x, 0.5, train=True) * 2)


@pytest.mark.parametrize(
    ("forward", "init"),
    [
        ("return self.norm(x)", "self.norm = nn.BatchNorm1d(4)"),
        (
            "return F.batch_norm(x, self.running_mean, self.running_var, training=True)",
            "self.register_buffer('running_mean', torch.zeros(4))\n"
            "self.register_buffer('running_var', torch.ones(4))",
        ),
    ],
    ids=["a layer", "a function"],
)
def test_batch_norm_updates_its_statistics_unless_they_are_frozen(export, forward, init):
    fast = export(forward, init)
    model, reference = fast.ModelNew(), fast._bundle.problem.module.Model()
    with torch.no_grad():
        for x in (X, X + 1, X[:5]):
            assert_close(model(x), reference(x))
    assert_close(model.state_dict(), reference.state_dict())
    assert target_of(fast, model.freeze()) == "kernel"


def test_compiled_models_share_a_graph_and_each_follows_its_own_changes(export):
    fast = export("return x * self.scale", "self.scale = 2.0")
    torch.compiler.reset()
    models = [fast.ModelNew() for _ in range(12)]  # more than torch.compile would compile apart
    models[5].scale = 3.0
    compiled = [torch.compile(model, fullgraph=True, backend="aot_eager") for model in models]
    targets = [target_of(fast, *pair) for pair in zip(models, compiled, strict=True)]
    assert targets == ["kernel"] * 5 + ["reference"] + ["kernel"] * 6
    with torch.autocast("cpu"):
        assert target_of(fast, models[0], torch.compile(models[0], backend="aot_eager")) == "reference"


def test_threads_call_a_kernel_with_scratch_space_one_at_a_time(export):
    fast = export("return x * 2", "", "self.scratch = x\ntime.sleep(0.01)\nreturn self.scratch * 2")
    (model := fast.ModelNew())(X)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, [X + 1, X + 2, X + 3])), [2 * X + 2, 2 * X + 4, 2 * X + 6])
    assert fast.calls == {"kernel": 4}


@pytest.mark.gpu
def test_a_call_waits_for_the_last_one_on_another_stream():
    scratch = torch.zeros(1, device="cuda")

    def add_slowly():
        before = scratch.clone()
        torch.cuda._sleep(10**7)
        scratch.copy_(before + 1)

    call = Serializer().wrap(add_slowly, scratch.device)
    for _ in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            call()
    torch.cuda.synchronize()
    assert scratch.item() == 4


views = st.tuples(st.integers(0, 30), *[st.tuples(st.integers(1, 3), st.integers(0, 12))] * 2)


@given(views, views)
@settings(deadline=None)
def test_no_overlap_is_missed(first, second):
    memory = torch.arange(100)
    ours, theirs = (memory.as_strided(*zip(*axes, strict=True), at) for at, *axes in (first, second))
    if set(ours.flatten().tolist()) & set(theirs.flatten().tolist()):
        assert any_overlap([ours], [theirs])


def test_slices_of_one_projection_do_not_overlap():
    q, k, v = torch.zeros(2, 7, 12, 8).split([8, 2, 2], dim=2)
    assert not any_overlap([q, k], [v])
    assert any_overlap([torch.from_numpy(k.numpy()[:, 1:])], [k])


def test_each_set_of_fixed_inputs_is_repacked_once_and_again_after_a_write(export_sources):
    source = problem("return x @ w.T", "torch.randn(8, 4), torch.randn(3, 4)", "x, w")
    repacking = """
        if not hasattr(self, "packed"):
            self.packed = w.T.clone()
            MODELS.append(weakref.ref(self))
        return x @ self.packed
    """
    fast = export_sources(
        source + "def get_fixed_inputs(): return [1]",
        kernel(repacking, "x, w", top="import weakref; MODELS = []"),
    )
    model, layers, models = (
        fast.ModelNew(),
        [torch.randn(3, 4), torch.randn(3, 4)],
        fast._bundle.kernel.module.MODELS,
    )

    def call_each():
        for weight in layers * 2:
            assert_close(model(X, weight[:]), X @ weight.T)

    call_each()
    assert len(models) == 2
    layers[0].mul_(2)
    call_each()
    assert len(models) == 3
    layers[0].data.mul_(2)
    model.refresh()
    call_each()
    gc.collect()
    for _ in range(3):  # a new tensor may get the address of the one that was freed
        layers.pop()
        layers.append(torch.randn(3, 4))
        call_each()
    assert sum(bool(alive()) for alive in models) == 2 and set(fast.calls) == {"kernel"}


def test_a_kernel_follows_a_weight_of_8_bit_floats(export):
    init = "self.weight = nn.Parameter(torch.randn(4, 4).to(torch.float8_e4m3fn), requires_grad=False)"
    fast = export("return x @ self.weight.float()", init)
    model = fast.ModelNew()
    assert target_of(fast, model) == "kernel"
    model.weight.data.copy_(torch.randn(4, 4))
    assert target_of(fast, model) == "kernel"
