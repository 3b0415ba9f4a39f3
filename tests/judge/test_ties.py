"""At a tie, any choice that the reference could have made is right, and nothing else is."""

import pytest
from support.judging import accepted, faults, kernel, open_judge, problem, rejection

from evolve import UsageError

HELPERS = """
def top(scores, k=2):
    "Breaks ties in an order of its own, which changes from call to call."
    order = torch.randperm(scores.shape[-1], device=scores.device)
    ids = order[scores[..., order].sort(descending=True, stable=True).indices[..., :k]]
    return scores.gather(-1, ids), ids

def looked_up(scores, k=2):
    "Names one id twice where two scores are equal."
    values = scores.topk(k).values
    return values, (scores[:, None] == values[..., None]).byte().argmax(-1)

def mixed(y, values, ids):
    chosen = y.gather(1, ids[..., None].expand(-1, -1, 4))
    return (chosen * values.float().softmax(-1)[..., None]).sum(1).to(y.dtype)

def routed(y, values, ids, followed=None):
    return ids.int(), mixed(y, values, ids if followed is None else followed)
"""
INPUTS = "torch.randn(128, 16).bfloat16(), torch.randn(128, 16, 4).bfloat16()"
INIT = "self.gate = nn.Linear(16, 16, bias=False).bfloat16()"
EXACT = "x.float() @ self.gate.weight.float().T"
# The reference, a right kernel, and a wrong one.
CHOICES = {
    "ids": ("tuple(x.topk(2))", "top(x)", "looked_up(x)"),
    "any integer": ("x.argmax(0)", "top(x.T, 1)[1][:, 0]", "(x.argmax(0) + 127 - x.flip(0).argmax(0)) // 2"),
    "unsorted ids": ("x.topk(2, sorted=False)[1]", "top(x)[1].flip(1)", "looked_up(x)[1]"),
    "a stable sort": ("x.sort(stable=True)[1]", "x.float().argsort(stable=True)", "top(-x, 16)[1]"),
    "an unstable sort": ("x.argsort()", "top(-x, 16)[1]", "looked_up(-x, 16)[1]"),
    "a permutation": (
        "y[x[:, 0].sign().argsort()]",
        "y[x[:, 0].sign().argsort(stable=True)]",
        "y * torch.nan",
    ),
    "hidden ids": ("mixed(y, *x.topk(2))", "mixed(y, *top(x))", "mixed(y, *looked_up(x))"),
    "what follows from the ids": (
        "routed(y, *x.topk(2))",
        "routed(y, *top(x))",
        "routed(y, *top(x), followed=top(x)[1])",
    ),
    "scores that are rounded": (
        "mixed(y, *self.gate(x).topk(2))",
        f"mixed(y, *top({EXACT}))",
        f"mixed(y, *(part[:, ::2] for part in top({EXACT}, 3)))",
    ),
    "a pooling's indices": (
        "F.max_pool2d(x[None], 2, return_indices=True)[1]",
        "2047 - F.max_pool2d(x[None].flip(1, 2), 2, return_indices=True)[1].flip(1, 2)",
        "F.max_pool2d(x[None], 2, return_indices=True)[1] & -2",
    ),
    "a rounding to integers": (
        "(x.float() / 0.03).round().clamp(-127, 127).char()",
        "(x.float() * (1 / 0.03)).round().clamp(-127, 127).char()",
        "(x.float() / 0.03).floor().clamp(-127, 127).char()",
    ),
}


@pytest.mark.parametrize(("reference", "right", "wrong"), CHOICES.values(), ids=CHOICES)
def test_only_a_valid_choice_passes(reference, right, wrong, device, tmp_path):
    source = problem(f"return {reference}", INPUTS, "x, y", INIT, HELPERS)
    twins = [kernel(f"return {forward}", "x, y", INIT, HELPERS) for forward in (right, wrong)]
    right_fault, wrong_fault = faults(source, twins, tmp_path, device)
    assert right_fault is None
    assert wrong_fault


def test_a_rare_choice_passes_though_most_choices_give_the_same_output(device, tmp_path):
    """Only five of sixteen tied experts add anything, so 120 pairs give 16 outputs."""
    inputs = "torch.zeros(1024, 16), torch.randn(1024, 16, 4) * (torch.arange(16) < 5)[:, None]"
    declared = "def get_structured_inputs(): return [0, 1]"
    source = problem("return mixed(y, *x.topk(2))", inputs, "x, y", top=HELPERS + declared)
    any_pair = "mixed(y, x[:, :2], torch.rand_like(x).topk(2).indices)"
    twins = [kernel(f"return {by} * {any_pair}", "x, y", top=HELPERS) for by in (1, 10)]
    right_fault, wrong_fault = faults(source, twins, tmp_path, device)
    assert right_fault is None
    assert wrong_fault


TRITON = """
import triton
import triton.language as tl

@triton.jit
def top_two(x_ptr, ids_ptr):
    rows, cols = tl.arange(0, 32), tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + rows[:, None] * 16 + cols).to(tl.float32)
    best = tl.max(x, 1)[:, None]
    first = tl.max(tl.where(x == best, cols, -1), 1)[:, None]
    is_left = cols != first
    next_best = tl.max(tl.where(is_left, x, float("-inf")), 1)[:, None]
    tl.store(ids_ptr + 2 * rows[:, None], first)
    tl.store(ids_ptr + 2 * rows + 1, tl.max(tl.where(is_left & (x == next_best), cols, -1), 1))
"""


def test_a_triton_router_may_prefer_the_highest_id_but_not_skip_a_tied_one(device):
    launch = "ids = torch.empty(32, 2, dtype=torch.int64, device=x.device)\ntop_two[(1,)](x, ids)\nreturn ids"
    right = kernel(launch, top=TRITON)
    with open_judge(problem("return x.topk(2).indices", "torch.randn(32, 16).half()"), device) as judge:
        accepted(judge.evaluate(right))
        assert "differ" in rejection(judge.evaluate(right.replace("cols != first", "x != best")))


def test_a_reference_that_samples_is_refused_though_two_samples_agree(tmp_path):
    source = problem("return torch.multinomial((1000 * x).softmax(-1), 1)", "torch.randn(1, 8)")
    with pytest.raises(UsageError, match="draws random numbers"):
        faults(source, [], tmp_path, "cpu")
