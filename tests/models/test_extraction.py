import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from support.command import python
from support.models import Calling, Norm, Tiny, extracted, loaded, workload
from torch import nn
from torch.testing import assert_close

from evolve import UsageError
from evolve.models import extraction
from evolve.models.extraction import clock, seeds
from evolve.models.manifest import Manifest
from evolve.models.workloads import Workload
from evolve.problems.library import OPTIONAL_SEED, SHIPPED

X, HEADS, ANGLES = (2, 5, 16), (2, 4, 6, 8), (6, 4)
LABELS = torch.tensor([[1, 15, -100, 0, 2]] * 2)
llama = runpy.run_path(str(SHIPPED / "models/llama.py"))


def w(*shape):
    return nn.Parameter(torch.randn(shape))


def attention_by_hand(q, k, v):
    scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
    future = torch.ones(6, 6, dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ v


def layernorm_by_hand(x, shift, scale):
    return (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-12).sqrt() * scale + shift


def rotate_halves(x, cos, sin):
    left, right = x.chunk(2, dim=-1)
    return torch.cat((left * cos - right * sin, left * sin + right * cos), dim=-1)


class RMSNorm(Norm):
    """Its name is a lie."""

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * (1 + self.weight)


OPERATORS = [
    ("matmul", nn.Linear(16, 8), [X]),
    ("matmul", Calling(lambda a, b: torch.einsum("bik,kj->bij", a, b)), [X, (16, 3)]),
    ("softmax", nn.Softmax(-1), [X]),
    ("softmax", Calling(lambda x: (x - x.logsumexp(-1, True)).exp()), [X]),
    ("layernorm", nn.LayerNorm(16, eps=1e-3), [X]),
    ("layernorm", nn.LayerNorm(16, elementwise_affine=False), [X]),
    ("layernorm", Calling(layernorm_by_hand, shift=w(16), scale=w(16)), [X]),
    ("rmsnorm", nn.RMSNorm(16), [X]),
    ("rmsnorm", Norm(16, eps=0.01), [X]),
    (
        "flash_attention",
        Calling(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)),
        [HEADS] * 3,
    ),
    ("flash_attention", Calling(attention_by_hand), [HEADS] * 3),
    (
        "flash_attention",
        Calling(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)),
        [HEADS, (2, 2, 6, 8), (2, 2, 6, 8)],
    ),
    ("fused_mlp", llama["FeedForward"](16, 24), [X]),
    ("cross_entropy", nn.CrossEntropyLoss(), [(10, 16), LABELS.flatten()]),
    ("cross_entropy", Calling(lambda x, y: F.cross_entropy(x.transpose(1, 2), y)), [X, LABELS]),
    ("rotary_embedding", Calling(llama["rotate"]), [HEADS, ANGLES, ANGLES]),
    (
        "rotary_embedding",
        Calling(lambda q, k, *angles: [llama["rotate"](tensor, *angles) for tensor in (q, k)]),
        [(2, 6, 4, 8), (2, 6, 2, 8), (6, 1, 4), (6, 1, 4)],
    ),
    ("reduce", Calling(lambda x: x.sum(-1)), [X]),
]
LOOKALIKES = [
    (RMSNorm(16), [X]),
    (nn.Softmax(1), [X]),
    (Calling(lambda x: (0.99 * (x - x.logsumexp(-1, True))).exp()), [X]),
    (Calling(lambda x, g: x / (x.pow(2).mean(-1, True).sqrt() + 1e-5) * g, g=w(16)), [X]),
    (Calling(lambda x: (x - x.mean(-1, True)) / (x.var(-1, True, True) + 1e-5).sqrt()), [X]),
    (Calling(F.scaled_dot_product_attention), [HEADS] * 3),
    (Calling(rotate_halves), [HEADS, ANGLES, ANGLES]),
    (nn.CrossEntropyLoss(label_smoothing=0.1), [(10, 16), LABELS.flatten()]),
]


@pytest.mark.parametrize(("operator", "model", "inputs"), OPERATORS)
def test_an_operator_is_known_by_what_it_computes(tmp_path, operator, model, inputs):
    [problem] = extracted(workload(model, *inputs), tmp_path).problems
    assert problem.operator == operator


