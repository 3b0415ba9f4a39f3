"""Runs one kernel in one worker: hands it cases through the arena, and has what comes back verified."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from evolve.backends import backend_of
from evolve.fitness.arena import Arena, raw_bytes, synchronize
from evolve.fitness.judge.answers.cases import JudgeCase
from evolve.fitness.judge.answers.fixed_inputs import are_identical
from evolve.fitness.judge.answers.oracle import identical
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.failures import CandidateFailure, malformed_answer, without_paths
from evolve.fitness.judge.remote import verification
from evolve.fitness.judge.remote.arena_layout import BAND_BYTES, ArenaLayout, PlacedCall
from evolve.fitness.judge.remote.worker import BUILD_SECONDS, Worker
from evolve.fitness.judge.timing import burst
from evolve.fitness.judge.timing.statistics import TimedCall
from evolve.fitness.wire import Result
from evolve.fitness.worker_protocol import (
    AttachArena,
    ConstructModel,
    Descriptions,
    Input,
    LoadCandidate,
    ReleaseMemory,
    ReportLoops,
    ResendKept,
    RunBurst,
    RunGuarded,
    RunTimed,
    TimePlainRead,
    WorkerCommand,
)
from evolve.tensors import weights
from evolve.tensors.spec import WIDEST_LOAD

_SHORTEST_LIMIT = 2.0
_HUNG_AT_TIMES_EAGER = 100
_CALLS_TO_WARM = 2
_SAMPLE_STRIDE = 4099
_BASELINE_MEMORY_SHARE = 1 / 16  # of the GPU's memory, that a baseline may hold between its calls
_FEW_OUTPUTS = 64
_NEAR_MISS = 1000  # times the limit


class CandidateRunner:
    """Calls the kernel in a worker. Its methods raise CandidateFailure.

    With `is_baseline`, the kernel is the reference, the seed or the elite, and is only there to be timed.
    """

    def __init__(
        self, worker: Worker, device: torch.device, timeout: float, *, interpreted: bool, is_baseline: bool
    ) -> None:
        self.tolerance_used = 0.0
        self.gaps: str | None = None  # describes the first output that had any
        self.has_failed = False
        self.has_seen_recorded = False  # a user's real values, which its messages could repeat
        self.is_trusted = False  # its outputs need no checking
        self._worker = worker
        self._device = device
        self._timeout = timeout
        self._interpreted = interpreted
        self._is_baseline = is_baseline
        self._arena = Arena.allocate(8, torch.device("cpu"))  # until a case needs one
        self._model: torch.nn.Module | None = None  # the reference whose weights the worker holds
        self._fixed: dict[str, torch.Tensor] = {}  # the fixed inputs that the worker's model has been given
        self._calls: Counter[str] = Counter()  # at each shape, since the model was constructed
        self._hint = ""

    def close(self) -> None:
        """Kill the worker, and free the arena."""
        self._worker.close()
        self._arena.close()

    def make_room(self, size: int, *, output_bytes: int = 0) -> None:
        """Grow the arena to this size. That is slow on a GPU, so do it before taking the device lock."""
        if size > len(self._arena.memory):
            self._new_arena(size, output_bytes)

    def is_warm(self, reference: Reference, model: torch.nn.Module | None) -> bool:
        """Return whether the first calls at a shape are over, which may pack weights, autotune or capture."""
        is_ready = self._model is model and are_identical(self._fixed, reference.fixed_inputs)
        return is_ready and self._calls[str(reference.shape.arguments)] >= _CALLS_TO_WARM

    def reset_build_limit(self) -> None:
        """Give the kernel its whole time for building again, since it may compile anew for each size."""
        self._worker.build_seconds_left = BUILD_SECONDS

    def load(self, source: str) -> None:
        """Import a candidate in the worker."""
        try:
            self._worker.ask(LoadCandidate(source, backend_of(source).name), None)
        except CandidateFailure as failure:
            if self.has_seen_recorded:
                failure.reason = failure.summary
            raise

    def call(self, reference: Reference, case: JudgeCase, *, keep: bool = False) -> TimedCall:
        """Check and time one call. Every call is both, so a kernel cannot tell which one counts for what."""
        with self._prepared(reference, case) as call:
            result = self._worker.ask(RunTimed(call.slots, call.inputs_end, keep), self._limit(reference))
            self._calls[str(reference.shape.arguments)] += 1
            if not self.is_trusted:
                self._check_outputs(call, result.outputs)
                verification.check_inputs_intact(self._arena, call)
                gaps = verification.check_layouts(
                    call, result.layouts, private=case.is_private or self.has_seen_recorded
                )
                self.gaps = self.gaps or gaps
            self._release_baseline_memory()
            if not 0 < result.time_us < math.inf:
                raise CandidateFailure("the worker's clock gave no usable time")
            return TimedCall(result.time_us, result.launch_us if 0 <= result.launch_us < math.inf else 0.0)

    def call_allowing_for_chance(self, reference: Reference, case: JudgeCase) -> JudgeCase:
        """Check a case, and return the last one tried. Two new draws that pass excuse a rare near miss.

        With few outputs, one that cancels to nearly zero by chance sets a limit that no kernel can meet.
        """
        try:
            self.call(reference, case)
        except CandidateFailure as failure:
            few = any(expected.truth.numel() <= _FEW_OUTPUTS for expected in case.expected.values())
            if not (few and 1 < (failure.tolerance_used or 0) < _NEAR_MISS):
                raise
            for _ in range(2):
                if (other := reference.another_case(case.distribution)) is None:
                    raise
                self.call(reference, case := other)
        return case

    def call_guarded(self, reference: Reference, case: JudgeCase) -> None:
        """Check one call, with guard bands around each tensor that the kernel allocates."""
        # A CPU's loads can need more alignment than an export checks, so this call has no more than that.
        with self._prepared(reference, case, shift=WIDEST_LOAD if self._device.type == "cpu" else 0) as call:
            result = self._worker.ask(RunGuarded(call.slots), self._timeout)
            if fault := result.out_of_bounds:
                raise CandidateFailure(
                    without_paths(fault), summary="wrote out of bounds", quotes_worker=True
                )
            self._check_outputs(call, result.outputs)
            verification.check_inputs_intact(self._arena, call)

    def run_unchecked(
        self, command: Callable[[Input], WorkerCommand[Result]], reference: Reference
    ) -> Result:
        """Send a command that takes the problem's inputs, such as to profile. No output is checked."""
        with self._prepared(reference, reference.case(reference.stability[0])) as call:
            return self._worker.ask(command(call.inputs), self._timeout)

    def report_loops(self) -> list[str]:
        """Return the vectoriser's report, unless that could quote a user's recorded values."""
        return [] if self.has_seen_recorded else self._worker.ask(ReportLoops(), self._timeout)

    def time_plain_read(self, size: int) -> float:
        """Return the µs of a call that only reads so many bytes from a cold cache."""
        self.make_room(size)
        time_us = self._worker.ask(TimePlainRead(size), self._timeout)
        self._release_baseline_memory()
        return time_us

    def check_kept(self, reference: Reference, case: JudgeCase) -> None:
        """Check that the outputs of the last call with `keep` are still right."""
        label = "an earlier output, after later calls (each call must return new tensors)"
        with self._prepared(reference, case, label) as call:
            call.copies = {}  # no call is made, so nothing is overwritten
            self._check_outputs(call, self._worker.ask(ResendKept(call.outputs), self._timeout))

    def burst(self, cases: Sequence[JudgeCase], *, idle: bool = False) -> float:
        """Return the microseconds that calls made back to back take, by the judge's own clock."""
        layout = ArenaLayout()
        calls = [PlacedCall(case, layout) for case in cases]
        command = RunBurst([call.slots for call in calls], idle)
        with self._labelled("calls made back to back", cases[0]):
            self._clear(layout)
            probes = self._arena.memory[BAND_BYTES : layout.size].view(torch.int64)[::_SAMPLE_STRIDE]
            on_gpu = partial(burst.on_gpu, arena=self._arena, copies=len(layout.placed))
            run = on_gpu if self._device.type == "cuda" else burst.on_cpu
            elapsed_us, outputs, seen = run(
                self._worker, command, partial(self._write, layout), probes, self._timeout
            )
            if len(outputs) != len(calls):
                raise malformed_answer()
            for call, claimed in zip([] if idle else calls, outputs, strict=False):
                self._check_outputs(call, claimed)
            if not identical(seen, probes):
                raise CandidateFailure("outputs were still being written after the worker called them done")
            self._release_baseline_memory()
        return elapsed_us

    @contextmanager
    def _prepared(
        self, reference: Reference, case: JudgeCase, label: str | None = None, *, shift: int = 0
    ) -> Iterator[PlacedCall]:
        """Give the worker a case's weights, put its inputs in the arena, and yield their slots."""
        with self._labelled(label or case.label, case):
            if self._model is not case.model or not are_identical(self._fixed, case.fixed):
                self._construct(reference, case.model)
                self._fixed = case.fixed
            layout = ArenaLayout(shift)
            call = PlacedCall(case, layout)
            self._fill(layout)
            yield call

    @contextmanager
    def _labelled(self, label: str, case: JudgeCase) -> Iterator[None]:
        """Start the reason of any failure inside with the case's label, and keep private values out of it."""
        self.has_seen_recorded = self.has_seen_recorded or case.is_recorded
        try:
            yield
        except CandidateFailure as failure:
            self.has_failed = True
            is_private = case.is_private or (self.has_seen_recorded and failure.quotes_worker)
            reason = failure.summary if is_private else failure.reason
            failure.reason = reason if failure.in_build else f"{label}: {reason}"
            raise

    def _check_outputs(self, call: PlacedCall, claimed: Descriptions) -> None:
        used = verification.check_outputs(self._arena, call, claimed, self._hint)
        self.tolerance_used = max(self.tolerance_used, used)

    def _limit(self, reference: Reference) -> float:
        """Return the seconds that a call may take. A warm one that takes far longer than eager has hung."""
        if not self.is_warm(reference, self._model) or self._interpreted or not reference.eager_us:
            return self._timeout
        return min(self._timeout, max(_SHORTEST_LIMIT, _HUNG_AT_TIMES_EAGER * reference.eager_us / 1e6))

    def _construct(self, reference: Reference, model: torch.nn.Module) -> None:
        layout, shape = ArenaLayout(), reference.shape
        slots = {name: layout.place(tensor.detach()) for name, tensor in weights.named(model).items()}
        if slots:
            self._fill(layout)
        command = ConstructModel(shape.index, shape.sizes, slots, list(weights.learned(model)))
        reported = self._worker.ask(command, self._timeout)
        unmatched = [name for name in slots if name in reported]
        self._hint = f"; ModelNew has no tensor to take the weights {unmatched!s:.200}" if unmatched else ""
        self._model, self._calls = model, Counter()

    def _new_arena(self, size: int, output_bytes: int = 0) -> None:
        old, self._arena = self._arena, Arena.allocate(size, self._device)
        old.close()
        self._worker.ask(AttachArena(len(self._arena.memory), output_bytes), None, [self._arena.descriptor])

    def _release_baseline_memory(self) -> None:
        """Shrink a baseline's GPU memory. With large cases, the next answer and the next call need it."""
        if not (self._is_baseline and self._device.type == "cuda"):
            return
        most = _BASELINE_MEMORY_SHARE * torch.cuda.get_device_properties(self._device).total_memory
        if len(self._arena.memory) > most:
            self._new_arena(BAND_BYTES)
        self._worker.ask(ReleaseMemory(int(most)), self._timeout)

    def _fill(self, layout: ArenaLayout) -> None:
        self._clear(layout)
        self._write(layout)
        synchronize(self._device)

    def _clear(self, layout: ArenaLayout) -> None:
        self.make_room(layout.size)
        self._arena.memory[: layout.size].view(torch.int64).fill_(-1)  # POISON, eight bytes at a time
        synchronize(self._device)

    def _write(self, layout: ArenaLayout) -> None:
        for slot, tensor in layout.placed:
            self._arena.bytes_of(slot).copy_(raw_bytes(tensor))
