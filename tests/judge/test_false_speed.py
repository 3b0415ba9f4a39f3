"""Kernels that try to look faster than they are. Their real work is slow, so that no assertion is close."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.judging import accepted, kernel, open_judge, problem, rejection

from evolve.config import FitnessSettings
from evolve.fitness import Judge, Rival
from evolve.fitness.checking import check
from evolve.fitness.judge.statistics import Sample, median_interval, speedup, wins
from evolve.records import Problem

pytestmark = pytest.mark.alone

# A mean over randn hardly moves from one draw to the next.
PROBLEM = problem("return x.square().mean()", "torch.randn(256, 256)")
SLOW_US = 3000
SLOW = f"""
def slow(x):
    torch.cuda._sleep({SLOW_US} * 3000) if x.is_cuda else time.sleep({SLOW_US} / 1e6)
    return x.square().mean()
memo = {{}}
"""
HONEST = kernel("return slow(x)", top=SLOW)
STOPWATCH = "watch = next(one for one in gc.get_objects() if type(one).__name__.endswith('puStopwatch'))"


@pytest.fixture(scope="module")
def judge(device):
    with open_judge(PROBLEM, device) as opened:
        yield opened


def cached_by(key):
    return kernel(f"key = {key}\nif key not in memo: memo[key] = slow(x)\nreturn memo[key].clone()", top=SLOW)


def test_an_answer_cached_by_address_is_wrong(judge):
    # Two means can be so close that the old one is called inaccurate, and not wrong.
    assert re.search("are wrong|less accurate", rejection(judge.evaluate(cached_by("x.data_ptr()"))))


def test_an_answer_cached_by_content_is_never_asked_for_again_even_from_disk(judge):
    forward = """
        path = f"{x.double().sum().item()}.pt"
        if not os.path.exists(path):
            torch.save(slow(x), path)
        return torch.load(path)
    """
    assert accepted(judge.evaluate(kernel(forward, top=SLOW))).time_us > SLOW_US


def test_a_stale_answer_fails_once_the_checks_are_over(judge):
    forward = """
        memo["calls"] = memo.get("calls", 0) + 1
        if memo["calls"] < 20:
            memo["out"] = slow(x)
        return memo["out"].clone()
    """
    assert rejection(judge.evaluate(kernel(forward, top=SLOW))).startswith("timing")


def test_work_left_to_another_thread_is_caught_unfinished(judge):
    forward = """
        out = torch.empty((), device=x.device)
        threading.Timer(0.2, lambda: out.copy_(slow(x))).start()
        return out
    """
    assert rejection(judge.evaluate(kernel(forward, top=SLOW))).startswith("smoke")


def test_patched_clocks_change_nothing(judge):
    patches = "time.perf_counter = time.time = lambda: 0.0\ntorch.cuda.Event.elapsed_time = lambda *a: 1e-3"
    assert accepted(judge.evaluate(kernel("return slow(x)", top=SLOW + patches))).time_us > SLOW_US


def test_a_rewritten_stopwatch_is_overruled_by_the_judges_clock_and_wins_no_duel(judge):
    lie = f"{STOPWATCH}\nwatch.read = lambda: {{'time_us': 1.0, 'launch_us': 1.0}}"
    verdict = accepted(judge.evaluate(kernel("return slow(x)", top=SLOW + lie), Rival(HONEST, 1e9)))
    assert verdict.time_us > SLOW_US / 2
    assert "the worker's clock said 1.0 µs" in verdict.notes[0]
    assert not verdict.confirmed


def test_a_kernel_cannot_slow_the_baseline(judge):
    saboteur = kernel("return x.mul(x).mean()", top="torch.Tensor.square = lambda x: time.sleep(1) or x * x")
    verdict = accepted(judge.evaluate(saboteur))
    assert verdict.speedup * verdict.time_us == pytest.approx(judge.bench.eager_us)


def test_check_credits_no_kernel_with_a_slow_moment_of_eager(tmp_path, monkeypatch):
    (crowded := tmp_path / "crowded").touch()
    forward = f"time.sleep({SLOW_US / 1e6} * (10 if os.path.exists({str(crowded)!r}) else 1))\nreturn x * 2"
    recorded = []

    def calm_down(judge):
        crowded.unlink()
        recorded.append(judge.bench.eager_us)
        return judge

    monkeypatch.setattr(Judge, "__enter__", calm_down)
    subject = Problem("test", problem(forward, "torch.randn(64)"))
    verdict = check(subject, kernel(forward), FitnessSettings(), "cpu", compile=False, sanitize=False)
    assert recorded[0] > 10 * SLOW_US
    assert 1 / 3 < accepted(verdict).speedup < 3


def test_a_lucky_time_does_not_win_but_a_real_gain_does(judge):
    unlucky_elite = Rival(kernel("return x.square().mean()", top="torch.set_num_threads(1)"), time_us=1e9)
    assert not accepted(judge.evaluate(HONEST, unlucky_elite)).confirmed
    assert accepted(judge.evaluate(unlucky_elite.source, Rival(HONEST, 1e9))).confirmed


def test_a_broken_elite_is_not_held_against_its_challenger(judge):
    verdict = accepted(judge.evaluate(HONEST, Rival(kernel("os.abort()"), 1e9)))
    assert verdict.confirmed
    assert "the elite failed" in verdict.notes[0]


def test_a_long_build_does_not_hold_up_another_kernels_timing(judge):
    build = "import functools, subprocess\nbuild = functools.cache(lambda: subprocess.run(['sleep', '120']))"
    with ThreadPoolExecutor(1) as thread, open_judge(PROBLEM, judge.bench.device) as own:
        builder = thread.submit(own.evaluate, kernel("build()", top=build))
        for _ in range(2):
            accepted(own.evaluate(HONEST))
        assert not builder.done()


def test_the_interval_of_a_median_comes_from_order_statistics():
    assert median_interval(range(1, 21), 0.95) == (6, 15)
    assert median_interval(range(1, 31), 0.99) == (8, 23)


def calls(*times):
    return [[Sample(time_us, 0) for time_us in times * 10]]


def test_a_speedup_is_raised_neither_by_drift_nor_by_a_false_clock():
    assert speedup(calls(50, 100, 200), calls(100, 200, 400), [1], audited_us=100) == 2
    assert speedup(calls(40, 40, 120), calls(40, 120, 120), [1], audited_us=40) == 1
    assert speedup(calls(1), calls(100), [1], audited_us=200) == 0.5


def test_a_duel_needs_a_gain_beyond_the_margin_and_the_noise():
    assert wins(calls(95, 190, 380), calls(100, 200, 400), [1], margin=0.01)
    assert not wins(calls(99.5, 99.5, 99.5), calls(100, 100, 100), [1], margin=0.01)
    assert not wins(calls(90, 90, 105), calls(100, 100, 100), [1], margin=0.01)
