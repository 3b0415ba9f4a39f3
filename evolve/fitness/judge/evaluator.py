"""Reaches a verdict: checks a candidate, screens its time, and confirms a would-be elite."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch

from evolve.backends import WithoutDevice, backend_of
from evolve.config import FitnessSettings
from evolve.core.errors import UsageError
from evolve.core.records import HUNG, RULES, Baseline, Stage, Verdict
from evolve.core.source import digest, fingerprint, static_fault
from evolve.core.speedup import as_beside, costliest_shape
from evolve.fitness import precision
from evolve.fitness.client import Incumbent, SeedBaseline
from evolve.fitness.judge import capacity, feedback, sanitizer, stages, survey
from evolve.fitness.judge.answers.recorded_calls import recorded_cases, require_recorded_inputs
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.confirmation import Confirmation
from evolve.fitness.judge.probing import RangeChecker
from evolve.fitness.judge.remote import CandidateFailure, SpawnerClient
from evolve.fitness.judge.runner import CandidateRunner
from evolve.fitness.judge.stages import Rejection, stage
from evolve.fitness.judge.timing.contention import ContentionMonitor
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.fitness.judge.timing.timer import Timer
from evolve.fitness.judge.worker_factory import WorkerFactory
from evolve.fitness.wire import Message
from evolve.problems.loading import LoadedProblem
from evolve.problems.samples import decode_samples


class Evaluator:
    def __init__(
        self,
        problem: str,
        samples: bytes | None,
        settings: FitnessSettings,
        device: torch.device,
        spawner: SpawnerClient,
    ) -> None:
        self._samples = samples
        self._settings = settings
        self._gpu = device.type == "cuda"
        self._spawner = spawner
        self._subject = {"problem": problem, "device": str(device), "setting": settings.precision}
        self._turn = DeviceLock(device)
        self._contention = ContentionMonitor(device, self._turn, is_on=self._gpu and not settings.shared)
        precision.configure(settings.precision, device)
        loaded = LoadedProblem(
            problem, spawner.root, device, samples=None if samples is None else decode_samples(samples)
        )
        require_recorded_inputs(loaded)
        is_kernelbench = settings.precision == "kernelbench"
        # The same for every run and every node of a campaign, or their times would not compare.
        secret = [] if is_kernelbench else loaded.ranges.timed(random.Random(fingerprint(problem)))
        with self._turn.stirring():  # this starts the judge's own context
            spare = capacity.spare_bytes(device) // (
                len(secret) + sum(bool(shape.weight) for shape in loaded.shapes)
            )
        with self._turn:
            self._contention.require_calm()  # before another program's memory is taken
            self._references = [
                Reference(loaded, shape, settings.precision, spare) for shape in loaded.shapes
            ]
            timed = [reference for reference in self._references if reference.shape.weight]
            if not is_kernelbench:
                survey.refuse_if_void(timed)
            self._prober = RangeChecker(loaded.ranges, self._references)
            largest = max(self._prober.largest_bytes(), *(reference.bytes for reference in self._references))
            unlisted = self._prober.references_at(secret, spare)
            self._recorded, self._notes = (
                ([], []) if is_kernelbench else recorded_cases(loaded, self._references, self._prober, spare)
            )
            self.capacity = capacity.plan(device, largest, settings.workers)
        opening = self._subject | {"memory_share": self.capacity.memory_share}
        self._worker_factory = WorkerFactory(
            spawner, self._turn, opening, settings.timeout, self._references[0]
        )
        self._stack = ExitStack()
        with _blamed_on_reference():
            self._eager = self._stack.enter_context(self._worker_factory.enter(None, is_bystander=True))
        weights = [one.shape.weight for one in timed] + survey.unlisted_weights(
            timed, unlisted, gpu=self._gpu
        )
        self._timers = [
            Timer(reference, self._eager, weight, gpu=self._gpu, spare_bytes=spare)
            for reference, weight in zip(timed + unlisted, weights, strict=True)
        ]
        self._time_eager()
        with self._turn:
            facts = (
                self._references,
                self._timers[len(timed) :],
                loaded,
                settings.precision,
                len(self._recorded),
            )
            self.bench = self._contention.undisturbed(partial(survey.describe, *facts))
        self._confirmation = Confirmation(
            self._worker_factory,
            self._turn,
            self._contention,
            self._timers,
            self._prober,
            self.bench,
            settings.max_slowdown,
        )

    def close(self) -> None:
        self._stack.close()

    def evaluate(
        self, source: str, incumbent: Incumbent | None = None, seed: SeedBaseline | None = None
    ) -> Verdict:
        if fault := static_fault(source):
            return Verdict(ok=False, stage=Stage.STATIC, reason=fault, rules=RULES)
        try:
            with self._spawner.folder(digest(source)):  # its builds serve both of its workers
                with self._worker_factory.enter(source) as runner, self._turn:
                    verdict = self._screen(runner, source)
                if seed and seed.timings and verdict.time_us:
                    pairs = zip(seed.timings, verdict.timings + verdict.unlisted_timings, strict=True)
                    verdict = feedback.against_seed(verdict, [as_beside(*pair).time_us for pair in pairs])
                if self._confirmation.is_due(verdict, incumbent, seed):
                    verdict = self._confirmation.confirm(verdict, source, incumbent, seed)
                if verdict.confirmed:
                    self._spawner.keep(digest(source))
        except Rejection as rejection:
            self._require_eager(rejection)
            verdict = rejection.verdict
            if HUNG in str(rejection) or "out of memory" in str(rejection):  # another program may be to blame
                with self._turn:
                    self._contention.require_calm()
            if verdict.stage is Stage.SMOKE and "InterpreterError" in str(rejection):
                note = "Triton's interpreter lacks parts of the language, such as libdevice; a GPU may differ"
                verdict = replace(verdict, notes=(note,))
        notes = dict.fromkeys(note for reference in self._references for note in reference.notes)
        return replace(
            verdict, notes=(*verdict.notes, *notes, *self._notes, *self._prober.notes), rules=RULES
        )

    def time_baseline(self, name: str, source: str | None) -> Baseline:
        """Of a kernel, or with none of torch.compile. It need be right only in the timed calls."""
        baseline = Baseline(self.bench.key, name, source=source and digest(source))
        runs = []
        try:
            with self._worker_factory.enter(source) as runner, self._turn:
                for timer in self._timers:
                    runner.renew_time_to_build()
                    if source is None:
                        with self._turn.compiling():
                            runner.order("compile", timer.reference)
                    timer.warm([runner])
                    runs.append(self._contention.undisturbed(partial(timer.screen, runner)))
        except (CandidateFailure, Rejection) as failure:
            self._require_eager(failure)
            return replace(baseline, reason=str(failure).splitlines()[0][:300])
        ours, eager = zip(*runs, strict=True)
        timed = feedback.with_samples(Verdict(ok=True), ours, eager, self.bench)
        return replace(
            baseline,
            time_us=timed.time_us,
            times_us=tuple(timing.time_us for timing in timed.timings),
            speedup=timed.speedup,
            speedups=tuple((timing.eager_us or 0) / timing.time_us for timing in timed.timings),
        )

    def disassemble(self, source: str, shape: int) -> Message:
        """The counts of its instructions at a timed shape, or why there are none."""
        try:
            with self._worker_factory.enter(source) as runner, self._turn:
                answer = runner.order("disassemble", self._timers[shape].reference)
        except (CandidateFailure, Rejection) as failure:
            return {"reason": str(failure).splitlines()[0][:300]}
        return {"counts": {str(kind)[:40]: count for kind, count in answer.items() if type(count) is int}}

    def sanitize(self, source: str) -> Message:
        if not self._gpu:
            return {"skipped": "compute-sanitizer needs a GPU"}
        with self._spawner.folder(digest(source)) as folder, self._turn.untimed():
            torch.cuda.empty_cache()
            return sanitizer.inspect(
                self._subject | {"source": source, "folder": str(folder), "samples": self._samples}
            )

    def _time_eager(self) -> None:
        """In a worker, exactly as candidates are timed, and before any of them exists."""
        with _blamed_on_reference(), self._turn:
            for timer in self._timers:
                self._contention.undisturbed(timer.calibrate)
        self._eager.is_trusted = True

    def _require_eager(self, failure: Exception) -> None:
        """A failure of the reference's worker is no fault of the kernel that was timed beside it."""
        if self._eager.has_failed:
            raise RuntimeError(f"the reference failed in its worker: {failure}")

    def _screen(self, runner: CandidateRunner, source: str) -> Verdict:
        fallback = None if self._gpu else backend_of(source).without_device
        if fallback is WithoutDevice.COMPILE:
            with stage(Stage.BUILD):
                runner.order("build_only", self._references[0])
            return Verdict(ok=True, notes=("compiled, but not run; checking and timing it need a GPU",))
        stages.check(runner, self._references)
        probes = self._prober.sample(runner)
        is_interpreted = fallback is WithoutDevice.INTERPRET
        if is_interpreted:  # with no time, it will never be confirmed
            stages.check_hard_cases(runner, self._prober.hard_references())
            probes += self._prober.sweep(runner, source)
        stages.check_recorded(runner, self._recorded)
        verdict = Verdict(ok=True, probes=probes)
        if is_interpreted:
            note = "checked in Triton's interpreter, with an autotuner's first choice; timing it needs a GPU"
            return feedback.with_findings(
                replace(verdict, notes=(note,), assumptions=self.bench.assumptions), runner
            )
        with stage(Stage.TIMING):
            runs = self._contention.undisturbed(lambda: [timer.screen(runner) for timer in self._timers])
        ours, eager = zip(*runs, strict=True)
        verdict = feedback.with_samples(feedback.with_findings(verdict, runner), ours, eager, self.bench)
        costliest = self._timers[costliest_shape(verdict, self.bench)]
        with stage(Stage.TIMING):
            costliest.warm([runner])
        verdict = feedback.with_profile(verdict, runner, costliest.reference, source)
        if (share := verdict.own_share or 0) < (least := self._settings.min_own_share):
            raise Rejection(
                Stage.TIMING, f"{share:.0%} of its time is in its own kernels, but {least:.0%} must be"
            )
        return verdict


@contextmanager
def _blamed_on_reference() -> Iterator[None]:
    try:
        yield
    except CandidateFailure as failure:
        raise UsageError(f"the reference fails in a confined worker: {failure}") from None
