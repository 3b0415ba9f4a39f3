"""Reaches a verdict: checks a candidate, screens its time, and confirms a would-be elite."""

from dataclasses import replace
from functools import partial
from statistics import median

import torch

from evolve.config import FitnessSettings
from evolve.errors import UsageError
from evolve.fitness import precision
from evolve.fitness.client import Rival, Yardstick
from evolve.fitness.judge import capacity, feedback, sanitizer, stages, survey
from evolve.fitness.judge.confirmation import Confirmation
from evolve.fitness.judge.contestant import Contestant
from evolve.fitness.judge.entrance import Entrance
from evolve.fitness.judge.load import Lookout
from evolve.fitness.judge.probing import Prober
from evolve.fitness.judge.reference import Reference
from evolve.fitness.judge.remote import Failure, Spawner
from evolve.fitness.judge.stages import Rejection, stage
from evolve.fitness.judge.timer import Timer
from evolve.fitness.judge.turn import Turn
from evolve.fitness.problem import LoadedProblem
from evolve.fitness.wire import Message
from evolve.records import HUNG, Baseline, Stage, Verdict
from evolve.source import backend_of, digest, static_fault
from evolve.standing import costliest_shape, weighted_mean


class Examiner:
    def __init__(
        self, problem: str, settings: FitnessSettings, device: torch.device, spawner: Spawner
    ) -> None:
        self._settings = settings
        self._gpu = device.type == "cuda"
        self._spawner = spawner
        self._subject = {"problem": problem, "device": str(device), "setting": settings.precision}
        self._turn = Turn(device)
        self._lookout = Lookout(device, self._turn, is_on=self._gpu and not settings.shared)
        precision.configure(settings.precision, device)
        loaded = LoadedProblem(problem, spawner.root, device)
        with self._turn.stirring():  # this starts the judge's own context
            spare = capacity.spare_bytes(device) // sum(bool(shape.weight) for shape in loaded.shapes)
        with self._turn:
            self._lookout.require_calm()  # before another program's memory is taken
            self._references = [
                Reference(loaded, shape, settings.precision, spare) for shape in loaded.shapes
            ]
            timed = [reference for reference in self._references if reference.shape.weight]
            if settings.precision != "kernelbench":
                survey.refuse_if_void(timed)
            self._prober = Prober(loaded.ranges, self._references)
            largest = max(self._prober.largest_bytes(), *(reference.bytes for reference in self._references))
            self.capacity = capacity.plan(device, largest, settings.workers)
        opening = self._subject | {"memory_share": self.capacity.memory_share}
        self._entrance = Entrance(spawner, self._turn, opening, settings.timeout, self._references[0])
        self._timers = [Timer(reference, gpu=self._gpu, spare_bytes=spare) for reference in timed]
        self._time_eager()
        with self._turn:
            self.bench = self._lookout.undisturbed(
                partial(survey.describe, self._references, loaded.ranges, device, settings.precision)
            )
        self._confirmation = Confirmation(
            self._entrance,
            self._turn,
            self._lookout,
            self._timers,
            self._prober,
            self.bench,
            settings.max_slowdown,
        )

    def evaluate(
        self,
        source: str,
        rival: Rival | None = None,
        seed: Yardstick | None = None,
        *,
        beside_eager: bool = False,
    ) -> Verdict:
        if fault := static_fault(source):
            return Verdict(ok=False, stage=Stage.STATIC, reason=fault)
        try:
            with self._spawner.folder(digest(source)):  # its builds serve both of its workers
                with self._entrance.enter(source) as contestant, self._turn:
                    verdict = self._screen(contestant, source)
                if seed and verdict.time_us:
                    verdict = feedback.against_seed(verdict, seed.times_us)
                if self._confirmation.is_due(verdict, rival):
                    verdict = self._confirmation.confirm(verdict, source, rival, seed, beside_eager)
                if verdict.confirmed:
                    self._spawner.keep(digest(source))
        except Rejection as rejection:
            verdict = rejection.verdict
            if HUNG in str(rejection) or "out of memory" in str(rejection):  # another program may be to blame
                with self._turn:
                    self._lookout.require_calm()
            if verdict.stage is Stage.SMOKE and "InterpreterError" in str(rejection):
                note = "Triton's interpreter lacks parts of the language, such as libdevice; a GPU may differ"
                verdict = replace(verdict, notes=(note,))
        notes = dict.fromkeys(note for reference in self._references for note in reference.notes)
        return replace(verdict, notes=(*verdict.notes, *notes, *self._prober.notes))

    def time_baseline(self, name: str, source: str | None) -> Baseline:
        """Of a kernel, or with none of torch.compile. It need be right only in the timed calls."""
        baseline = Baseline(self.bench.key, name, source=source and digest(source))
        times = []
        try:
            with self._entrance.enter(source) as contestant, self._turn:
                for timer in self._timers:
                    if source is None:
                        with self._turn.compiling():
                            contestant.order("compile", timer.reference)
                    timer.warm([contestant])
                    samples = self._lookout.undisturbed(partial(timer.screen, contestant))
                    times.append(median(sample.time_us for sample in samples))
        except (Failure, Rejection) as failure:
            return replace(baseline, reason=str(failure).splitlines()[0][:300])
        time_us = weighted_mean(times, self.bench.shapes)
        return replace(baseline, time_us=time_us, times_us=tuple(times))

    def disassemble(self, source: str, shape: int) -> Message:
        """The counts of its instructions at a timed shape, or why there are none."""
        try:
            with self._entrance.enter(source) as contestant, self._turn:
                answer = contestant.order("disassemble", self._timers[shape].reference)
        except (Failure, Rejection) as failure:
            return {"reason": str(failure).splitlines()[0][:300]}
        return {"counts": {str(kind)[:40]: count for kind, count in answer.items() if type(count) is int}}

    def sanitize(self, source: str) -> Message:
        if not self._gpu:
            return {"skipped": "compute-sanitizer needs a GPU"}
        with self._spawner.folder(digest(source)) as folder, self._turn.untimed():
            torch.cuda.empty_cache()
            return sanitizer.inspect(self._subject | {"source": source, "folder": str(folder)})

    def _time_eager(self) -> None:
        """In a worker, exactly as candidates are timed, and before any of them exists."""
        try:
            with self._entrance.enter(None) as eager, self._turn:
                for timer in self._timers:
                    self._lookout.undisturbed(partial(timer.calibrate, eager))
        except Failure as failure:
            raise UsageError(f"the reference fails in a confined worker: {failure}") from None

    def _screen(self, contestant: Contestant, source: str) -> Verdict:
        if not self._gpu and backend_of(source) == "cuda":
            with stage(Stage.BUILD):
                contestant.order("build_only", self._references[0])
            return Verdict(ok=True, notes=("compiled, but not run; checking and timing it need a GPU",))
        stages.check(contestant, self._references)
        probes = self._prober.sample(contestant)
        if not self._gpu and backend_of(source) == "triton":
            probes += self._prober.sweep(contestant, source)  # with no time, it will never be confirmed
            note = "checked in Triton's interpreter, with an autotuner's first choice; timing it needs a GPU"
            return Verdict(ok=True, notes=(note,), tolerance_used=contestant.tolerance_used, probes=probes)
        with stage(Stage.TIMING):
            samples = self._lookout.undisturbed(lambda: [timer.screen(contestant) for timer in self._timers])
        verdict = feedback.with_samples(
            Verdict(ok=True, tolerance_used=contestant.tolerance_used, probes=probes), samples, self.bench
        )
        costliest = self._timers[costliest_shape(verdict, self.bench)]
        with stage(Stage.TIMING):
            costliest.warm([contestant])
        verdict = feedback.with_profile(verdict, contestant, costliest.reference)
        if (share := verdict.own_share or 0) < (least := self._settings.min_own_share):
            raise Rejection(
                Stage.TIMING, f"{share:.0%} of its time is in its own kernels, but {least:.0%} must be"
            )
        return verdict
