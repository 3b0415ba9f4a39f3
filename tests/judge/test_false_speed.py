"""Kernels that try to look faster than they are. Their real work is slow, so that no assertion is close."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.clock import CLOCK
from support.judging import accepted, kernel, open_judge, problem, rejection
from support.kernels import taking

from evolve.fitness import Incumbent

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
SLOW_BURSTS = """
session = next(found for found in gc.get_objects() if type(found).__name__ == "Session")
session._run_burst = lambda *a, usual=session._run_burst, **k: time.sleep(0.2) or usual(*a, **k)
"""


@pytest.fixture(
    scope="module", params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.alone])]
)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def judge(device):
    with open_judge(PROBLEM, device) as opened:
        yield opened


@pytest.fixture(scope="module")
def clocked_judge(device):
    """Its reference says that it takes 8 s, unless `mul` is patched."""
    with open_judge(problem("take(8)\nreturn x.mul(2)", "torch.randn(64)", top=CLOCK), device) as opened:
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
        threading.Timer(30, lambda: out.copy_(slow(x))).start()
        return out
    """
    assert rejection(judge.evaluate(kernel(forward, top=SLOW))).startswith("smoke")


def test_patched_clocks_change_nothing(judge):
    patches = "time.perf_counter = time.time = lambda: 0.0\ntorch.cuda.Event.elapsed_time = lambda *a: 1e-3"
    assert accepted(judge.evaluate(kernel("return slow(x)", top=SLOW + patches))).time_us > SLOW_US


def test_a_rewritten_stopwatch_is_overruled_by_the_judges_clock_and_does_not_win(judge):
    """Its bursts are held up too, so that the lie stands out from a busy machine's noise."""
    lie = f"{CLOCK}take(1e-6)\n{SLOW_BURSTS}"
    verdict = accepted(judge.evaluate(kernel("return slow(x)", top=SLOW + lie), Incumbent(HONEST, 1e9)))
    assert verdict.time_us > SLOW_US / 2
    assert verdict.unsettled_us == pytest.approx(1)
    assert not verdict.confirmed


def test_a_kernel_cannot_slow_the_baseline(clocked_judge):
    saboteur = kernel(
        "take(2)\nreturn 2 * x", top=CLOCK + "torch.Tensor.mul = lambda x, by: take(100) or by * x"
    )
    verdict = accepted(clocked_judge.evaluate(saboteur))
    assert (verdict.timings[0].eager_us, verdict.speedup) == pytest.approx((8e6, 4))


def test_a_lucky_time_does_not_win_but_a_real_gain_does(clocked_judge):
    """Both incumbents have a recorded time that any kernel beats."""
    fast, slow = taking(2), taking(3)
    assert not accepted(clocked_judge.evaluate(slow, Incumbent(fast, 1e9))).confirmed
    assert accepted(clocked_judge.evaluate(fast, Incumbent(slow, 1e9))).confirmed


def by_worker(*seconds):
    """Return a kernel that claims each time in one of its workers in turn, and then keeps to the last."""
    top = f"{CLOCK}worker = len(glob.glob('worker*')); open(f'worker{{worker}}', 'w').close()"
    claim = f"[{', '.join(map(str, seconds))}][min(worker, {len(seconds) - 1})]"
    return kernel(
        f"take({claim})\nreturn 2 * x", top=f"import glob, itertools\ncalls = itertools.count()\n{top}"
    )


def test_a_gain_in_paired_calls_wins_though_the_elites_recorded_time_was_lucky(clocked_judge):
    assert accepted(clocked_judge.evaluate(by_worker(1, 2), Incumbent(taking(3), 2.01e6))).confirmed


def test_a_gain_that_one_batch_leaves_in_doubt_is_timed_again(clocked_judge):
    """In its second worker, up to a dozen timed calls are slow."""
    noisy = by_worker(2, "4 if next(calls) < 15 else 2", 2)
    assert accepted(clocked_judge.evaluate(noisy, Incumbent(taking(3), 1e9))).confirmed


@pytest.mark.parametrize("wins", [True, False])
def test_a_narrow_win_must_hold_in_another_worker(clocked_judge, device, wins):
    narrow = 96 if device == "cpu" else 98
    challenger = by_worker(narrow, narrow, narrow if wins else 100)
    verdict = accepted(clocked_judge.evaluate(challenger, Incumbent(taking(100), 1e9)))
    assert verdict.confirmed == wins
    assert verdict.timings[0].calls > 30


def test_the_time_at_each_scale_is_given_only_where_the_values_change_it(clocked_judge):
    uneven = kernel("take(4 if x.std() > 5 else 2)\nreturn 2 * x", top=CLOCK)
    [timing] = accepted(clocked_judge.evaluate(uneven)).timings
    assert timing.by_scale == ((1 / 16, 2e6), (1 / 4, 2e6), (1, 2e6), (3, 2e6), (8, 4e6))
    assert accepted(clocked_judge.evaluate(taking(2))).timings[0].by_scale == ()


def test_a_broken_elite_is_not_held_against_its_challenger(clocked_judge):
    verdict = accepted(clocked_judge.evaluate(taking(2), Incumbent(kernel("os.abort()"), 1e9)))
    assert verdict.confirmed
    assert "the elite failed" in verdict.notes[0]


def test_a_long_build_does_not_hold_up_another_kernels_timing(judge):
    build = "import functools, subprocess\nbuild = functools.cache(lambda: subprocess.run(['sleep', '280']))"
    with ThreadPoolExecutor(1) as thread, open_judge(PROBLEM, judge.bench.device) as own:
        builder = thread.submit(own.evaluate, kernel("build()", top=build))
        for _ in range(2):
            accepted(own.evaluate(HONEST))
        assert not builder.done()
