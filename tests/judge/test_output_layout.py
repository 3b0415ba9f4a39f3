"""An output must lie in memory as the reference's does."""

import pytest
from support.judging import accepted, kernel, open_judge, problem, rejection

from evolve.tensors.output_layout import OutputLayout, gaps_in, layout_fault

INIT = "self.bias = nn.Parameter(torch.randn(8))"
RIGHT = ["x.T * 2", "x.clone()", "x[:2]", "self.bias + 0", "x + 0"]


def returning(**changed):
    results = [changed.get(f"output{number}", result) for number, result in enumerate(RIGHT)]
    return f"y = x.clone()\nreturn {', '.join(results)}"


@pytest.fixture(scope="module")
def judge(device):
    with open_judge(problem(returning(), "torch.randn(4, 8)", init=INIT), device) as opened:
        yield opened


def test_the_strides_are_stated_and_a_view_may_be_a_view_or_a_copy(judge):
    assert "-> float32[8, 4] with strides (1, 8), float32[4, 8]," in judge.bench.shapes[0].signature
    for view in ("x[:2]", "x[:2].clone()"):
        assert accepted(judge.evaluate(kernel(returning(output2=view), init=INIT))).confirmed


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        ({"output0": "(x.T * 2).contiguous()"}, "output[0] has strides (4, 1), but PyTorch's has (1, 8)"),
        ({"output1": "x.view(4, 8)"}, "output[1] shares memory with input[0]"),
        ({"output3": "self.bias"}, "output[3] shares memory with a weight"),
        ({"output1": "y", "output4": "y"}, "output[4] shares memory with output[1]"),
    ],
)
def test_another_layout_is_rejected(judge, changed, reason):
    assert reason in rejection(judge.evaluate(kernel(returning(**changed), init=INIT)))


def test_a_slice_of_a_wider_tensor_is_right_but_cannot_win(judge):
    verdict = accepted(judge.evaluate(kernel(returning(output1="F.pad(x, [0, 8])[:, :8]"), init=INIT)))
    assert verdict.gaps.startswith("output[1] has gaps, with strides (16, 1)")
    assert not verdict.confirmed


@pytest.mark.parametrize(
    ("shape", "found", "expected", "is_fine"),
    [
        ([1, 8], [99, 1], [8, 1], True),
        ([0, 8], [1, 1], [8, 1], True),
        ([4, 8], [8, 1], [64, 1], True),
        ([4, 8], [8, 1], [0, 1], True),
        ([4, 8], [0, 1], [8, 1], False),
        ([4, 8], [1, 4], [64, 1], False),
    ],
    ids=["an axis of one", "empty", "dense for a slice", "dense for a broadcast", "broadcast", "transposed"],
)
def test_strides_may_differ_only_where_no_caller_loses_by_it(shape, found, expected, is_fine):
    layouts = OutputLayout(found, []), OutputLayout(expected, [])
    assert (not layout_fault(shape, *layouts) and not gaps_in(shape, *layouts)) == is_fine
