"""One problem that works in place, on strided inputs, over a range of sizes."""

import re

import pytest
from support.judging import accepted, kernel, open_judge, problem, rejection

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
