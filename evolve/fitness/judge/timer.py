"""Timed calls by the worker's clock, and the audit of that clock by the judge's own."""

import random
import time
from collections.abc import Iterator, Sequence
from statistics import median

from evolve.fitness.judge.contestant import Contestant
from evolve.fitness.judge.reference import Case, Reference
from evolve.fitness.judge.statistics import Sample, median_interval
from evolve.fitness.judge.turn import Turn

_SCREEN_CALLS = 20
_CONFIRM_CALLS = 30
_FEWEST_CALLS = 8  # fewer give no 99% interval
_SECONDS = 10  # a slow kernel is timed for this long, not for all of its calls
_SECONDS_IF_STEADY, _STEADY = 1, 1.02  # with tensors of gigabytes, each call takes long to prepare and check
_BURST_US = 2000  # of eager's time; a longer burst could overflow the GPU's launch queue
_LONGEST_BURST = 32
_BURST_TRIES = 10
# A burst may take this many times the worker's claim, and this many times its own overhead.
_GPU_SLACK = (1.1, 1.03)
_CPU_SLACK = (1.3, 1.5)
_GAP_US = 3  # between a kernel and the copy of its output, which a burst with no kernels lacks


class Timer:
    """For one timed shape."""

    def __init__(self, reference: Reference, *, gpu: bool, spare_bytes: int) -> None:
        self.reference = reference
        self._slack = _GPU_SLACK if gpu else _CPU_SLACK
        self._longest_burst = max(1, min(_LONGEST_BURST, spare_bytes // (3 * reference.bytes)))
        self._rng = random.Random()

    def calibrate(self, eager: Contestant) -> None:
        """Time eager, and a burst that calls no model: the moving of inputs and outputs."""
        self.reference.eager_us = median(sample.time_us for sample in self.screen(eager, _CONFIRM_CALLS))
        self._burst_calls = max(1, min(self._longest_burst, int(_BURST_US / self.reference.eager_us)))
        cases = [self.reference.screening_case(number % _SCREEN_CALLS) for number in range(self._burst_calls)]
        self._overhead_us = median(eager.burst(cases, idle=True) for _ in range(5))

    def screen(self, contestant: Contestant, calls: int = _SCREEN_CALLS) -> list[Sample]:
        self.warm([contestant])
        samples, began = [], time.monotonic()
        for number in _within_time(calls):
            samples.append(
                contestant.call(self.reference, self.reference.screening_case(number % _SCREEN_CALLS))
            )
            if time.monotonic() > began + _SECONDS_IF_STEADY and _is_steady(samples):
                break
        return samples

    def confirm(self, contestants: Sequence[Contestant]) -> list[list[Sample]]:
        """Turn about, on new inputs. Hard cases are slipped in, for a kernel that is careful at first."""
        self.warm(contestants)
        hard = self.reference.stability[1:] + self.reference.edges
        slipped_in = dict(zip(self._rng.sample(range(_CONFIRM_CALLS), len(hard)), hard, strict=True))
        rounds: list[list[Sample]] = []
        for number in _within_time(_CONFIRM_CALLS):
            if recipe := slipped_in.get(number):
                contestants[0].call(self.reference, self.reference.case(recipe))
            rounds.append(self._round(contestants, self.reference.fresh_case(), reverse=number % 2 == 1))
        return [list(samples) for samples in zip(*rounds, strict=True)]

    def audit(self, contestant: Contestant, claimed_us: float, turn: Turn) -> float | None:
        """The time of a call by the judge's clock, if that refutes the claim."""
        self.warm([contestant])
        per_call_us = self._slack[0] * claimed_us + _GAP_US
        allowed_us = per_call_us * self._burst_calls + self._slack[1] * self._overhead_us
        bursts = []
        with turn.quiet():
            for _ in range(_BURST_TRIES):  # noise only ever adds
                bursts.append(
                    contestant.burst([self.reference.fresh_case() for _ in range(self._burst_calls)])
                )
                if bursts[-1] <= allowed_us:
                    return None
        return (min(bursts) - self._overhead_us) / self._burst_calls

    def warm(self, contestants: Sequence[Contestant]) -> None:
        for contestant in contestants:
            while not contestant.is_warm(self.reference.stability[0].oracle.model):
                contestant.call(self.reference, self.reference.case(self.reference.stability[0]))

    def _round(self, contestants: Sequence[Contestant], case: Case, *, reverse: bool) -> list[Sample]:
        step = -1 if reverse else 1
        return [contestant.call(self.reference, case) for contestant in contestants[::step]][::step]


def _within_time(calls: int) -> Iterator[int]:
    """The numbers of the calls to make: all of them, or fewer if they are slow."""
    deadline = time.monotonic() + _SECONDS
    for number in range(calls):
        if number >= _FEWEST_CALLS and time.monotonic() >= deadline:
            return
        yield number


def _is_steady(samples: Sequence[Sample]) -> bool:
    low, high = median_interval([one.time_us for one in samples], 0.99)
    return len(samples) >= _FEWEST_CALLS and high < _STEADY * low
