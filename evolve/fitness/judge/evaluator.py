"""Reaches a verdict: checks a candidate, screens its time, and confirms a would-be elite."""

import math
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch

from evolve.backends import WithoutDevice, backend_of
from evolve.config import FitnessSettings
from evolve.core.errors import UsageError
from evolve.core.records import (
    RULES,
    Baseline,
    Diagnosis,
    Disassembly,
    FailureKind,
    Inspection,
    Stage,
    Verdict,
)
from evolve.core.source import digest, fingerprint, static_fault
from evolve.core.speedup import correct_for_drift, costliest_shape
from evolve.fitness import precision
from evolve.fitness.judge import capacity, feedback, survey
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.confirmation import Confirmation
from evolve.fitness.judge.failures import CandidateFailure, NoResult, Rejection, stage
from evolve.fitness.judge.ranges import RangeChecker
from evolve.fitness.judge.recorded_calls import recorded_cases, require_recorded_inputs
from evolve.fitness.judge.remote.factory import WorkerFactory
from evolve.fitness.judge.remote.runner import CandidateRunner
from evolve.fitness.judge.remote.spawner import SpawnerClient
from evolve.fitness.judge.stages import Stages
from evolve.fitness.judge.timing.contention import ContentionMonitor
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.fitness.judge.timing.timer import Timer
from evolve.fitness.judge.tools import counters, sanitizer
from evolve.fitness.protocol import Incumbent, SeedBaseline
from evolve.fitness.worker.disassembly import INSTRUCTION_KINDS
from evolve.fitness.worker_protocol import (
    BuildOnly,
    CompileReference,
    CountInstructions,
    LocateInstructions,
    StartSession,
    WatchedJob,
)
from evolve.problems.loading import LoadedProblem
from evolve.problems.samples import decode_samples

_HOPELESS = 3  # times the incumbent's time; a kernel that takes so long is timed for one round only
_MOST_LOOPS = 12