@pytest.mark.parametrize(("model", "inputs"), LOOKALIKES)
def test_what_only_resembles_an_operator_gets_a_problem_of_its_own(tmp_path, model, inputs):
    [problem] = extracted(workload(model, *inputs), tmp_path).problems
    assert (problem.operator, problem.seeds) == (None, ())


def test_a_gated_mlp_with_another_activation_is_not_the_librarys(tmp_path):
    def geglu(x, gate, up, down):
        return F.linear(F.gelu(F.linear(x, gate)) * F.linear(x, up), down)

    model = nn.Sequential(Calling(geglu, gate=w(24, 16), up=w(24, 16), down=w(16, 24)), nn.Tanh())
    found = extracted(workload(model, X), tmp_path).problems
    assert {(item.name, item.operator) for item in found} == {("calling", None), ("tanh", None)}


def test_every_fitted_triton_seed_computes_its_problem(tmp_path, monkeypatch):
    """In Triton's interpreter, which must be chosen before Triton is imported."""
    monkeypatch.setattr(seeds, "DEVICE_BACKENDS", {"cpu": ("triton",)})
    for number, (_, model, inputs) in enumerate(OPERATORS):
        assert (
            "seed_triton.py" in extracted(workload(model, *inputs), tmp_path / str(number)).problems[0].seeds
        )
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    script = """
        import runpy, sys, torch
        from pathlib import Path
        for path in Path(sys.argv[1]).glob("*/*/seed_triton.py"):
            problem = runpy.run_path(path.with_name("problem.py"))
            inputs = problem["get_inputs"]()
            ours = runpy.run_path(path)["ModelNew"]()(*inputs)
            torch.testing.assert_close(ours, problem["Model"]()(*inputs), rtol=1e-4, atol=1e-4, msg=str(path))
            print(path)
    """
    assert len(python(script, tmp_path).split()) == len(OPERATORS)


def test_half_types_get_the_cuda_seeds_and_the_winners_with_the_models_constants(tmp_path, monkeypatch):
    monkeypatch.setattr(seeds, "DEVICE_BACKENDS", {"cpu": ("triton", "cuda")})
    model = nn.Sequential(Norm(16, eps=0.01), llama["FeedForward"](16, 24)).bfloat16()
    found = extracted(workload(model, torch.randn(X).bfloat16()), tmp_path).problems
    assert {item.seeds for item in found} == {("seed_cuda.py", "seed_triton.py", "seed_showcase.py")}
    for path in tmp_path.glob("*/seed*.py"):
        text = path.read_text()
        compile(text, path, "exec")
        assert text.startswith(OPTIONAL_SEED)
        assert "nn.Parameter" not in text and "nn.Linear" not in text and "1e-6" not in text
        assert ("1e-02" in text) == (path.parent.name == "rmsnorm")


def test_repeated_layers_are_one_problem_and_other_constants_make_another(tmp_path):
    model = Tiny()
    model.norms[1].eps = 0.5
    manifest = extracted(workload(model, (4, 32)), tmp_path)
    norms = {
        tuple(place.module for place in problem.places)
        for problem in manifest.problems
        if problem.operator == "rmsnorm"
    }
    assert norms == {("norms.0", "norms.2"), ("norms.1",)}
    assert Manifest.read(tmp_path) == manifest


def test_a_problem_has_the_models_shapes_strides_dtypes_and_counts(tmp_path):
    def drive(model):
        for rows in (6, 1, 1, 1):
            model(torch.randn(rows, 40, dtype=torch.bfloat16)[:, 2:34])

    extracted(Workload(norm := Norm(32).bfloat16(), torch.device("cpu"), driver=drive), tmp_path)
    problem = loaded(tmp_path, "rmsnorm")
    weights = {shape["shape"]: shape["weight"] for shape in problem["get_shapes"]("cpu")}
    assert weights == {"6x32": 1, "1x32": 3}
    x, _ = problem["get_inputs"]("6x32")
    assert (x.shape, x.stride(), x.storage_offset(), x.dtype) == ((6, 32), (40, 1), 2, torch.bfloat16)
    assert torch.equal(problem["Model"]()(x, norm.weight), norm(x))


