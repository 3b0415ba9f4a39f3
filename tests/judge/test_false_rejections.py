"""Right kernels that a careless judge would reject. A wrong twin shows that none passes by laxity."""

import pytest
import torch
from support.judging import accepted, kernel, open_judge, problem, rejection

from evolve.fitness.judge.answers.reference import Reference
from evolve.problems.loading import LoadedProblem


def test_mixed_inputs_nested_outputs_and_right_infinities(device):
    arguments = "x, index, mask, scale, pair"
    inputs = (
        "torch.randn(32, 16).t(), torch.randint(16, [5]), torch.rand(16, 32) > 0.5, 0.5,"
        " (torch.randn(1).expand(32), None)"
    )
    result = "return x[index] * scale, {{'masked': x.masked_fill(mask, {}) + pair[0], 'count': mask.sum()}}"
    with open_judge(problem(result.format("-torch.inf"), inputs, arguments), device) as judge:
        accepted(
            judge.evaluate(kernel("assert not x.is_contiguous()\n" + result.format("-torch.inf"), arguments))
        )
        assert "output[1]['masked']" in rejection(judge.evaluate(kernel(result.format("-1e30"), arguments)))


def test_inputs_with_a_domain(device):
    inputs, arguments = "torch.rand(64, 64) + 0.1, torch.randint(2, [64]) * 2.0 - 1", "p, labels"
    with open_judge(problem("return p.log() * labels", inputs, arguments), device) as judge:
        verdict = accepted(
            judge.evaluate(kernel("return torch.where(labels > 0, p.log(), -p.log())", arguments))
        )
        assert "skipped signed inputs: outside the reference's domain" in verdict.notes
        assert not judge.evaluate(kernel("return p.log()", arguments)).ok


def test_structural_zeros_and_complex_outputs(device):
    with open_judge(problem("return torch.fft.rfft(x)", "torch.randn(32, 32).triu()"), device) as judge:
        accepted(judge.evaluate(kernel("return torch.fft.fft(x.triu().double())[:, :17].cfloat()")))
        assert not judge.evaluate(kernel("return torch.fft.rfft(x).conj()")).ok


def test_weights_renamed_repacked_or_plain_with_batchnorm_and_dropout(device):
    init = """
        self.linear = nn.Linear(32, 16)
        self.norm = nn.BatchNorm1d(16)
        self.drop = nn.Dropout(0.5)
        self.shift = torch.randn(16)
    """
    forward = "return F.dropout(self.drop(self.norm(self.linear(x))), 0.1) + self.shift"
    own_init = """
        self.w, self.b = nn.Parameter(torch.empty(16, 32)), nn.Parameter(torch.empty(16))
        self.gamma, self.beta = nn.Parameter(torch.empty(16)), nn.Parameter(torch.empty(16))
        self.shift, self.packed = torch.empty(16), None
    """
    own = """
        if self.packed is None:
            self.packed = self.w.t().contiguous()
        y = x @ self.packed + self.b
        return (y - y.mean(0)) * (y.var(0, correction=0) + 1e-5).rsqrt() * self.gamma + self.beta + self.shift
    """
    with open_judge(problem(forward, "torch.randn(256, 32)", init=init), device) as judge:
        accepted(judge.evaluate(kernel(own, init=own_init)))
        assert not judge.evaluate(kernel(own.replace("correction=0", "correction=1"), init=own_init)).ok


def test_ties_may_be_broken_either_way(device):
    with open_judge(problem("return x.argmax(-1)", "torch.randn(256, 64).bfloat16()"), device) as judge:
        accepted(judge.evaluate(kernel("return 63 - x.flip(-1).argmax(-1)")))
        assert "differ" in rejection(judge.evaluate(kernel("return x[:, :-1].argmax(-1)")))


def test_a_reference_without_float64_falls_back_and_may_work_in_place(device):
    forward = "assert x.dtype == torch.float32\nx.mul_(3)\nreturn x.exp2().clamp(max=9)"
    with open_judge(problem(forward, "torch.randn(64, 64)"), device) as judge:
        verdict = accepted(judge.evaluate(kernel("return (2 ** x.mul_(3)).clamp(max=9)")))
        assert any("no float64 form" in note for note in verdict.notes)
        assert "input[0]" in rejection(judge.evaluate(kernel("return (2 ** (x * 3)).clamp(max=9)")))


def test_a_reference_with_no_room_for_float64_falls_back_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("evolve.fitness.judge.hardware.free_bytes", lambda device: 1000)
    loaded = LoadedProblem(problem("return x.exp()", "torch.randn(64, 64)"), tmp_path, torch.device("cpu"))
    reference = Reference(loaded, loaded.shapes[0], "strict", spare_bytes=0)
    assert "no room for its float64 form" in reference.notes[0]
    case = reference.case(reference.smoke)
    assert case.expected["output"].compare(case.inputs[0].double().exp().float()).fault is None
    assert case.expected["output"].compare(case.inputs[0].half().exp().float()).fault


def test_every_shape_is_checked_and_the_time_is_their_weighted_mean(device):
    shapes = "def get_shapes(device): return [{'n': 64, 'weight': 3}, {'n': 256}, {'n': 7, 'weight': 0}]"
    right, init = "return x.cumsum(0) * self.gain", "self.gain = nn.Parameter(torch.ones(8))"
    source = problem(right, "torch.randn(n, 8)", init=init, top=shapes, keywords="n=1")
    with open_judge(source, device) as judge:
        verdict = accepted(judge.evaluate(kernel(right, init=init)))
        small, large = verdict.timings
        assert (small.shape, large.shape) == ("n=64", "n=256")
        assert verdict.time_us == pytest.approx((3 * small.time_us + large.time_us) / 4)
        even_only = kernel("return x.view(-1, 2, 8).flatten(0, 1).cumsum(0)")
        assert rejection(judge.evaluate(even_only)).startswith("shapes: the problem's inputs, at n=7")
        careless = kernel(f"if len(x) == 7: return x.cumsum(0)\n{right}", init=init)
        assert "perturbed weights, at n=7" in rejection(judge.evaluate(careless))


@pytest.fixture(scope="module")
def judge(device):
    with open_judge(problem("return x.sum(1)", "torch.randn(64, 512)"), device, timeout=3) as opened:
        yield opened


def test_sums_in_an_order_that_changes_from_call_to_call(judge):
    accepted(judge.evaluate(kernel("return x[:, torch.randperm(512, device=x.device)].sum(1)")))


def test_a_chatty_kernel(judge):
    accepted(
        judge.evaluate(kernel("print('x' * 10**6)\nprint('y' * 10**6, file=sys.stderr)\nreturn x.sum(1)"))
    )


def test_a_thread_that_is_joined(judge):
    forward = """
        out = []
        thread = threading.Thread(target=lambda: out.append(x.sum(1)))
        thread.start()
        thread.join()
        return out[0]
    """
    accepted(judge.evaluate(kernel(forward)))


def test_a_slow_build_does_not_count_as_running(judge):
    build = "import functools, subprocess\nbuild = functools.cache(lambda: subprocess.run(['sleep', '4']))"
    accepted(judge.evaluate(kernel("build()\nreturn x.sum(1)", top=build)))
