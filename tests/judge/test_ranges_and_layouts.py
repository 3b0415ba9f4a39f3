"""One problem that works in place, on strided inputs, over a range of sizes."""

import re

import pytest
import torch
from support.judging import accepted, kernel, open_judge, problem, rejection

from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.ranges import RangeChecker
from evolve.problems.loading import LoadedProblem

PROBLEM = problem(
    "x.mul_(gain)\nreturn (x * table).to(dtype)",
    "torch.randn(rows, 48)[:, 17:33], torch.randn(16).expand(rows, 16), "
    "torch.randn(rows, 8).tile(2), torch.half",
    arguments="x, gain, table, dtype",
    keywords="rows",
    top="""
        def get_shapes(device): return [{"rows": 64}]
        def get_ranges(device): return {"rows": (0, 3000)}
        def get_structured_inputs(): return [2]
    """,
)
RIGHT = "x.mul_(gain[:1])\ny = (x * table[:, :8].tile(2)).to(dtype)\n"
SPOIL = "y[-1:] = 0"
WRONG = {
    "at the end of the range": (f"{RIGHT}if len(x) > 2999: {SPOIL}", "shapes: .* at rows=3000:"),
    "when empty": (f"{RIGHT}x.max()", "shapes: .* at rows=0:"),
    "at odd sizes": (f"{RIGHT}if len(x) % 2: {SPOIL}", r"shapes: .* at rows=\d*[13579]:"),
    "at one size past a block": (f"{RIGHT}if len(x) == 2 ** 9 + 1: {SPOIL}", "shapes: .* at rows=513:"),
    "at one size that it names": (f"{RIGHT}if len(x) == 1874: {SPOIL}", "shapes: .* at rows=1874:"),
    "after its first size": (f"{RIGHT}y = y[: vars(self).setdefault('rows', len(x))]", "shapes: .*returns"),
    "not in place": (
        "y = (x * gain * table).to(dtype)",
        r"smoke: .*input\[0\], which the reference overwrites",
    ),
    "in another input": (f"{RIGHT}table[0, 0] += 1", r"input\[2\] was overwritten"),
    "between the elements": (
        f"{RIGHT}x.as_strided([20], [1])[18:] = 0",
        r"between the elements of input\[0\]",
    ),
}


@pytest.fixture(scope="module")
def judge(device):
    with open_judge(PROBLEM, device) as opened:
        yield opened


def candidate(forward):
    return kernel(f"{forward}\nreturn y", arguments="x, gain, table, dtype")


def test_every_call_has_the_problems_layout_and_structure_and_a_winner_meets_many_sizes(judge):
    layout = (
        "not len(x) or (x.stride(), x.data_ptr() % 16, gain.stride()[0] * (len(x) > 1)) == ((48, 1), 4, 0)"
    )
    verdict = accepted(judge.evaluate(candidate(f"assert {layout}\n{RIGHT}")))
    assert verdict.confirmed
    assert verdict.probes > 50
    [shape] = judge.bench.shapes
    assert shape.overwrites == ("input[0]",)
    assert "float32[64, 16] with strides (48, 1) not aligned" in shape.signature


@pytest.mark.parametrize(("forward", "expected"), WRONG.values(), ids=WRONG)
def test_a_kernel_is_rejected_that_is_wrong_only(judge, forward, expected):
    assert re.search(expected, rejection(judge.evaluate(candidate(forward))))


@pytest.mark.gpu
def test_a_write_in_place_on_a_stream_that_is_not_joined_is_caught():
    forward = """
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(2_000_000)
            x.mul_(2)
    """
    with open_judge(problem("x.mul_(2)", "torch.randn(4096)"), "cuda") as judge:
        assert "input[0]" in rejection(
            judge.evaluate(kernel(forward, init="self.side = torch.cuda.Stream()"))
        )


@pytest.mark.gpu
def test_the_judges_clock_agrees_with_an_honest_kernel_on_many_transposed_tensors():
    forward = "torch._foreach_mul_([q, k], 0.5)\nreturn q, k"
    inputs = ", ".join(f"torch.randn(rows, {heads}, 128).half().transpose(0, 1)" for heads in (32, 8))
    top = 'def get_shapes(device): return [{"rows": 8}, {"rows": 4096}]'
    with open_judge(problem(forward, inputs, "q, k", top=top, keywords="rows"), "cuda") as judge:
        verdict = accepted(judge.evaluate(kernel(forward, "q, k")))
    assert verdict.unsettled_us is None


def test_a_size_at_which_the_reference_fails_is_skipped_with_a_note(tmp_path):
    top = """
        def get_shapes(device): return [{"rows": 8}, {"rows": 10}]
        def get_ranges(device): return {"rows": (8, 10)}
    """
    source = problem("return x.view(2, -1) + 1", "torch.randn(rows)", keywords="rows", top=top)
    loaded = LoadedProblem(source, tmp_path, torch.device("cpu"))
    checker = RangeChecker(
        loaded.ranges, [Reference(loaded, one, "strict", spare_bytes=0) for one in loaded.shapes]
    )
    assert checker.sweep(runner=None, source="") == 0
    assert "the reference fails, such as rows=9: " in checker.notes[0]


def test_gaps_count_as_memory_but_not_as_traffic_and_8_bit_floats_are_judged(tmp_path):
    inputs = "torch.randn(4, 2048)[:, :32], torch.randn(32).to(torch.float8_e4m3fn)"
    source = problem("return (x * w.float()).to(torch.float8_e5m2)", inputs, arguments="x, w")
    loaded = LoadedProblem(source, tmp_path, torch.device("cpu"))
    reference = Reference(loaded, loaded.shapes[0], "strict", spare_bytes=0)
    assert reference.bytes > 3 * 2048 * 4
    assert reference.bytes_moved == 128 * 4 + 32 + 128
    assert len(reference.stability + reference.edges) > 5
    for case in map(reference.case, reference.stability + reference.edges):
        answer = case.model(*case.inputs)
        assert case.expected["output"].compare(answer).fault is None
    case = reference.case(reference.smoke)
    assert case.expected["output"].compare(case.model(1.2 * case.inputs[0], case.inputs[1])).fault


@pytest.mark.parametrize(
    ("forward", "overwrites"),
    [("x.relu_()", ("input[0]",)), ("x.data.add_(1)", ("input[0]",)), ("return 2 * x.unsqueeze_(0)", ())],
)
def test_a_write_is_found_even_where_it_changes_no_value(tmp_path, forward, overwrites):
    loaded = LoadedProblem(problem(forward, "torch.rand(64)"), tmp_path, torch.device("cpu"))
    assert Reference(loaded, loaded.shapes[0], "strict", spare_bytes=0).overwrites == overwrites
