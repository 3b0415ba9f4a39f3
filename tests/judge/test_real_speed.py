"""Speed that users would not get: at other sizes, on other values, or by a clock that drifts.

Each kernel sets its worker's stopwatch, in place of doing slow work. So no figure depends on the machine.
"""

import pytest
from support.clock import CLOCK
from support.judging import accepted, kernel, open_judge, problem
from support.kernels import taking

from evolve.core.speedup import why_cannot_win
from evolve.fitness import Incumbent, SeedBaseline
from evolve.fitness.judge.timing.statistics import TimedCall, mean_time, median_interval, paired_gain, wins

RANGES = """
def get_shapes(device): return [{"rows": 64}]
def get_ranges(device): return {"rows": (60, 76)}
"""


@pytest.fixture(scope="module")
def judge(device):
    with open_judge(
        problem("return 2 * x", "torch.randn(rows, 32)", top=RANGES, keywords="rows"), device
    ) as opened:
        yield opened


@pytest.fixture(scope="module")
def seed(judge):
    verdict = accepted(judge.evaluate(taking(10)))
    return SeedBaseline(taking(10), verdict.timings + verdict.unlisted_timings)


def test_unlisted_sizes_count_in_the_time_and_no_record_gives_them(judge, seed):
    verdict = accepted(
        judge.evaluate(taking("5 if len(x) == 64 else 10"), Incumbent(seed.source, 10e6), seed)
    )
    assert verdict.confirmed
    assert verdict.time_us == pytest.approx(0.8 * 5e6 + 0.2 * 10e6, rel=0.01)
    assert verdict.gains[0].ratio == pytest.approx(10e6 / verdict.time_us)
    assert {timing.shape for timing in verdict.unlisted_timings} <= {"rows=60..63", "rows=64..76"}


def test_a_kernel_that_falls_off_a_cliff_within_its_range_cannot_win(judge, seed):
    verdict = accepted(
        judge.evaluate(taking("1 if len(x) == 64 else 20"), Incumbent(seed.source, 10e6), seed)
    )
    assert verdict.time_us < 5e6
    assert not verdict.confirmed
    assert "times the seed's time" in why_cannot_win(verdict, 1.1)


def test_a_time_that_depends_on_the_values_counts_at_its_mean(judge):
    verdict = accepted(judge.evaluate(taking("10 if x.std() > 2 else 1"), Incumbent(taking(1), 1e6)))
    assert verdict.time_us == pytest.approx((3 * 1e6 + 2 * 10e6) / 5)


def test_a_gain_over_eager_or_a_baseline_owes_nothing_to_a_slow_moment(device, tmp_path, monkeypatch):
    (busy := tmp_path / "busy").touch()
    forward = f"take(60 if os.path.exists({str(busy)!r}) else 1)\nreturn 2 * x"
    with open_judge(problem(forward, "torch.randn(64)", top=CLOCK), device) as judge:
        baseline = judge.time_baseline("same", kernel(forward, top=CLOCK))
        busy.unlink()
        screened = accepted(judge.evaluate(kernel(forward, top=CLOCK), Incumbent(taking(1), 1.0)))
        confirmed = accepted(judge.evaluate(kernel(forward, top=CLOCK)))
    assert (judge.bench.eager_us, baseline.time_us, confirmed.time_us) == pytest.approx((60e6, 60e6, 1e6))
    assert (screened.speedup, confirmed.speedup, baseline.speedup) == pytest.approx((1, 1, 1))


def test_an_audit_that_a_busy_moment_upsets_is_made_again(device):
    """Its first bursts are held up, so that the judge's clock disagrees throughout one audit."""
    hold_up = """
session = next(one for one in gc.get_objects() if type(one).__name__ == "Session")
bursts = []
def burst(*arguments, usual=session._run_burst, **keywords):
    bursts.append(time.sleep(0.4 if len(bursts) < 8 else 0))
    return usual(*arguments, **keywords)
session._run_burst = burst
"""
    with open_judge(problem("take(0.2)\nreturn 2 * x", "torch.randn(64)", top=CLOCK), device) as judge:
        verdict = accepted(judge.evaluate(kernel("take(0.2)\nreturn 2 * x", top=CLOCK + hold_up)))
    assert (verdict.time_us, verdict.unsettled_us) == (pytest.approx(0.2e6), None)


def test_the_interval_of_a_median_comes_from_order_statistics():
    assert median_interval(range(1, 21), 0.95) == (6, 15)
    assert median_interval(range(1, 31), 0.99) == (8, 23)


def calls(*times):
    return [[TimedCall(time_us, 0) for time_us in times * 10]]


def by_group(*times):
    return [[TimedCall(time_us, 0, number % len(times)) for number, time_us in enumerate(times * 6)]]


def test_a_gain_is_not_raised_by_drift():
    assert paired_gain(calls(50, 100, 200), calls(100, 200, 400), [1]).value == 2
    assert paired_gain(calls(40, 40, 120), calls(40, 120, 120), [1]).value == 1


def test_a_paired_timing_needs_a_gain_beyond_the_margin_and_the_noise():
    assert wins(calls(95, 190, 380), calls(100, 200, 400), [1], margin=0.01)
    assert not wins(calls(99.5, 99.5, 99.5), calls(100, 100, 100), [1], margin=0.01)
    assert not wins(calls(90, 90, 105), calls(100, 100, 100), [1], margin=0.01)


def test_a_paired_timing_goes_by_the_mean_over_the_groups_and_not_by_most_of_them():
    even = by_group(37, 37, 37, 37, 37)
    assert not wins(by_group(28, 28, 28, 28, 90), even, [1], margin=0.01)
    assert wins(by_group(10, 10, 40, 40, 40), even, [1], margin=0.01)


def test_slow_calls_that_fill_no_group_are_noise():
    [samples] = by_group(10, 10, 10, 10, 10)
    for number in (0, 5, 10, 15, 3):
        samples[number] = TimedCall(8000, 0, number % 5)
    assert mean_time(samples).value == 10
