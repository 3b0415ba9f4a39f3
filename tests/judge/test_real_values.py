"""Bugs that ship in real kernels, and show only on values that a sample lacks. Each has a right twin."""

import re
from typing import NamedTuple

import pytest
import torch
from support.judging import accepted, faults, kernel, open_judge, problem, reference_for, rejection

HELPERS = """
def online_softmax(x, guarded):
    top, total = torch.full_like(x[:, :1], -torch.inf), 0
    for tile in x.split(32, -1):
        new = torch.maximum(top, tile.amax(-1, True))
        base = new.nan_to_num(torch.nan, neginf=0) if guarded else new
        total, top = total * (top - base).exp() + (tile - base).exp().sum(-1, True), new
    return x - top - total.log()

def split_softmax(x, guarded):
    parts = [tile.logsumexp(-1) if guarded else lse(tile) for tile in x.split(32, -1)]
    return x - torch.stack(parts, -1).logsumexp(-1, True)

def lse(x):
    return x.amax(-1) + (x - x.amax(-1, True)).exp().sum(-1).log()

def halves(x, top):
    scale = top.clamp(min=1e-30).log2().ceil().exp2()
    high = (x / scale).half().float()
    return (high + ((x / scale - high) * 2048).half().float() / 2048) * scale

def loss(logits, labels, ignored):
    losses = logits.logsumexp(-1) - logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return losses[labels != ignored].sum()
"""


class Bug(NamedTuple):
    reference: str
    inputs: str
    wrong: str
    reason: str
    right: str | None = None  # if it is not the reference itself
    arguments: str = "x"
    init: str = ""


