"""Times calls interleaved with eager's, and audits the worker's clock by the judge's own."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from evolve.fitness.judge.answers.cases import JudgeCase
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.inputs.distributions import TIMED_SCALES
from evolve.fitness.judge.remote.runner import CandidateRunner
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.fitness.judge.timing.statistics import TimedCall, mean_time, time_by_group

# A round has one call from each group: from each scale of the drawn inputs, and each recorded call.
_SCREEN_ROUNDS = 4
_CONFIRM_ROUNDS = 6
_FEWEST_ROUNDS = 2  # fewer give no 99% interval
_SECONDS = 10  # a slow kernel is timed for this long, not for all of its rounds
_SECONDS_IF_STEADY, _STEADY = 1, 1.02  # with tensors of gigabytes, each call takes long to prepare and check
_BURST_US = 2000  # of eager's time; a longer burst could overflow the GPU's launch queue
_LONGEST_BURST = 32
_BURST_TRIES = 8
# A burst may take this many times the worker's claim, and this many times its own overhead.
_GPU_SLACK = (1.1, 1.03)
_CPU_SLACK = (1.3, 1.5)
_GAP_US = 3  # between a kernel and the copy of its output, which a burst with no kernels lacks
_DRAWN_GROUPS = len(TIMED_SCALES)


class Timer:
    """Times kernels at one shape. `eager` is a worker that runs the reference."""

    def __init__(
        self, reference: Reference, eager: CandidateRunner, weight: float, *, gpu: bool, spare_bytes: int
    ) -> None:
        self.reference = reference
        self.weight = weight
        self._eager = eager
        self._slack = _GPU_SLACK if gpu else _CPU_SLACK
        self._longest_burst = max(1, min(_LONGEST_BURST, spare_bytes // (3 * reference.bytes)))
        self._rng = random.Random()

    def calibrate(self) -> None:
        """Time eager alone. That gives the limit for a hung call, and no ratio."""
        self.reference.eager_us = mean_time(self._screen([self._eager])[0]).value
        self._burst_calls = max(1, min(self._longest_burst, int(_BURST_US / self.reference.eager_us)))

    def screen(self, runner: CandidateRunner, hopeless_us: float = math.inf) -> list[list[TimedCall]]:
        """Time a kernel briefly, on cached inputs. Return its calls, and eager's.

        It ends after one round if no call of that was faster than `hopeless_us`.
        """
        return self._screen([runner, self._eager], hopeless_us)

    def confirm(self, runners: Sequence[CandidateRunner]) -> list[list[TimedCall]]:
        """Time kernels on new inputs. Return each one's calls, and then eager's.

        Stress cases are mixed in among them, to catch a kernel that is careful only at first.
        """
        self.warm(everyone := [*runners, self._eager])
        groups, hard = len(self.reference.timed_groups), self.reference.stability[1:] + self.reference.edges
        slipped_in = dict(
            zip(self._rng.sample(range(_CONFIRM_ROUNDS * groups), len(hard)), hard, strict=True)
        )
        calls: list[list[TimedCall]] = []
        for numbers in _rounds(_CONFIRM_ROUNDS, groups):
            for number in numbers:
                if recipe := slipped_in.get(number):
                    runners[0].call(self.reference, self.reference.case(recipe))
                calls.append(self._call(everyone, self.reference.fresh_case(number), number))
        return self._by_runner(calls)

    def audit(self, runner: CandidateRunner, samples: Sequence[TimedCall], lock: DeviceLock) -> float | None:
        """Return the judge's time over the worker's, if the judge's clock refutes these samples."""
        first, claims = self._rng.randrange(_DRAWN_GROUPS), time_by_group(samples)
        groups = [(first + number) % _DRAWN_GROUPS for number in range(self._burst_calls)]
        claimed_us = sum(claims[group] for group in groups)
        allowed_us = self._slack[0] * claimed_us + _GAP_US * len(groups)
        self.warm([runner])
        self._eager.call(self.reference, self.reference.screening_case(0))  # it shows its outputs' strides
        bursts, overheads = [], []
        with lock.without_background_work():
            for _ in range(_BURST_TRIES):
                cases = [self.reference.fresh_case(group) for group in groups]
                # What moving the inputs and outputs costs at this moment, by a worker that cannot lie.
                overheads.append(self._eager.burst(cases, idle=True))
                bursts.append(runner.burst(cases))
                del cases
                if min(bursts) <= allowed_us + self._slack[1] * median(overheads):  # noise only ever adds
                    return None
        return (min(bursts) - median(overheads)) / claimed_us

    def warm(self, runners: Sequence[CandidateRunner]) -> None:
        """Call each kernel until its first, slower calls at this shape are over."""
        recipe = self.reference.stability[0]
        for runner in runners:
            while not runner.is_warm(self.reference, recipe.oracle.model):
                runner.call(self.reference, self.reference.case(recipe))

    def _screen(
        self, runners: Sequence[CandidateRunner], hopeless_us: float = math.inf
    ) -> list[list[TimedCall]]:
        self.warm(runners)
        calls: list[list[TimedCall]] = []
        groups, began = len(self.reference.timed_groups), time.monotonic()
        for numbers in _rounds(_SCREEN_ROUNDS, groups):
            calls += [
                self._call(runners, self.reference.screening_case(number), number) for number in numbers
            ]
            is_slow = len(calls) >= _FEWEST_ROUNDS * groups and time.monotonic() > began + _SECONDS_IF_STEADY
            ours = [samples[0] for samples in calls]
            if (is_slow and _is_steady(ours)) or min(call.time_us for call in ours) > hopeless_us:
                break
        return self._by_runner(calls)

    def _call(self, runners: Sequence[CandidateRunner], case: JudgeCase, number: int) -> list[TimedCall]:
        """Call each on one case, in an order that changes. Recorded calls weigh as much as drawn ones."""
        recorded = len(self.reference.timed_calls)
        round_number, group = divmod(number, _DRAWN_GROUPS + recorded)
        weight = 1 / (_DRAWN_GROUPS if group < _DRAWN_GROUPS else recorded)
        step = -1 if (round_number + group) % 2 else 1
        samples = [runner.call(self.reference, case) for runner in runners[::step]][::step]
        kind = self.reference.timed_groups[group]
        scale = kind if isinstance(kind, int | float) else None
        return [replace(sample, group=group, weight=weight, scale=scale) for sample in samples]

    def _by_runner(self, calls: list[list[TimedCall]]) -> list[list[TimedCall]]:
        found = [list(samples) for samples in zip(*calls, strict=True)]
        return found if self.reference.roles.continuous else list(map(_no_faster_on_repeats, found))


def _no_faster_on_repeats(samples: list[TimedCall]) -> list[TimedCall]:
    """Raise the times of recorded calls to the drawn ones' median.

    A recorded call with no floats to vary is the same each time, so its answer could be remembered.
    """
    least_us = median(sample.time_us for sample in samples if sample.group < _DRAWN_GROUPS)
    return [
        replace(sample, time_us=max(sample.time_us, least_us)) if sample.group >= _DRAWN_GROUPS else sample
        for sample in samples
    ]


def _rounds(count: int, groups: int) -> Iterator[range]:
    """Yield the numbers of each round's calls: for all rounds, or for fewer if they are slow."""
    deadline = time.monotonic() + _SECONDS
    for number in range(count):
        if number >= _FEWEST_ROUNDS and time.monotonic() >= deadline:
            return
        yield range(number * groups, (number + 1) * groups)


def _is_steady(samples: Sequence[TimedCall]) -> bool:
    _, low, high = mean_time(samples, 0.99)
    return high < _STEADY * low