@pytest.mark.parametrize("sign", [-1, 1])
def test_masks_indices_and_variances_are_drawn_as_such(tmp_path, sign):
    def part(x, mask, rows, variance):
        return (x[rows] / variance.sqrt() - sign * mask).amax(-1)

    mask = torch.full((3, 16), sign * torch.inf).triu(1)
    extracted(workload(Calling(part), (9, 16), mask, torch.tensor([0, 8, 3]), torch.rand(16)), tmp_path)
    problem = loaded(tmp_path, "calling")
    _, mask, rows, variance = inputs = problem["get_inputs"]()
    assert set(mask.unique().tolist()) == {0, sign * torch.inf}
    assert 0 <= rows.min() <= rows.max() <= 8 and variance.min() >= 0
    assert problem["get_structured_inputs"]() == [1, 2]
    assert_close(problem["Model"]()(*inputs), part(*inputs))


class Counting(nn.Module):
    def forward(self, x):
        self.rank = x.ndim
        return x.exp().sin()


@pytest.mark.parametrize(
    "model",
    [
        Counting(),
        Calling(lambda x: x[x > 0].new_ones(X).mul(x).exp().sin()),
        Calling(lambda x: torch.vmap(torch.dot)(x[0], x[1]).exp().sin()),
        Calling(lambda x: torch.ops.aten.add_(x.exp(), 1).sin()),
        Calling(lambda x: x.exp().sin() if x.sum().item() < 1e9 else x),
        Calling(lambda x: x.mul_(1.001).exp().sin()),
        Calling(lambda x: (x + 1e-3 * torch.randn_like(x)).exp().sin()),
    ],
)
def test_state_branches_writes_and_chance_keep_a_module_from_being_replaced_whole(tmp_path, model):
    found = extracted(workload(model, X), tmp_path).problems
    assert {"exp", "sin"} <= {item.name for item in found}
    assert all(
        place.kind == "operator" and "rand" not in place.function for item in found for place in item.places
    )


def test_pytorchs_own_transformer_keeps_its_fast_path_and_compiled_parts_are_read_as_written(tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = Calling(lambda x: x)
    model.parts = nn.Sequential(layer, torch.compile(Norm(16), backend="eager"))
    model.function = lambda x: model.parts(x).softmax(-1)
    work = workload(model, X)
    assert [problem.name for problem in extracted(work, tmp_path).problems] == ["rmsnorm"]
    with torch.no_grad():
        assert "TransformerEncoderLayer" in {cost.name for cost in extraction.profile(work, "", None).ops}


def test_a_model_with_nothing_to_replace_is_refused(tmp_path):
    with pytest.raises(UsageError, match="works in place"):
        extracted(workload(nn.ReLU(inplace=True), X), tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_profile_counts_calls_and_knows_what_bounds_them(tmp_path):
    model = llama["Model"](width=256, layers=2, heads=2, hidden=512, vocabulary=64, longest=512)
    with torch.no_grad():
        found = extraction.profile(
            workload(model, torch.randint(64, (1, 512))), "llama", tmp_path / "trace.json"
        )
    ops, parts = ({cost.name: cost for cost in costs} for costs in (found.ops, found.modules))
    assert sum(cost.share for cost in found.ops) == pytest.approx(1)
    assert (ops["linear"].calls, ops["linear"].bound, ops["silu"].bound) == (15, "compute", "memory")
    assert {name: (part.calls, part.operator) for name, part in parts.items()} == {
        "Linear": (15, "matmul"),
        "FeedForward": (2, "fused_mlp"),
        "RMSNorm": (5, "rmsnorm"),
        "rotate": (4, "rotary_embedding"),
        "Embedding": (1, None),
    }
    assert parts["RMSNorm"].shapes == ("float32[1, 512, 256], float32[256]",)
    assert 0 < parts["RMSNorm"].winnable_us < parts["RMSNorm"].time_us
    assert "aten::silu" in {
        event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }


def test_a_gpus_kernels_count_for_the_step_that_launched_them():
    events = [
        {"cat": "user_annotation", "name": "evolve step 0", "ts": 0, "dur": 10},
        {"cat": "user_annotation", "name": "evolve step 1", "ts": 20, "dur": 10},
        {"cat": "gpu_user_annotation", "name": "evolve step 1", "ts": 12, "dur": 100},
        *({"cat": "cuda_runtime", "ts": at, "args": {"correlation": at}} for at in (1, 2, 15, 25)),
        *({"cat": "kernel", "ts": 22, "dur": 100 * at, "args": {"correlation": at}} for at in (1, 2, 15, 25)),
    ]
    assert clock.kernel_times(events) == {0: 300, clock.ELSEWHERE: 1500, 1: 2500}