X = "torch.randn(32, 128)"
XY = f"{X}, torch.randint(128, [32])"
BUGS = {
    "pools before a negative weight": Bug(
        "(x * self.gain).amax(0)",
        X,
        "x.amax(0) * self.gain",
        "weights of either sign",
        init="self.gain = nn.Parameter(torch.ones(128))",
    ),
    "takes a lone weight for positive": Bug(
        "(x * self.gain).relu()",
        X,
        "x.relu() * self.gain",
        "weights of (either|the opposite) sign",
        init="self.gain = nn.Parameter(torch.tensor(2.0))",
    ),
    "divides by a pruned weight": Bug(
        "x * self.gain",
        X,
        "x * self.gain.abs().amax(1, True) * (self.gain / self.gain.abs().amax(1, True))",
        "rows and columns of zeros",
        init="self.gain = nn.Parameter(torch.randn(32, 128))",
    ),
    "ignores ones": Bug("x * y", f"{X}, torch.ones(128)", "x + 0", "its ones and zeros", arguments="x, y"),
    "ignores zeros": Bug("x + y", f"{X}, torch.zeros(128)", "x + 0", "its ones and zeros", arguments="x, y"),
    "ignores an identity": Bug(
        "x @ y", f"{X}, torch.eye(128)", "x + 0", "its ones and zeros", arguments="x, y"
    ),
    "ignores a variance of ones": Bug(
        "x * y.rsqrt()", f"{X}, torch.ones(128)", "x + 0", "its ones and zeros", arguments="x, y"
    ),
    "ignores a mask that keeps all": Bug(
        "x * y", f"{X}, torch.ones(128, dtype=torch.bool)", "x + 0", "more than one value", arguments="x, y"
    ),
    "ignores lengths that are all full": Bug(
        "x * (torch.arange(128, device=x.device) < y[:, None])",
        f"{X}, torch.full([32], 128)",
        "x + 0",
        "more than one value",
        arguments="x, y",
    ),
    "takes a mask for causal": Bug(
        "x.masked_fill(y == 0, 0)",
        f"{X}, torch.ones(32, 128).tril()",
        "x.tril()",
        "another pattern",
        arguments="x, y",
    ),
    "starts on a masked tile": Bug(
        "x.softmax(-1)",
        X,
        "online_softmax(x, False).exp()",
        "over a prefix along axis 1",
        "online_softmax(x, True).exp()",
    ),
    "merges a masked tile": Bug(
        "x.log_softmax(-1)", X, "split_softmax(x, False)", "masked with -inf", "split_softmax(x, True)"
    ),
    "is masked along its first axis": Bug(
        "x.softmax(0)",
        "torch.randn(128, 32)",
        "online_softmax(x.T, False).exp().T",
        "masked with -inf",
        "online_softmax(x.T, True).exp().T",
    ),
    "masks a loss's logits": Bug(
        "F.cross_entropy(x, y, reduction='sum')",
        XY,
        "F.nll_loss(online_softmax(x, False), y, reduction='sum')",
        "masked with -inf",
        "loss(x, y, -100)",
        "x, y",
    ),
    "masks the logits of a single row, whose label is often in the first tile": Bug(
        "F.cross_entropy(x, y, reduction='sum')",
        "torch.randn(1, 64), torch.randint(64, [1])",
        "F.nll_loss(online_softmax(x, False), y, reduction='sum')",
        "masked with -inf",
        "loss(x, y, -100)",
        "x, y",
    ),
    "divides by a column of zeros": Bug(
        "x / x.abs().amax(0).clamp(min=1e-20)",
        "torch.randn(256, 16)",
        "x / x.abs().amax(0)",
        "zeros at some indices of axis -1",
    ),
    "divides by a middle axis of zeros": Bug(
        "x / x.abs().amax((0, 2), True).clamp(min=1e-20)",
        "torch.randn(16, 8, 64)",
        "x / x.abs().amax((0, 2), True)",
        "zeros at some indices of axis -2",
    ),
    "lacks the floor of a scale": Bug(
        "x.abs().amax(1).clamp(min=1e-10)", X, "x.abs().amax(1)", "zeros at some.*among the small outputs"
    ),
    "lacks the eps of a variance": Bug(
        "x * (self.running_var + 1e-8).rsqrt()",
        X,
        "x * self.running_var.rsqrt()",
        "columns of zeros",
        init="self.register_buffer('running_var', torch.ones(128))",
    ),
    "divides by a tensor of zeros": Bug(
        "x / x.abs().max().clamp(min=1e-20)", X, "x / x.abs().max()", "all zero"
    ),
    "counts the default ignored label": Bug(
        "F.cross_entropy(x, y, reduction='sum')",
        XY,
        "loss(x, y, 999)",
        "the value -100",
        "loss(x, y, -100)",
        "x, y",
    ),
    "counts another ignored label": Bug(
        "F.cross_entropy(x, y, reduction='sum', ignore_index=-1)",
        XY,
        "loss(x, y, -100)",
        "the value -1,",
        "loss(x, y, -1)",
        "x, y",
    ),
    "counts a label that the reference tests for": Bug(
        "x[:, 0] * (y >= 0) + x[0, y.clamp(min=0)]",
        XY,
        "x[:, 0] + x[0, y.clamp(min=0)]",
        "the value -1,",
        arguments="x, y",
    ),
    "relies on the zero points that were drawn": Bug(
        "x - y", f"{X}, torch.randint(5, 11, [128]).byte()", "x - (y & 15)", "from 0 to 255", arguments="x, y"
    ),
    "relies on zero points that are gathered": Bug(
        "x - y[torch.arange(128, device=x.device) // 32]",
        f"{X}, torch.randint(5, 11, [4])",
        "x - y.abs().repeat_interleave(32)",
        "from -255 to 255",
        arguments="x, y",
    ),
    "drops a NaN in a comparison": Bug("x.relu()", X, "x.where(x > 0, 0)", "a few NaN.*should be NaN"),
    "drops a NaN in a maximum": Bug(
        "x.amax(-1)", X, "x.masked_fill(x.isnan(), -torch.inf).amax(-1)", "a few NaN.*should be NaN"
    ),
    "drops a NaN of its second input": Bug(
        "x * y.clamp(-1, 1)",
        f"{X}, {X}",
        "x * torch.fmin(torch.fmax(y, y.new_tensor(-1)), y.new_tensor(1))",
        r"a few NaN in input\[1\]",
        arguments="x, y",
    ),
    "loses a small row": Bug("x * 3", X, "halves(x, x.abs().max()) * 3", "among the small outputs"),
    "loses a small row's sum": Bug(
        "x.abs().sum(1)",
        "torch.randn(128, 32)",
        "halves(x, x.abs().max()).abs().sum(1)",
        "among the small outputs",
    ),
    "loses a row that the reference makes small": Bug(
        "x * self.units",
        X,
        "x * self.units.where(self.units > 1e-8, 0)",
        "among the small outputs",
        init="self.register_buffer('units', torch.logspace(0, -9, 32)[:, None])",
    ),
    "loses a small feature that a weight makes up for": Bug(
        "self.linear(x)",
        X,
        "self.linear(halves(x, x.abs().amax(1, True)))",
        "by the inverse",
        init="self.linear = nn.Linear(128, 64)",
    ),
}


@pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)
def test_a_kernel_is_caught_that(bug, device, tmp_path):
    source = problem(f"return {bug.reference}", bug.inputs, bug.arguments, bug.init)
    forwards = (bug.right or bug.reference, bug.wrong)
    twins = [kernel(f"return {forward}", bug.arguments, bug.init, HELPERS) for forward in forwards]
    right, wrong = faults(source, twins, tmp_path, device)
    assert right is None
    assert re.search(bug.reason, wrong)


def test_a_kernel_may_rely_on_what_is_declared_and_the_verdict_repeats_it(device):
    top = "def get_structured_inputs(): return {1: 'all ones', 2: 'from 0 to 15'}"
    inputs = f"{X}, torch.ones(128), torch.randint(16, [128]), torch.randint(32, [8])"
    source = problem("return (x * gain - zeros)[rows]", inputs, "x, gain, zeros, rows", top=top)
    with open_judge(source, device) as judge:
        verdict = accepted(judge.evaluate(kernel("return x[rows] - (zeros & 15)", "x, gain, zeros, rows")))
    gain, zeros, rows = verdict.assumptions
    assert (gain[:8], gain[-8:], zeros[-12:]) == ("input[1]", "all ones", "from 0 to 15")
    assert rows.startswith("input[3] holds indices")


def test_an_input_that_only_the_kernel_reads_is_left_as_it_is(device, tmp_path):
    source = problem("return x + 1", f"{X}, torch.zeros(4, dtype=torch.int32)", "x, locks")
    assert faults(source, [kernel("return x + 1 + locks.sum()", "x, locks")], tmp_path, device) == [None]


def test_a_nan_need_not_spread_through_the_zeros_of_a_mask(device, tmp_path):
    source = problem("return torch.ones(32, 32, device=x.device).tril() @ x", X)
    assert faults(source, [kernel("return x.cumsum(0)")], tmp_path, device) == [None]


def test_integers_are_not_widened_until_the_reference_overflows(device, tmp_path):
    inputs = "torch.randint(16, [32, 128]).char(), torch.randint(5, 11, [32, 1]).char(), torch.rand(32, 1)"
    source = problem("return (x - zeros) * scales", inputs, "x, zeros, scales")
    wide = kernel("return (x.int() - zeros.int()) * scales", "x, zeros, scales")
    assert faults(source, [wide], tmp_path, device) == [None]


def test_an_answer_that_float64_cancels_to_zero_may_be_tiny(device, tmp_path):
    source = problem("return F.gelu(x, approximate='tanh')", X)
    exact = kernel("return x * torch.sigmoid(1.5957691216 * (x + 0.044715 * x**3))")
    assert faults(source, [exact], tmp_path, device) == [None]


def test_a_reference_that_asserts_on_the_device_survives_values_outside_its_domain(device, tmp_path):
    forward = "return F.binary_cross_entropy(x, y) + x[0, (x[:, 0] * 100).long()].sum()"
    source = problem(forward, "torch.rand(32, 128), torch.rand(32, 128)", "x, y")
    assert faults(source, [kernel(forward, "x, y")], tmp_path, device) == [None]