class Evaluator:
    """Judges kernels for one problem. Its constructor runs the reference, and times it at each shape."""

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
        self._lock = DeviceLock(device)
        self._counters = counters.CounterReader(self._lock)
        self._contention = ContentionMonitor(device, self._lock, is_on=self._gpu and not settings.shared)
        precision.configure(settings.precision, device)
        loaded = LoadedProblem(
            problem, spawner.root, device, samples=None if samples is None else decode_samples(samples)
        )
        require_recorded_inputs(loaded)
        is_kernelbench = settings.precision == "kernelbench"
        # The same for every run and every node of a campaign, or their times would not compare.
        unlisted_shapes = [] if is_kernelbench else loaded.ranges.timed(random.Random(fingerprint(problem)))
        timed_count = len(unlisted_shapes) + sum(bool(shape.weight) for shape in loaded.shapes)
        with self._lock.background_work():  # this starts the judge's own CUDA context
            spare = capacity.spare_bytes(device) // timed_count

        with self._lock:
            self._contention.require_idle()  # before another program's memory is taken
            self._references = [
                Reference(loaded, shape, settings.precision, spare) for shape in loaded.shapes
            ]
            timed = [reference for reference in self._references if reference.shape.weight]
            if not is_kernelbench:
                survey.refuse_if_degenerate(timed)
            ranges = RangeChecker(loaded.ranges, self._references)
            largest = max(ranges.largest_bytes(), *(reference.bytes for reference in self._references))
            unlisted = ranges.references_at(unlisted_shapes, spare)
            recorded, self._notes = (
                ([], []) if is_kernelbench else recorded_cases(loaded, self._references, ranges, spare)
            )
            self.capacity = capacity.plan(device, largest, settings.workers)
        self._stages = Stages(self._references, ranges, recorded)

        self._session = StartSession(problem, str(device), settings.precision, self.capacity.memory_share)
        self._workers = WorkerFactory(
            spawner, self._lock, self._session, settings.timeout, self._references[0]
        )
        self._stack = ExitStack()
        with _blamed_on_reference():
            self._eager = self._stack.enter_context(self._workers.start(None, is_baseline=True))
        weights = [reference.shape.weight for reference in timed]
        weights += survey.unlisted_weights(timed, unlisted, gpu=self._gpu)
        self._timers = [
            Timer(reference, self._eager, weight, gpu=self._gpu, spare_bytes=spare)
            for reference, weight in zip(timed + unlisted, weights, strict=True)
        ]
        self._time_eager()

        facts = self._references, self._timers[len(timed) :], loaded, settings.precision, len(recorded)
        with self._lock:
            bench = self._contention.undisturbed(partial(survey.describe, *facts))
            self.bench = self._contention.undisturbed(partial(survey.with_plain_times, bench, self._eager))
        self._confirmation = Confirmation(
            self._workers,
            self._lock,
            self._contention,
            self._timers,
            self._stages,
            self.bench,
            settings.max_slowdown,
        )

    def close(self) -> None:
        """End the reference's worker."""
        self._stack.close()

    def evaluate(
        self, source: str, incumbent: Incumbent | None = None, seed: SeedBaseline | None = None
    ) -> Verdict:
        """Check a kernel and time it. If it may beat the incumbent, confirm that in a new worker."""
        if fault := static_fault(source):
            return Verdict(False, Stage.STATIC, fault, rules=RULES, failure=FailureKind.ERROR)
        try:
            with self._spawner.folder(digest(source)):  # its builds serve both of its workers
                with self._workers.start(source) as runner, self._lock:
                    verdict = self._screen(runner, source, incumbent)
                if seed and seed.timings and verdict.time_us:
                    pairs = zip(seed.timings, verdict.timings + verdict.unlisted_timings, strict=True)
                    verdict = feedback.with_slowdowns(
                        verdict, [correct_for_drift(*pair).time_us for pair in pairs]
                    )
                if self._confirmation.is_due(verdict, incumbent, seed):
                    verdict = self._confirmation.confirm(verdict, source, incumbent, seed)
                if verdict.confirmed:
                    self._spawner.keep(digest(source))
        except Rejection as rejection:
            verdict = self._verdict_of(rejection)
        notes = dict.fromkeys(note for reference in self._references for note in reference.notes)
        return replace(
            verdict, notes=(*verdict.notes, *notes, *self._notes, *self._stages.ranges.notes), rules=RULES
        )

    def time_baseline(self, name: str, source: str | None) -> Baseline:
        """Time a kernel, or with no source torch.compile. It need be right only in the timed calls."""
        baseline = Baseline(self.bench.key, name, source=source and digest(source))
        runs = []
        try:
            with self._workers.start(source) as runner, self._lock:
                for timer in self._timers:
                    runner.reset_build_limit()
                    if source is None:
                        with self._lock.compiling():
                            runner.run_unchecked(CompileReference, timer.reference)
                    timer.warm([runner])
                    runs.append(self._contention.undisturbed(partial(timer.screen, runner)))
        except (CandidateFailure, Rejection) as failure:
            self._require_eager_alive(failure)
            return replace(baseline, reason=_first_line(failure))
        ours, eager = zip(*runs, strict=True)
        timed = feedback.with_timings(Verdict(ok=True), ours, eager, self.bench)
        return replace(
            baseline,
            time_us=timed.time_us,
            times_us=tuple(timing.time_us for timing in timed.timings),
            speedup=timed.speedup,
            speedups=tuple((timing.eager_us or 0) / timing.time_us for timing in timed.timings),
        )

    def disassemble(self, source: str, shape: int) -> Disassembly:
        """Count a kernel's instructions at a timed shape."""
        try:
            with self._workers.start(source) as runner, self._lock:
                counts = _count_instructions(runner, self._timers[shape].reference)
        except (CandidateFailure, Rejection) as failure:
            raise NoResult(
                f"the machine code of {fingerprint(source)} cannot be read: {_first_line(failure)}"
            ) from None
        return Disassembly(fingerprint(source), self.bench.hardware, counts)

    def sanitize(self, source: str) -> Inspection:
        """Run a kernel under compute-sanitizer's memory check."""
        if not self._gpu:
            return Inspection(fingerprint(source), self.bench.key, skipped="compute-sanitizer needs a GPU")
        with self._spawner.folder(digest(source)) as folder:
            with self._lock.untimed_work():
                torch.cuda.empty_cache()
            job = WatchedJob(self._session, source, str(folder), self._samples)
            return sanitizer.inspect(job, self._lock, self.bench.key)

    def diagnose(self, source: str, shape: int) -> Diagnosis:
        """Measure what bounds a kernel at a timed shape. What cannot be had is left out, with the reason."""
        found, reference = Diagnosis(fingerprint(source), self.bench.key), self._timers[shape].reference
        lines: counters.KernelLines = {}
        with self._spawner.folder(digest(source)) as folder:  # its builds serve the profiler too
            try:
                with self._workers.start(source) as runner, self._lock:
                    found = replace(found, instructions=_count_instructions(runner, reference))
                    loops = [line[:300] for line in runner.report_loops()[:_MOST_LOOPS]]
                    found = replace(found, loops=tuple(loops))
                    if self._gpu and self._counters.is_available:
                        lines = runner.run_unchecked(LocateInstructions, reference)
            except (CandidateFailure, Rejection) as failure:
                found = replace(found, missing=f"its machine code cannot be read: {_first_line(failure)}")
            if not self._gpu:
                return found
            job = WatchedJob(self._session, source, str(folder), self._samples, reference.shape.index)
            try:
                return replace(found, counters=self._counters.read(job, lines))
            except NoResult as obstacle:
                return replace(found, missing=str(obstacle))

    def _screen(self, runner: CandidateRunner, source: str, incumbent: Incumbent | None) -> Verdict:
        """Check a kernel, time it briefly and profile it. With no GPU for it, do as much as is possible."""
        fallback = None if self._gpu else backend_of(source).without_device
        if fallback is WithoutDevice.COMPILE:
            with stage(Stage.BUILD):
                runner.run_unchecked(BuildOnly, self._references[0])
            return Verdict(ok=True, notes=("compiled, but not run; checking and timing it need a GPU",))
        probes = self._stages.check_candidate(runner)
        if fallback is WithoutDevice.INTERPRET:  # with no time, it never reaches the confirmation
            probes += self._stages.check_would_be_elite(runner, source)
            note = "checked in Triton's interpreter, with an autotuner's first choice; timing it needs a GPU"
            verdict = Verdict(ok=True, notes=(note,), probes=probes, assumptions=self.bench.assumptions)
            return feedback.with_findings(verdict, runner)
        with stage(Stage.TIMING):
            hopeless = _HOPELESS * ((incumbent and incumbent.time_us) or math.inf)
            hopeless *= sum(timer.weight for timer in self._timers)
            runs = self._contention.undisturbed(
                lambda: [timer.screen(runner, hopeless / timer.weight) for timer in self._timers]
            )
            ours, eager = zip(*runs, strict=True)
            verdict = feedback.with_findings(Verdict(ok=True, probes=probes), runner)
            verdict = feedback.with_timings(verdict, ours, eager, self.bench)
            costliest = self._timers[costliest_shape(verdict, self.bench)]
            costliest.warm([runner])
            verdict = feedback.with_profile(verdict, runner, costliest.reference, source)
            if (share := verdict.own_share or 0) < (least := self._settings.min_own_share):
                raise CandidateFailure(
                    f"{share:.0%} of its time is in its own kernels, but {least:.0%} must be"
                )
        return verdict

    def _verdict_of(self, rejection: Rejection) -> Verdict:
        """Return a rejection's verdict. Raise instead if the judge or another program may be to blame."""
        self._require_eager_alive(rejection)
        verdict = rejection.verdict
        if verdict.failure in (FailureKind.HANG, FailureKind.OUT_OF_MEMORY):
            with self._lock:
                self._contention.require_idle()
        if verdict.stage is Stage.SMOKE and verdict.failure is FailureKind.INTERPRETER:
            note = "Triton's interpreter lacks parts of the language, such as libdevice; a GPU may differ"
            return replace(verdict, notes=(note,))
        return verdict

    def _time_eager(self) -> None:
        """Time the reference in a worker, exactly as candidates are timed, and before any of them exists."""
        with _blamed_on_reference(), self._lock:
            for timer in self._timers:
                self._contention.undisturbed(timer.calibrate)
        self._eager.is_trusted = True

    def _require_eager_alive(self, failure: Exception) -> None:
        """Raise if the reference's worker failed, which is no fault of the kernel timed beside it."""
        if self._eager.has_failed:
            raise RuntimeError(f"the reference failed in its worker: {failure}")


def _count_instructions(runner: CandidateRunner, reference: Reference) -> dict[str, int]:
    """Return the counts of the known kinds. A worker is untrusted, and these reach prompts."""
    counts = runner.run_unchecked(CountInstructions, reference)
    return {kind: count for kind, count in counts.items() if kind in INSTRUCTION_KINDS}


def _first_line(failure: Exception) -> str:
    return str(failure).partition("\n")[0][:300]


@contextmanager
def _blamed_on_reference() -> Iterator[None]:
    try:
        yield
    except CandidateFailure as failure:
        raise UsageError(f"the reference fails in a confined worker: {failure}") from None
