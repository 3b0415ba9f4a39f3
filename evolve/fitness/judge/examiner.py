"""Reaches a verdict: checks a candidate, screens its time, and confirms a would-be elite."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from statistics import fmean, median

import torch

from evolve.config import FitnessSettings
from evolve.errors import UsageError
from evolve.fitness import precision
from evolve.fitness.client import Rival
from evolve.fitness.judge import capacity, feedback, sanitizer, stages, statistics, survey
from evolve.fitness.judge.contestant import Contestant, Sample
from evolve.fitness.judge.reference import Reference
from evolve.fitness.judge.remote import Failure, Spawner, Worker
from evolve.fitness.judge.stages import Rejection, stage
from evolve.fitness.judge.timer import Timer
from evolve.fitness.judge.turn import Turn
from evolve.fitness.problem import LoadedProblem
from evolve.fitness.wire import Message
from evolve.records import Baseline, Stage, Timing, Verdict
from evolve.source import backend_of, digest, static_fault

# Two processes that run the same kernel differ by up to this share, which no number of calls averages out.
_MARGIN = {"cuda": 0.01, "cpu": 0.03}
_UNTIMED = {
    "triton": "checked in Triton's interpreter; timing it needs a GPU",
    "cuda": "compiled, but not run; checking and timing it need a GPU",
}


class Examiner:
    def __init__(
        self, problem: str, settings: FitnessSettings, device: torch.device, spawner: Spawner
    ) -> None:
        self._settings = settings
        self._device = device
        self._spawner = spawner
        self._opening = {"problem": problem, "device": str(device), "setting": settings.precision}
        self._turn = Turn(device)
        precision.configure(settings.precision, device)
        loaded = LoadedProblem(problem, spawner.root, device)
        spare = capacity.spare_bytes(device) // len(loaded.shapes)
        with self._turn:
            self._references = [
                Reference(loaded, i, settings.precision, spare) for i in range(len(loaded.shapes))
            ]
            timed = [reference for reference in self._references if reference.shape.weight]
            if settings.precision != "kernelbench":
                survey.refuse_if_void(timed)
            self.capacity = capacity.plan(device, self._references, settings.workers)
        self._timers = [Timer(reference, gpu=device.type == "cuda", spare_bytes=spare) for reference in timed]
        self._weights = [reference.shape.weight for reference in timed]
        self._notes = tuple(dict.fromkeys(note for reference in self._references for note in reference.notes))
        self._time_eager()
        with self._turn:
            self.bench = survey.describe(timed, device, settings.precision)

    def evaluate(self, source: str, rival: Rival | None) -> Verdict:
        if fault := static_fault(source):
            return Verdict(ok=False, stage=Stage.STATIC, reason=fault)
        try:
            with self._spawner.folder(digest(source)):
                verdict = self._screen(source)
                suspect = any((timing.roofline_share or 0) > 1 for timing in verdict.timings)
                if verdict.time_us and (rival is None or verdict.time_us < rival.time_us or suspect):
                    verdict = self._confirm(verdict, source, rival)
                if verdict.confirmed:
                    self._spawner.keep(digest(source))
        except Rejection as rejection:
            verdict = rejection.verdict
        return replace(verdict, notes=verdict.notes + self._notes)

    def time_compiled(self) -> Baseline:
        baseline = Baseline(self.bench.key, "torch.compile")
        try:
            with self._enter(None) as compiled, self._turn:
                times = []
                for timer in self._timers:
                    compiled.order(
                        "compile", timer.reference, timer.reference.case(timer.reference.stability[0])
                    )
                    times.append(median(sample.time_us for sample in timer.screen(compiled)))
        except Failure as failure:
            return replace(baseline, reason=str(failure)[:300])
        return replace(baseline, time_us=fmean(times, self._weights))

    def sanitize(self, source: str) -> Message:
        if self._device.type == "cpu":
            return {"skipped": "compute-sanitizer needs a GPU"}
        with self._spawner.folder(digest(source)) as folder, self._turn:
            torch.cuda.empty_cache()
            return sanitizer.inspect(self._opening | {"source": source, "folder": str(folder)})

    def _time_eager(self) -> None:
        """In a worker, exactly as candidates are timed, and before any of them exists."""
        try:
            with self._enter(None) as eager, self._turn:
                for timer in self._timers:
                    timer.calibrate(eager)
        except Failure as failure:
            raise UsageError(f"the reference fails in a confined worker: {failure}") from None

    def _screen(self, source: str) -> Verdict:
        untimed = _UNTIMED.get(backend_of(source)) if self._device.type == "cpu" else None
        with self._enter(source) as contestant, self._turn:
            if untimed and backend_of(source) == "cuda":
                with stage(Stage.BUILD):
                    first = self._references[0]
                    contestant.order("build_only", first, first.case(first.smoke))
                return Verdict(ok=True, notes=(untimed,))
            stages.check(contestant, self._references)
            if untimed:
                return Verdict(ok=True, notes=(untimed,), tolerance_used=contestant.tolerance_used)
            with stage(Stage.TIMING):
                samples = [timer.screen(contestant) for timer in self._timers]
            verdict = self._timed(Verdict(ok=True, tolerance_used=contestant.tolerance_used), samples)
            costs = [
                timing.time_us * weight for timing, weight in zip(verdict.timings, self._weights, strict=True)
            ]
            verdict = feedback.with_profile(
                verdict, contestant, self._timers[costs.index(max(costs))].reference
            )
        if (share := verdict.own_share or 0) < (least := self._settings.min_own_share):
            raise Rejection(
                Stage.TIMING, f"{share:.0%} of its time is in its own kernels, but {least:.0%} must be"
            )
        return verdict

    def _confirm(self, screened: Verdict, source: str, rival: Rival | None) -> Verdict:
        """Time it again, in a new worker beside the incumbent, so that neither luck nor a false clock wins."""
        try:
            with ExitStack() as stack:
                contestants = [
                    stack.enter_context(self._enter(one))
                    for one in [source, *([rival.source] if rival else [])]
                ]
                with self._turn, stage(Stage.TIMING):
                    ours, *theirs = zip(*(timer.confirm(contestants) for timer in self._timers), strict=True)
                    verdict, refuted = self._audited(self._timed(screened, ours), contestants[0])
        except Rejection:
            if rival is None:
                raise
            # The incumbent may be the one that failed. Alone, the candidate answers for itself only.
            alone = self._confirm(screened, source, None)
            return replace(
                alone, confirmed=False, notes=(*alone.notes, "not confirmed: a call failed in the duel")
            )
        if any((timing.roofline_share or 0) > 1 for timing in verdict.timings):
            verdict = replace(
                verdict, notes=(*verdict.notes, "faster than the measured roofline, also when timed again")
            )
        if rival is None:
            return replace(verdict, confirmed=True)
        won = statistics.wins(ours, theirs[0], self._weights, _MARGIN[self._device.type])
        return replace(verdict, confirmed=won and not refuted and (verdict.time_us or 0) < rival.time_us)

    def _audited(self, verdict: Verdict, contestant: Contestant) -> tuple[Verdict, bool]:
        """Where the judge's clock refutes the worker's, the judge's time stands."""
        timings, notes = list(verdict.timings), []
        for index, (timer, shape) in enumerate(zip(self._timers, self.bench.shapes, strict=True)):
            if true_us := timer.audit(contestant, claimed_us := timings[index].time_us):
                timings[index] = feedback.timing(shape, [Sample(true_us, timings[index].launch_us)])
                notes.append(
                    f"the worker's clock said {claimed_us:.1f} µs, but the judge's {true_us:.1f} µs, which stands"
                )
        return self._with_timings(replace(verdict, notes=(*verdict.notes, *notes)), timings), bool(notes)

    def _timed(self, verdict: Verdict, samples: Sequence[Sequence[Sample]]) -> Verdict:
        return self._with_timings(verdict, list(map(feedback.timing, self.bench.shapes, samples)))

    def _with_timings(self, verdict: Verdict, timings: Sequence[Timing]) -> Verdict:
        time_us = fmean([timing.time_us for timing in timings], self._weights)
        return replace(
            verdict, time_us=time_us, speedup=self.bench.eager_us / time_us, timings=tuple(timings)
        )

    @contextmanager
    def _enter(self, source: str | None) -> Iterator[Contestant]:
        """A new worker with a candidate built in it, or with the reference. This needs no turn."""
        with self._spawner.folder(digest(source)) as folder:
            worker = Worker(self._spawner, folder, self._turn)
            interpreted = self._device.type == "cpu" and backend_of(source or "") == "triton"
            with closing(
                Contestant(worker, self._device, self._settings.timeout, interpreted=interpreted)
            ) as contestant:
                # Outside any stage, for a failure here is the harness's.
                worker.ask(self._opening | {"memory_share": self.capacity.memory_share}, None)
                if source is not None:
                    with stage(Stage.BUILD):
                        contestant.load(source)
                yield contestant
