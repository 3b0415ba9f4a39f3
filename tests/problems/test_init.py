"""`evolve init` writes a problem whose inputs are like the recorded calls, at those sizes and between."""

import copy
import enum
import os
from pathlib import Path

import pytest
import torch
from support.command import evolve as command
from support.command import snapshot

import evolve
from evolve.config import Settings, read_settings
from evolve.core.records import Range
from evolve.intake import project
from evolve.problems.loading import LoadedProblem
from evolve.tensors.spec import misalignment

X = torch.randn(2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(calls, signature="x", body="return x", reference=None, returns=None):
    Path("ops.py").write_text(
        f"def kernel({signature}):\n    {body}\ndef plain({reference or signature}):\n    {body}\n"
    )
    if calls is not None:
        torch.save(calls, "calls.pt")
    return project.init(Path("out"), "ops.py:kernel", "ops.py:plain", Path("calls.pt"), returns)


def inputs(index=0, **sizes):
    problem = LoadedProblem(Path("out/problem.py").read_text(), Path(), torch.device("cpu"))
    return problem.inputs(problem.shapes[index].resized(sizes), seed=1)


def layout(tensor):
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.dtype, tensor.shape, strides, misalignment(tensor)


LAYOUTS = {
    "contiguous": lambda n: torch.randn(n, 8, dtype=torch.bfloat16),
    "transposed": lambda n: torch.randn(2, n, 4, 8).transpose(1, 2),
    "a third of a fused tensor": lambda n: torch.randn(8, 3 * n)[:, :n],
    "the start of a cache": lambda n: torch.randn(4, 64, 8)[:, :n],
    "padded": lambda n: torch.randn(4, n + 3)[:, :n],
    "broadcast": lambda n: torch.randn(1, 8).expand(n, 8),
    "every other": lambda n: torch.randn(n, 16)[:, ::2],
    "misaligned": lambda n: torch.randn(n, 9)[:, 1:],
    "channels last": lambda n: torch.randn(2, 3, n, 5).contiguous(memory_format=torch.channels_last),
    "tied sizes": lambda n: torch.randn(n + 1, 2 * n, n),
}


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_strides_hold_at_the_recorded_sizes_and_between_them(make):
    made = init([(make(n),) for n in (1, 5, 32)])
    [(name, sizes)] = made.ranges.items()
    assert sizes == Range(1, 32, 1)
    assert [layout(inputs(index)[0]) for index in range(3)] == [layout(make(n)) for n in (1, 5, 32)]
    assert layout(inputs(**{name: 19})[0]) == layout(make(19))


def test_a_recording_keeps_counts_keywords_and_scalars():
    def kernel(x, eps=1e-6, *, mode="sum", out=None):
        return x.zero_().sum()

    recorder = evolve.record(kernel, samples=False)
    for _ in range(70):
        assert recorder(torch.rand(1, 4096) + 5, mode="max", out=torch.float16) == 0
    recorder(eps=0.5, x=torch.rand(300, 4096) + 5, mode="max", out=torch.float16)
    recorder.save("calls.pt")
    assert Path("calls.pt").stat().st_size < 5000

    made = init(None, 'x, eps=1e-6, *, mode="sum", out=None')
    assert made.shapes == [
        {"x_dim0": 1, "eps_value": 1e-6, "weight": 70},
        {"x_dim0": 300, "eps_value": 0.5, "weight": 1},
    ]
    x, *rest = inputs(1)
    assert rest == [0.5, "max", torch.float16]
    assert 5 <= x.min() < x.max() <= 6
    assert "kernel(x, eps, mode=mode, out=out)" in Path("out/seed.py").read_text()


def test_what_cannot_be_recorded_is_named_and_does_not_stop_the_program(caplog):
    recorder = evolve.record(lambda x, config: x)
    assert recorder(1, [enum.Enum("Mode", "A").A]) == 1
    assert "'config' holds an object of the class Mode" in caplog.text
    with pytest.raises(evolve.UsageError, match="nothing to save: the argument 'config'"):
        recorder.save("calls.pt")
    recorder(1, None)
    recorder.save("calls.pt")
    assert "lacks 1 of the calls" in caplog.text


def test_many_sizes_are_timed_at_a_few_that_span_them_and_lose_no_call():
    made = init([(torch.empty(n, device="meta"),) for n in [*range(1, 2001), *[64] * 500]])
    sizes = [shape["x_dim0"] for shape in made.shapes]
    assert len(sizes) == 8
    assert {1, 64, 2000} <= set(sizes)
    assert sum(shape["weight"] for shape in made.shapes) == made.calls == 2500


def test_each_dtype_and_layout_is_a_shape_of_its_own():
    calls = [({"a": [torch.randn(4, 6).to(dtype)]}, None) for dtype in (torch.half, torch.half, torch.float)]
    calls.append(({"a": [torch.randn(6, 4).T]}, (1, "two")))
    made = init(calls, "x, y")
    assert [shape["weight"] for shape in made.shapes] == [2, 1, 1]
    for index, (x, y) in enumerate(calls[1:]):
        assert (layout(inputs(index)[0]["a"][0]), inputs(index)[1]) == (layout(x["a"][0]), y)


def test_indices_offsets_labels_and_counts_stay_valid_at_other_sizes():
    def call(n):
        labels = torch.randint(10, [n]).masked_fill(torch.arange(n) % 4 == 0, -100)
        return torch.randn(n, 10), torch.randperm(n), torch.tensor([0, n // 3, n // 2, n]), labels, 10 * n

    init(
        [call(20), call(400)],
        "x, order, offsets, labels, numel",
        "return x[order, labels % 10] * (labels != -100)",
    )
    x, order, offsets, labels, numel = inputs(x_dim0=77)
    assert sorted(order.tolist()) == list(range(77))
    assert offsets.tolist() == [0, *sorted(offsets[1:3].tolist()), 77]
    assert {-100} < set(labels.tolist()) <= {-100, *range(10)}
    assert numel == x.numel()


def test_integers_are_read_in_every_call_and_chance_is_not_taken_for_a_rule():
    recorder = evolve.record(lambda x, position, ids: x)
    for step in range(60):
        recorder(X, torch.tensor([step]), torch.randperm(10**6)[:4].sort().values.flip(0) % 50_000)
    recorder.save("calls.pt")
    [position, ids] = init(None, "x, position, ids", "return x[position % 2] + x[ids % 2]").assumptions
    assert position == "position is from 0 to 59"
    assert "distinct" not in ids


@pytest.mark.parametrize(("body", "distinct"), [("x[at] = 1", True), ("x.index_add_(0, at, -x[:3])", False)])
def test_indices_stay_distinct_only_if_equal_ones_would_leave_the_answer_open(body, distinct):
    [assumption] = init([(torch.randn(9), torch.tensor([7, 0, 3]))], "x, at", body).assumptions
    assert ("distinct" in assumption) == distinct


def test_a_mask_always_masks_something_but_never_a_whole_row_or_every_label():
    causal = [torch.ones(n, n, dtype=torch.bool).tril() for n in (2, 40)]
    labels = torch.tensor([-100] * 20 + [3])
    init([(one, torch.ones(64, dtype=torch.bool), labels) for one in causal], "x, padding, labels")
    problem = LoadedProblem(Path("out/problem.py").read_text(), Path(), torch.device("cpu"))
    masks, paddings, labels = zip(
        *(problem.inputs(problem.shapes[0], seed) for seed in range(50)), strict=True
    )
    assert all(mask.any(dim=-1).all() for mask in masks)
    assert not torch.stack(paddings).all()
    assert all((one >= 0).any() for one in labels)


def test_recording_leaves_the_program_as_it_was():
    class Layer(torch.nn.Module):
        @evolve.record
        def forward(self, x):
            return -x

    assert torch.equal(copy.deepcopy(Layer())(X), -X)
    recorder = evolve.record(lambda x, by: x[0] * by)
    assert torch.equal(torch.vmap(recorder, (0, None))(torch.ones(3, 4), 1), torch.ones(3))
    with pytest.raises(IndexError):
        recorder(torch.ones(0), 1)
    recorder(torch.ones(4), 1.0)
    recorder.save("calls.pt")
    assert [shape["weight"] for shape in init(None, "x, by").shapes] == [1, 1]


def test_floats_keep_their_kind_but_fresh_weights_and_garbage_are_varied():
    table = torch.randn(9, 4)
    call = (
        torch.ones(64),
        torch.full([64], torch.nan),
        torch.zeros(8, 8).masked_fill(torch.rand(8, 8) < 0.5, -torch.inf),
        torch.cat([table, table], dim=-1),
        table.repeat_interleave(2, dim=-1),
    )
    init([call], "x, out, mask, halves, pairs")
    weight, out, mask, halves, pairs = inputs()
    assert weight.std() > 0.05
    assert out.isfinite().all()
    assert set(mask.unique().tolist()) == {0, -torch.inf}
    assert torch.equal(halves[:, :4], halves[:, 4:])
    assert torch.equal(pairs[:, ::2], pairs[:, 1::2])
    assert (
        "return {3: 'made of equal halves', 4: 'made of equal pairs'}" in Path("out/problem.py").read_text()
    )


@pytest.mark.parametrize(
    ("calls", "body", "ranges", "note"),
    [
        ([(torch.randn(n), 0) for n in (8, 24, 64)], "return x.view(-1, 4)", {"x_dim0": Range(8, 64, 8)}, ""),
        (
            [(torch.randn(n), 0) for n in (4, 9, 25)],
            "return x.view(-1, int(len(x) ** 0.5))",
            {},
            "x_dim0 gets",
        ),
        ([(torch.randn(n), n * 7 % 5) for n in (8, 9, 20)], "return x[at]", {}, "'at' varies by no rule"),
        (
            [(torch.randn(n), 0) for n in (8, 9, 64)],
            "return x[40 if 20 < len(x) < 41 else 0]",
            {},
            "x_dim0 gets",
        ),
        (
            [(torch.randn(3), 0)],
            "assert x.is_cuda, 'needs CUDA'",
            {},
            "not tried in full, because it needs a GPU",
        ),
    ],
)
def test_a_range_is_given_only_where_the_reference_can_take_it(calls, body, ranges, note):
    made = init(calls, "x, at", body)
    assert made.ranges == ranges
    assert note in " ".join(made.notes)


def test_a_problem_whose_reference_fails_is_no_success():
    with pytest.raises(
        evolve.UsageError, match=r"(?s)the reference fails .* no attribute 'nothing'.*Fix out"
    ):
        init([(X,)], body="return x.nothing")


def test_returns_picks_among_the_kernels_results():
    init([(torch.randn(3),)], body="return 'a', 'b', 'c'", returns="2,0")
    exec(Path("out/seed.py").read_text(), seed := {})
    assert seed["ModelNew"]()(None) == ("c", "a")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


REFUSED = {
    "code in the file": ({"calls": [(X, Trap())]}, "made by posix.mkdir, and loading that would run code"),
    "no list": ({"calls": X}, "must hold a list of argument tuples, not a Tensor"),
    "no tuples": ({"calls": [X]}, "entry 1 is a Tensor"),
    "no calls": ({"calls": []}, "holds no calls"),
    "no file": ({"calls": None}, "calls.pt does not exist"),
    "words that are code": (
        {
            "calls": {
                "format": "evolve calls 1",
                "calls": [{"arguments": {"positional": [{"type": "Dtype", "name": "a;b"}]}}],
            }
        },
        "is damaged",
    ),
    "sparse": ({"calls": [(X.to_sparse(),)]}, "call 1: the argument 'x' holds a sparse"),
    "too many arguments": ({"calls": [(X, X)]}, r"2 arguments does not fit kernel\(x\)"),
    "too few arguments": ({"calls": [(X,)], "signature": "x, w"}, "missing a required argument: 'w'"),
    "reference takes fewer": ({"calls": [(X, X)], "signature": "x, w", "reference": "x"}, "not take 'w'"),
    "reference takes more": ({"calls": [(X,)], "reference": "x, w"}, r"plain\(x, w\) does not agree.*'w'"),
    "other order": ({"calls": [(X, X)], "signature": "x, w", "reference": "w, x"}, "'x' is its argument 2"),
    "other default": ({"calls": [(X,)], "signature": "x, eps=1e-5", "reference": "x, eps=1e-6"}, "'eps'"),
    "bad positions": ({"calls": [(X,)], "returns": "first"}, "--returns takes positions"),
}


@pytest.mark.parametrize(("arguments", "expected"), REFUSED.values(), ids=REFUSED)
def test_bad_input_is_named_and_nothing_is_written_or_run(arguments, expected):
    with pytest.raises(evolve.UsageError, match=expected):
        init(**arguments)
    assert {path.name for path in Path().iterdir()} <= {"ops.py", "calls.pt"}


def test_a_bare_triton_kernel_is_told_from_its_launcher():
    Path("k.py").write_text("import triton\n@triton.jit\ndef k(x): ...")
    with pytest.raises(evolve.UsageError, match="name the Python function that launches it"):
        project.init(Path("out"), "k.py:k", "torch:relu", Path("calls.pt"), None)


def test_with_no_options_it_writes_an_example_and_never_overwrites(tmp_path):
    assert "--reference and --inputs" in command("init", "out", "--kernel", "a.py:f", status=2).stderr
    assert "evolve run ." in command("init", "out").stdout
    assert read_settings(Path("out/islands.yaml")).fitness == Settings().fitness
    assert "idea.text" in Path("out/prompts/mine.md").read_text()
    assert inputs(rows=5)[0].shape == (5, 2048)
    before = snapshot(tmp_path)
    assert "would be overwritten" in command("init", "out", status=2).stderr
    assert snapshot(tmp_path) == before
