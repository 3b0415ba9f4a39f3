"""Takes a candidate through the stages, cheapest first."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from statistics import fmean

import torch

from evolve import source as sources
from evolve.config import FitnessSettings
from evolve.errors import UsageError
from evolve.fitness import precision
from evolve.fitness.client import Rival
from evolve.fitness.judge import hardware, statistics, survey
from evolve.fitness.judge.contestant import Contestant, Sample
from evolve.fitness.judge.reference import Reference
from evolve.fitness.judge.remote import Failure, Spawner, Worker
from evolve.fitness.problem import LoadedProblem
from evolve.records import Bench, Stage, Verdict

_SCREEN_CALLS = 20
_CONFIRM_CALLS = 30
_FEWEST_CALLS = 8  # fewer give no 99% interval
_TIMING_SECONDS = 10  # a slow kernel is timed for this long, not for all of its calls
# Two processes that run the same kernel differ by up to this share, which no number of calls averages out.
_MARGIN = {"cuda": 0.01, "cpu": 0.03}

Samples = list[list[Sample]]  # by timed shape, then by call


class _Rejection(Exception):
    def __init__(self, stage: Stage, reason: str) -> None:
        self.verdict = Verdict(ok=False, stage=stage, reason=reason)


class Examiner:
    def __init__(
        self, problem: str, settings: FitnessSettings, device: torch.device, spawner: Spawner
    ) -> None:
        self._settings = settings
        self._device = device
        self._spawner = spawner
        self._opening = {"problem": problem, "device": str(device), "precision_name": settings.precision}
        self._turn = threading.Lock()  # held by whoever computes on the device

        precision.configure(settings.precision, device)
        loaded = LoadedProblem(problem, spawner.root, device)
        cache_bytes = hardware.spare_bytes(device) // len(loaded.shapes)
        self._references = [
            Reference(loaded, i, settings.precision, cache_bytes) for i in range(len(loaded.shapes))
        ]
        self._timed = [reference for reference in self._references if reference.shape.weight]
        self._weights = [reference.shape.weight for reference in self._timed]
        self._notes = tuple(dict.fromkeys(note for reference in self._references for note in reference.notes))
        if settings.precision != "kernelbench":
            survey.refuse_if_void(self._timed)

    @property
    def workers(self) -> int:
        """On the CPU a build would disturb a timing, so candidates go one by one."""
        if self._device.type == "cpu":
            return self._settings.workers or 1
        room = torch.cuda.mem_get_info(self._device)[0] // 2
        each = (1 << 30) + 4 * max(reference.bytes for reference in self._references)
        return self._settings.workers or max(1, min(12, len(os.sched_getaffinity(0)) - 2, room // each))

    def measure_bench(self) -> Bench:
        """Eager is timed in a worker, exactly as candidates are."""
        try:
            with self._enter(None) as eager, _stage(Stage.TIMING):
                [samples] = self._time([eager], _CONFIRM_CALLS)
        except _Rejection as rejection:
            raise UsageError(f"the reference fails its own test: {rejection.verdict.reason}") from None
        for reference, calls in zip(self._timed, samples, strict=True):
            reference.eager_us = statistics.summarize("", calls).time_us
        self._bench = survey.describe(self._timed, self._device, self._settings.precision)
        return self._bench

    def evaluate(self, source: str, rival: Rival | None) -> Verdict:
        precision.configure(self._settings.precision, self._device)  # these are settings of each thread
        if fault := sources.static_fault(source):
            return Verdict(ok=False, stage=Stage.STATIC, reason=fault)
        try:
            with self._spawner.folder(sources.digest(source)):
                verdict = self._screen(source)
                if verdict.time_us and (rival is None or verdict.time_us < rival.time_us):
                    verdict = self._confirm(source, rival)
                if verdict.confirmed:
                    self._spawner.keep(sources.digest(source))
        except _Rejection as rejection:
            verdict = rejection.verdict
        return replace(verdict, notes=verdict.notes + self._notes)

    def _screen(self, source: str) -> Verdict:
        with self._enter(source) as contestant, self._turn:
            self._check(contestant)
            if self._is_interpreted(source):
                return Verdict(ok=True, notes=("checked in Triton's interpreter; timing it needs a GPU",))
            with _stage(Stage.TIMING):
                return self._verdict(self._time([contestant], _SCREEN_CALLS)[0])

    def _check(self, contestant: Contestant) -> None:
        first, *others = self._references
        with _stage(Stage.SMOKE):
            contestant.check(first, first.smoke())
        with _stage(Stage.SHAPES):
            for reference in others:
                contestant.check(reference, reference.smoke())
        with _stage(Stage.STABILITY):
            for reference in self._timed:
                for case in reference.stability():
                    contestant.check(reference, case)
        with _stage(Stage.DETERMINISM):
            reference = self._timed[-1]
            repeated = reference.warm_up()
            contestant.check(reference, repeated, keep=True)
            contestant.check(reference, reference.timed(_CONFIRM_CALLS))
            contestant.check_kept(repeated)
            contestant.check(reference, repeated)

    def _confirm(self, source: str, rival: Rival | None) -> Verdict:
        """Time a would-be elite again, in a new worker beside the incumbent, so that luck does not win."""
        if rival is None:
            with self._enter(source) as contestant, self._turn, _stage(Stage.TIMING):
                return replace(self._verdict(self._time([contestant], _CONFIRM_CALLS)[0]), confirmed=True)
        try:
            with (
                self._enter(source) as contestant,
                self._enter(rival.source) as incumbent,
                self._turn,
                _stage(Stage.TIMING),
            ):
                ours, theirs = self._time([contestant, incumbent], _CONFIRM_CALLS)
        except _Rejection:
            # The incumbent may be the one that failed. Alone, the candidate answers for itself only.
            alone = self._confirm(source, None)
            return replace(
                alone, confirmed=False, notes=("not confirmed: the timing beside the elite failed",)
            )
        verdict = self._verdict(ours)
        won = statistics.wins(ours, theirs, self._weights, _MARGIN[self._device.type])
        return replace(verdict, confirmed=won and (verdict.time_us or 0) < rival.time_us)

    def _time(self, contestants: Sequence[Contestant], calls: int) -> list[Samples]:
        results: list[Samples] = [[[] for _ in self._timed] for _ in contestants]
        for index, reference in enumerate(self._timed):
            for contestant in contestants:
                contestant.time(reference, reference.warm_up())
            deadline = time.monotonic() + _TIMING_SECONDS
            for number in range(calls):
                if number >= _FEWEST_CALLS and time.monotonic() > deadline:
                    break
                case = reference.timed(number)
                turns = list(zip(contestants, results, strict=True))
                for contestant, samples in turns[:: 1 if number % 2 else -1]:
                    samples[index].append(contestant.time(reference, case))
        return results

    def _verdict(self, samples: Samples) -> Verdict:
        labels = [reference.shape.label for reference in self._timed]
        timings = tuple(map(statistics.summarize, labels, samples))
        time_us = fmean([timing.time_us for timing in timings], self._weights)
        return Verdict(ok=True, time_us=time_us, speedup=self._bench.eager_us / time_us, timings=timings)

    def _is_interpreted(self, source: str) -> bool:
        return self._device.type == "cpu" and sources.backend_of(source) == "triton"

    @contextmanager
    def _enter(self, source: str | None) -> Iterator[Contestant]:
        """A new worker with a candidate built in it, or with the reference. This needs no turn."""
        with ExitStack() as stack:
            worker = Worker(self._spawner, stack.enter_context(self._spawner.folder(sources.digest(source))))
            interpreted = source is not None and self._is_interpreted(source)
            contestant = Contestant(worker, self._device, self._settings.timeout, interpreted=interpreted)
            stack.enter_context(closing(contestant))
            worker.ask(self._opening, None)  # outside any stage: a failure here is the harness's
            if source is not None:
                with _stage(Stage.BUILD):
                    if self._device.type == "cuda" and sources.backend_of(source) == "triton":
                        for reference in self._references:
                            contestant.rehearse(source, reference)
                    contestant.load(source)
            yield contestant


@contextmanager
def _stage(stage: Stage) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise _Rejection(Stage.BUILD if failure.in_build else stage, str(failure)) from None
