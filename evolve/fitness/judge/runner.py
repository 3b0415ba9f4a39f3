"""One kernel in one worker: hands it cases through the arena, and checks what comes back."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import torch

from evolve.backends import backend_of
from evolve.fitness.arena import Arena, raw_bytes, synchronize
from evolve.fitness.judge.answers.cases import JudgeCase
from evolve.fitness.judge.answers.oracle import identical
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.arena_layout import BAND_BYTES, ArenaLayout, PlacedCall
from evolve.fitness.judge.remote import BUILD_SECONDS, CandidateFailure, Worker
from evolve.fitness.judge.timing import burst
from evolve.fitness.judge.timing.statistics import TimedCall
from evolve.fitness.wire import Message
from evolve.tensors import trees, weights
from evolve.tensors.output_layout import OutputLayout, gaps_in, layout_fault
from evolve.tensors.strides import POISON
from evolve.tensors.tolerance import is_finite

_SHORTEST_LIMIT = 2.0
_HUNG_AT_TIMES_EAGER = 100
_CALLS_TO_WARM = 2
_SAMPLE_STRIDE = 4099
_BYSTANDERS_SHARE = 1 / 16  # of the GPU's memory, that one may hold between its calls
_MALFORMED = "the worker's answer is malformed"


class CandidateRunner:
    """A bystander is only there to be timed beside a candidate."""

    def __init__(
        self, worker: Worker, device: torch.device, timeout: float, *, interpreted: bool, is_bystander: bool
    ) -> None:
        self.tolerance_used = 0.0
        self.gaps: str | None = None  # the first output that had any
        self.has_failed = False
        self.has_seen_recorded = False  # a user's real values, which its messages could repeat
        self.is_trusted = False  # its outputs need no checking
        self._worker = worker
        self._device = device
        self._timeout = timeout
        self._interpreted = interpreted
        self._is_bystander = is_bystander
        self._arena = Arena.allocate(8, torch.device("cpu"))  # until a case needs one
        self._model: torch.nn.Module | None = None  # the reference whose weights the worker holds
        self._calls: Counter[str] = Counter()  # at each shape, since it was constructed
        self._hint = ""

    def close(self) -> None:
        self._worker.close()
        self._arena.close()

    def make_room(self, size: int, *, output_bytes: int = 0) -> None:
        """Allocating on a GPU is slow, so this is best done before the turn, for the outputs too."""
        if size > len(self._arena.memory):
            self._new_arena(size, output_bytes)

    def is_warm(self, reference: Reference, model: torch.nn.Module | None) -> bool:
        """The first calls with new weights or sizes may repack the weights, autotune or capture a graph."""
        return self._model is model and self._calls[str(reference.shape.arguments)] >= _CALLS_TO_WARM

    def renew_time_to_build(self) -> None:
        self._worker.build_seconds_left = BUILD_SECONDS

    def load(self, source: str) -> None:
        try:
            self._worker.ask({"do": "load", "source": source, "backend": backend_of(source).name}, None)
        except CandidateFailure as failure:
            failure.args = (failure.summary,) if self.has_seen_recorded else failure.args
            raise

    def call(self, reference: Reference, case: JudgeCase, *, keep: bool = False) -> TimedCall:
        """Every call is both checked and timed, so a kernel cannot tell which one counts for what."""
        with self._prepared(reference, case) as call:
            request = {"do": "call", "span": call.inputs_end, "keep": keep, **call.message}
            answer = self._worker.ask(request, self._limit(reference))
            self._calls[str(reference.shape.arguments)] += 1
            if not self.is_trusted:
                self._verify(call, answer)
                self._verify_layouts(call, answer)
            self._step_aside()
            match answer:
                case {"time_us": float(time_us), "launch_us": float(launch_us)} if 0 < time_us < math.inf:
                    return TimedCall(time_us, launch_us if 0 <= launch_us < math.inf else 0.0)
            raise CandidateFailure("the worker's clock gave no usable time")

    def call_guarded(self, reference: Reference, case: JudgeCase) -> None:
        with self._prepared(reference, case) as call:
            self._verify(call, self._worker.ask({"do": "call_guarded", **call.message}, self._timeout))

    def order(self, task: str, reference: Reference) -> Message:
        """Have the worker do something else with the problem's inputs. Its outputs are not looked at."""
        with self._prepared(reference, reference.case(reference.stability[0])) as call:
            return self._worker.ask({"do": task, "inputs": call.inputs}, self._timeout)

    def check_kept(self, reference: Reference, case: JudgeCase) -> None:
        """The outputs of the last kept call must still be right."""
        label = "an earlier output, after later calls (each call must return new tensors)"
        with self._prepared(reference, case, label) as call:
            call.copies = {}  # no call is made, so nothing is overwritten
            self._verify_outputs(
                call, self._worker.ask({"do": "recall", "outputs": call.outputs}, self._timeout)
            )

    def burst(self, cases: Sequence[JudgeCase], *, idle: bool = False) -> float:
        """Microseconds for calls made back to back, by the judge's own clock."""
        layout = ArenaLayout()
        calls = [PlacedCall(case, layout) for case in cases]
        request = {"do": "burst", "calls": [call.message for call in calls], "idle": idle}
        with self._blamed_on("calls made back to back", cases[0]):
            self._clear(layout)
            spots = self._arena.memory[BAND_BYTES : layout.size].view(torch.int64)[::_SAMPLE_STRIDE]
            on_gpu = partial(burst.on_gpu, arena=self._arena, copies=len(layout.placed))
            run = on_gpu if self._device.type == "cuda" else burst.on_cpu
            elapsed_us, answer, seen = run(
                self._worker, request, partial(self._write, layout), spots, self._timeout
            )
            if not isinstance(answers := answer.get("answers"), list) or len(answers) != len(calls):
                raise CandidateFailure(_MALFORMED)
            for call, delivered in zip([] if idle else calls, answers, strict=False):
                self._verify_outputs(call, delivered)
            if not identical(seen, spots):
                raise CandidateFailure("outputs were still being written after the worker called them done")
            self._step_aside()
        return elapsed_us

    @contextmanager
    def _prepared(
        self, reference: Reference, case: JudgeCase, label: str | None = None
    ) -> Iterator[PlacedCall]:
        with self._blamed_on(label or case.label, case):
            if self._model is not case.model:
                self._construct(reference, case.model)
            layout = ArenaLayout()
            call = PlacedCall(case, layout)
            self._fill(layout)
            yield call

    def _limit(self, reference: Reference) -> float:
        """A warm call that takes far longer than eager has hung."""
        if not self.is_warm(reference, self._model) or self._interpreted or not reference.eager_us:
            return self._timeout
        return min(self._timeout, max(_SHORTEST_LIMIT, _HUNG_AT_TIMES_EAGER * reference.eager_us / 1e6))

    def _construct(self, reference: Reference, model: torch.nn.Module) -> None:
        layout = ArenaLayout()
        values = {name: layout.place(tensor.detach()) for name, tensor in weights.named(model).items()}
        if values:
            self._fill(layout)
        request = {"shape": reference.shape.index, "sizes": reference.shape.sizes, "values": values}
        homeless = self._worker.ask(
            {"do": "construct", **request, "learned": list(weights.learned(model))}, self._timeout
        ).get("homeless")
        homeless = [name for name in values if isinstance(homeless, list) and name in homeless]
        self._hint = f"; ModelNew has no tensor to take the weights {homeless!s:.200}" if homeless else ""
        self._model, self._calls = model, Counter()

    def _new_arena(self, size: int, output_bytes: int = 0) -> None:
        old, self._arena = self._arena, Arena.allocate(size, self._device)
        old.close()
        request = {"do": "share", "size": len(self._arena.memory), "output_bytes": output_bytes}
        self._worker.ask(request, None, [self._arena.descriptor])

    def _step_aside(self) -> None:
        """With large cases, a bystander's memory is needed for the next answer and the next call."""
        if not (self._is_bystander and self._device.type == "cuda"):
            return
        most = _BYSTANDERS_SHARE * torch.cuda.get_device_properties(self._device).total_memory
        if len(self._arena.memory) > most:
            self._new_arena(BAND_BYTES)
        self._worker.ask({"do": "release", "beyond": int(most)}, self._timeout)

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

    def _verify(self, call: PlacedCall, answer: Message) -> None:
        self._verify_outputs(call, answer)
        memory = self._arena.memory
        for path, (slot, original) in call.input_slots.items():
            if path in call.case.expected:
                self._arena.tensor(slot).copy_(original)  # so that only a write to its gaps shows
            if not identical(self._arena.bytes_of(slot), raw_bytes(original)):
                if identical(self._arena.tensor(slot), original):
                    raise CandidateFailure(f"wrote between the elements of {path}, whose strides leave gaps")
                raise CandidateFailure(
                    f"{path} was overwritten; only inputs that the reference overwrites may be"
                )
            end = slot.offset + slot.size
            bands = [memory[slot.offset - BAND_BYTES : slot.offset], memory[end : end + BAND_BYTES]]
            if torch.cat(bands).min() != POISON:
                raise CandidateFailure(f"wrote out of bounds, beside {path}")

    def _verify_outputs(self, call: PlacedCall, answer: Any) -> None:
        delivered = {path: self._arena.tensor(slot) for path, slot in call.outputs.items()}
        wanted = {path: trees.describe(tensor) for path, tensor in delivered.items()}
        if (claimed := answer.get("outputs") if isinstance(answer, dict) else None) != wanted:
            raise CandidateFailure(
                f"returns {_listed(claimed):.500}, but PyTorch returns {_listed(wanted)}",
                summary="returns other shapes or dtypes than PyTorch",
                quotes_worker=True,
            )
        copies = {path: self._arena.tensor(copy) for path, (_, copy) in call.copies.items()}
        self._compare(call.case, delivered | copies)
        for path, (in_place, _) in call.copies.items():
            if not identical(self._arena.tensor(in_place), copies[path]):
                raise CandidateFailure(f"{path} was still being written after the call")

    def _verify_layouts(self, call: PlacedCall, answer: Message) -> None:
        for path, expected in call.case.layouts.items():
            shape = call.outputs[path].shape
            try:
                found = msgspec.convert(answer["layouts"][path], OutputLayout)
            except (KeyError, TypeError, msgspec.ValidationError):
                raise CandidateFailure(_MALFORMED) from None
            if len(found.strides) != len(shape):
                raise CandidateFailure(_MALFORMED)
            if fault := layout_fault(shape, found, expected):
                summary = f"{path} lies in memory otherwise than PyTorch's"
                raise CandidateFailure(f"{path} {fault:.300}", summary=summary, quotes_worker=True)
            if not self.gaps and (gaps := gaps_in(shape, found, expected)):
                self.gaps = f"{path} {'has gaps' if call.case.is_private or self.has_seen_recorded else gaps}"

    def _compare(self, case: JudgeCase, outputs: dict[str, torch.Tensor]) -> None:
        path, (fault, used) = case.check(outputs)
        if fault:
            where = f"{path}, which the reference overwrites: " if path.startswith("input") else f"{path}: "
            where = "" if path == "output" else where
            is_new = not is_finite(outputs[path]) and is_finite(case.expected[path].truth)
            raise CandidateFailure(
                where + fault + self._hint,
                summary=where + ("NaN or infinite where PyTorch's is not" if is_new else "wrong values"),
                tolerance_used=used or None,
            )
        self.tolerance_used = max(self.tolerance_used, used)

    @contextmanager
    def _blamed_on(self, label: str, case: JudgeCase) -> Iterator[None]:
        self.has_seen_recorded = self.has_seen_recorded or case.is_recorded
        try:
            yield
        except CandidateFailure as failure:
            self.has_failed = True
            is_private = case.is_private or (self.has_seen_recorded and failure.quotes_worker)
            reason = failure.summary if is_private else str(failure)
            failure.args = (reason if failure.in_build else f"{label}: {reason}",)
            raise


def _listed(outputs: object) -> str:
    if not outputs or not isinstance(outputs, dict):
        return "nothing"
    return ", ".join(str(kind) if path == "output" else f"{path} = {kind}" for path, kind in outputs.items())
