from itertools import cycle
from types import SimpleNamespace

import pytest

from evolve.fitness.judge.timing import timer
from evolve.fitness.judge.timing.statistics import TimedCall

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("seconds", "times", "calls"),
    [
        (0.01, [100], 20),
        (0.5, [100, 101], 10),
        (0.4, [100, 110], 20),
        (0.7, [100, 110], 15),
        (5, [100, 110], 10),
    ],
)
def test_screening_is_cut_short_only_when_it_is_slow_and_soonest_when_it_is_steady(
    monkeypatch, seconds, times, calls
):
    now, times = [0.0], cycle(times)

    def call(*_):
        now[0] += seconds
        return TimedCall(next(times), 0)

    monkeypatch.setattr(timer, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(timer.Timer, "warm", lambda *_: None)
    reference = SimpleNamespace(
        bytes=1,
        screening_case=str,
        timed_groups=range(5),
        timed_calls=[],
        roles=SimpleNamespace(continuous=["x"]),
    )
    eager = SimpleNamespace(call=lambda *_: TimedCall(1, 0))
    ours, eagers = timer.Timer(reference, eager, 1, gpu=True, spare_bytes=0).screen(
        SimpleNamespace(call=call)
    )
    assert len(ours) == len(eagers) == calls