def test_kernelbenchs_rule_tries_no_other_values_and_no_layout(device, tmp_path):
    with torch.no_grad():
        _, reference = reference_for(problem("return x.relu()", X), tmp_path, device, "kernelbench")
        assert not list(reference.hard_cases())
        assert not reference.case(reference.smoke).layouts


TRITON = """
import triton
import triton.language as tl

@triton.jit
def losses_of(x_ptr, labels_ptr, out_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    x_ptr += row * WIDTH
    peak, total = float("-inf"), 0.0
    for start in tl.static_range(0, WIDTH, BLOCK):
        x = tl.load(x_ptr + start + tl.arange(0, BLOCK))
        new_peak = tl.maximum(peak, tl.max(x, 0))
        base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        total, peak = total * tl.exp(peak - base) + tl.sum(tl.exp(x - base), 0), new_peak
    label = tl.load(labels_ptr + row)
    loss = peak - tl.load(x_ptr + tl.maximum(label, 0)) + tl.log(total)
    loss = tl.minimum(loss, 1e30, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out_ptr + row, tl.where(label == -100, 0.0, loss))
"""
TRITON_BUGS = {
    "masked with -inf": ('tl.where(new_peak == float("-inf"), 0.0, new_peak)', "new_peak"),
    "the value -100": ("tl.where(label == -100, 0.0, loss)", "loss"),
    "a few NaN": (
        "tl.minimum(loss, 1e30, propagate_nan=tl.PropagateNan.ALL)",
        "tl.where(loss < 1e30, loss, 1e30)",
    ),
}


def test_a_triton_cross_entropy_passes_and_fails_with_each_of_three_bugs(device):
    forward = "return F.cross_entropy(x, y, reduction='none').clamp(max=1e30)"
    launch = "out = x.new_empty(4)\nlosses_of[(4,)](x, y, out, 64, 32)\nreturn out"
    right = kernel(launch, "x, y", top=TRITON)
    with open_judge(problem(forward, "torch.randn(4, 64), torch.randint(64, [4])", "x, y"), device) as judge:
        accepted(judge.evaluate(right))
        for reason, (old, new) in TRITON_BUGS.items():
            assert re.match(f"values: .*{reason}", rejection(judge.evaluate(right.replace(old, new))))


TRITON_POOL = """
import triton
import triton.language as tl

@triton.jit
def pool(x_ptr, gain_ptr, zeros_ptr, out_ptr):
    cols = tl.arange(0, 16)
    x = tl.load(x_ptr + tl.arange(0, 8)[:, None] * 16 + cols)
    gain, zeros = tl.load(gain_ptr + cols), tl.load(zeros_ptr + cols)
    peak = tl.max(x * gain, 0) + tl.sum(tl.where(x == x, 0.0, x), 0)
    tl.store(out_ptr + cols, peak * zeros.to(tl.float32))
"""
TRITON_POOL_BUGS = {
    "its ones and zeros": ("x * gain", "x"),
    "signed inputs": ("tl.max(x * gain, 0)", "tl.max(x, 0) * gain"),
    "from 0 to 255": ("zeros.to(", "(zeros & 15).to("),
}


def test_a_triton_pooling_passes_and_fails_with_each_of_three_bugs(device):
    inputs = "torch.randn(8, 16), torch.ones(16), torch.randint(5, 11, [16]).byte()"
    launch = "out = x.new_empty(16)\npool[(1,)](x, gain, zeros, out)\nreturn out"
    right = kernel(launch, "x, gain, zeros", top=TRITON_POOL)
    with open_judge(problem("return (x * gain).amax(0) * zeros", inputs, "x, gain, zeros"), device) as judge:
        accepted(judge.evaluate(right))
        for reason, (old, new) in TRITON_POOL_BUGS.items():
            assert reason in rejection(judge.evaluate(right.replace(old, new)))
