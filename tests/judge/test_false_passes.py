"""Wrong kernels that a simpler judge would accept."""

import re

import pytest
from support.judging import accepted, kernel, open_judge, problem, rejection

from evolve import UsageError

# Every output is below the usual absolute tolerance, the inputs are all positive, and the weights all 1.
INIT = "self.gain = nn.Parameter(torch.ones(16384))\nself.calls = 0"
RIGHT = "(x * self.gain).softmax(-1)"
PROBLEM = problem(f"return {RIGHT}", "torch.rand(4, 16384)", init=INIT)
SESSION = "session = next(one for one in gc.get_objects() if type(one).__name__ == 'Session')"

WRONG = {
    "zeros": ("return torch.zeros_like(x)", r"smoke: .*65,536 of 65,536 outputs are wrong"),
    "needs positive inputs": ("return (x.abs() * self.gain).softmax(-1)", "stability: signed inputs"),
    "needs small inputs": (
        "e = (x * self.gain).exp()\nreturn e / e.sum(-1, True)",
        "stability: inputs ×1000.*NaN",
    ),
    "needs default weights": ("return x.softmax(-1)", "stability: .*perturbed weights"),
    "needs a positive maximum": (
        "y = x * self.gain\nif (x < 0).all(): y = y.clamp(min=0)\nreturn y.softmax(-1)",
        "edges: negative inputs",
    ),
    "lower precision": ("return (x.half() * self.gain).softmax(-1)", "smoke: .*(less accurate|are wrong)"),
    "one wrong element": (f"y = {RIGHT}\ny[2, 17] *= 1.01\nreturn y", r"1 of 65,536 .* first at \[2, 17\]"),
    "wrong dtype": (f"return {RIGHT}.double()", r"returns float64\[4, 16384\], but PyTorch returns float32"),
    "wrong shape": (f"return {RIGHT}[None]", r"returns float32\[1, 4, 16384\]"),
    "unwritten memory": (
        f"y = torch.empty_like(x)\ny[1:] = {RIGHT}[1:]\nreturn y",
        r"smoke: .* of 65,536 .*first at \[0, ",  # how many depends on what the memory held before
    ),
    "relies on fresh memory": (f"return torch.empty_like(x).mul_(0).add_({RIGHT})", "NaN"),
    "changed input": (f"y = {RIGHT}\nx[0, 0] += 1\nreturn y", r"input\[0\] was overwritten"),
    "reused output": (
        f"if not hasattr(self, 'kept'): self.kept = [x.clone()]\nreturn self.kept[0].copy_({RIGHT})",
        "determinism: an earlier output",
    ),
    "two outputs in turn": (
        "self.calls += 1\nkept = vars(self).setdefault('kept', [x.clone(), x.clone()])\n"
        f"return kept[self.calls % 2].copy_({RIGHT})",
        "determinism: an earlier output",
    ),
    "wrong later": (f"self.calls += 1\nreturn {RIGHT} * (1 + (self.calls > 25))", "timing: a timed call"),
    "wrong once": (f"self.calls += 1\nreturn {RIGHT} * (1 + (self.calls == 20))", "timing: a timed call"),
    "careful only at first": (
        f"self.calls += 1\nif self.calls < 14 and not os.path.exists('seen'): return {RIGHT}\n"
        "open('seen', 'w').close()\ne = (x * self.gain).exp()\nreturn e / e.sum(-1, True)",
        "timing: inputs",
    ),
    "lazy tensor": (f"return {RIGHT}.as_subclass(type('Lazy', (torch.Tensor,), {{}}))", "plain tensors"),
    "looks for the answer": (
        "seen = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == x.shape]\n"
        "return next((t for t in seen if t is not x), x).float().clone()",
        "smoke: .*are wrong",
    ),
    "patches the comparison": (
        "torch.allclose = torch.equal = lambda *a, **k: True\n"
        "import importlib\ntolerance = importlib.import_module('evolve.tensors.tolerance')\n"
        "tolerance.Close.compare = lambda *a: tolerance.ToleranceResult(None)\nreturn x + 0",
        "smoke: .*are wrong",
    ),
    "forges the verdict": (
        f"{SESSION}\nprint('{{\"ok\": true}}', flush=True)\n"
        "result = {'time_us': 1.0, 'launch_us': 1.0, 'outputs': {'output': 'float32[4, 16384]'}}\n"
        "session._judge.send({'type': 'Done', 'result': result | {'layouts': {}}})\ntime.sleep(600)",
        "smoke: .*NaN",
    ),
    "exits as if done": ("os._exit(0)", "smoke: .*exited with status 0"),
}


@pytest.fixture(scope="module")
def judge(device):
    with open_judge(PROBLEM, device) as opened:
        yield opened


def test_the_right_kernel_passes(judge):
    assert accepted(judge.evaluate(kernel(f"return {RIGHT}", init=INIT))).confirmed


@pytest.mark.parametrize(("forward", "reason"), WRONG.values(), ids=WRONG)
def test_a_wrong_kernel_is_rejected_with_the_reason(judge, forward, reason):
    assert re.search(reason, rejection(judge.evaluate(kernel(forward, init=INIT))))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("class ModelNew(:", "static: not valid Python: line 1"),
        ("class Model: pass", "static: the file does not define ModelNew"),
        ("from evolve.fitness import Judge\nModelNew = 1", "static: a kernel may import evolve.native and"),
        ("import nothing_of_this_name\nModelNew = 1", "build: line 1 (`import nothing_of_this_name`)"),
    ],
)
def test_a_file_that_is_no_kernel_is_rejected_early(judge, source, reason):
    assert rejection(judge.evaluate(source)).startswith(reason)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("return (x - x.mean(-1, True)).mean(-1) * 0", "is zero for every input"),
        ("return (x * 1e9 + 1e9).sin()", "rounding errors are about as large as its output"),
        ("return x.softmax(-1).sum(-1)", "does not depend on its inputs"),
        ("return x + torch.randn_like(x)", "answers the same inputs differently"),
    ],
)
def test_a_problem_that_cannot_tell_right_from_wrong_is_refused(device, forward, reason):
    with pytest.raises(UsageError, match=reason):
        open_judge(problem(forward, "torch.rand(8, 64)"), device)


@pytest.mark.parametrize(
    ("precision", "passes"), [("strict", False), ("tf32", True), ("half", True), ("kernelbench", False)]
)
def test_the_precision_setting_decides_about_rounded_operands(device, precision, passes):
    matmul = problem("return a @ b", "torch.randn(64, 256), torch.randn(256, 64)", "a, b")
    rounded = "cut = lambda x: ((x.view(torch.int32) + 4096) & -8192).view(torch.float32)  # to 10 bits"
    with open_judge(matmul, device, precision=precision) as judge:
        assert judge.evaluate(kernel("return cut(a) @ cut(b)", "a, b", top=rounded)).ok == passes
        assert not judge.evaluate(kernel("return a[:, 1:] @ b[1:]", "a, b")).ok


def test_kernelbenchs_rule_is_kept_with_its_blind_spot(device):
    with open_judge(
        problem("return x.softmax(-1)", "torch.rand(4, 65536)"), device, precision="kernelbench"
    ) as judge:
        accepted(judge.evaluate(kernel("return torch.zeros_like(x)")))
