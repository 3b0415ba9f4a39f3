"""One kernel in one worker: hands it cases through the arena, and checks what comes back."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from evolve.fitness import trees, weights
from evolve.fitness.arena import POISON, Arena, raw_bytes, synchronize
from evolve.fitness.judge import burst
from evolve.fitness.judge.layout import BAND_BYTES, Call, Layout
from evolve.fitness.judge.oracle import identical
from evolve.fitness.judge.reference import Case, Reference
from evolve.fitness.judge.remote import BUILD_SECONDS, Failure, Worker
from evolve.fitness.judge.statistics import Sample
from evolve.fitness.wire import Message
from evolve.source import backend_of

_SHORTEST_LIMIT = 2.0
_HUNG_AT_TIMES_EAGER = 100
_CALLS_TO_WARM = 2
_SAMPLE_STRIDE = 4099


class Contestant:
    def __init__(self, worker: Worker, device: torch.device, timeout: float, *, interpreted: bool) -> None:
        self.tolerance_used = 0.0
        self.has_failed = False
        self._worker = worker
        self._device = device
        self._timeout = timeout
        self._interpreted = interpreted
        self._arena = Arena.allocate(8, torch.device("cpu"))  # until a case needs one
        self._model: torch.nn.Module | None = None  # the reference whose weights the worker holds
        self._calls = 0  # since it was constructed
        self._hint = ""

    def close(self) -> None:
        self._worker.close()
        self._arena.close()

    def make_room(self, size: int, *, output_bytes: int = 0) -> None:
        """Allocating on a GPU is slow, so this is best done before the turn, for the outputs too."""
        if size > len(self._arena.memory):
            old, self._arena = self._arena, Arena.allocate(size, self._device)
            old.close()
            request = {"do": "share", "size": len(self._arena.memory), "output_bytes": output_bytes}
            self._worker.ask(request, None, [self._arena.descriptor])

    def is_warm(self, model: torch.nn.Module) -> bool:
        """The first calls with new weights may repack them, autotune or capture a graph."""
        return self._model is model and self._calls >= _CALLS_TO_WARM

    def renew_time_to_build(self) -> None:
        self._worker.build_seconds_left = BUILD_SECONDS

    def load(self, source: str) -> None:
        self._worker.ask({"do": "load", "source": source, "backend": backend_of(source)}, None)

    def call(self, reference: Reference, case: Case, *, keep: bool = False) -> Sample:
        """Every call is both checked and timed, so a kernel cannot tell which one counts for what."""
        with self._prepared(reference, case) as call:
            request = {"do": "call", "span": call.inputs_end, "keep": keep, **call.message}
            answer = self._worker.ask(request, self._limit(reference))
            self._calls += 1
            self._verify(call, answer)
            match answer:
                case {"time_us": float(time_us), "launch_us": float(launch_us)} if 0 < time_us < math.inf:
                    return Sample(time_us, launch_us if 0 <= launch_us < math.inf else 0.0)
            raise Failure("the worker's clock gave no usable time")

    def call_guarded(self, reference: Reference, case: Case) -> None:
        with self._prepared(reference, case) as call:
            self._verify(call, self._worker.ask({"do": "call_guarded", **call.message}, self._timeout))

    def order(self, task: str, reference: Reference) -> Message:
        """Have the worker do something else with the problem's inputs. Its outputs are not looked at."""
        with self._prepared(reference, reference.case(reference.stability[0])) as call:
            return self._worker.ask({"do": task, "inputs": call.inputs}, self._timeout)

    def check_kept(self, reference: Reference, case: Case) -> None:
        """The outputs of the last kept call must still be right."""
        label = "an earlier output, after the next call (each call must return new tensors)"
        with self._prepared(reference, case, label) as call:
            call.copies = {}  # no call is made, so nothing is overwritten
            self._verify_outputs(
                call, self._worker.ask({"do": "recall", "outputs": call.outputs}, self._timeout)
            )

    def burst(self, cases: Sequence[Case], *, idle: bool = False) -> float:
        """Microseconds for calls made back to back, by the judge's own clock."""
        layout = Layout()
        calls = [Call(case, layout) for case in cases]
        request = {"do": "burst", "calls": [call.message for call in calls], "idle": idle}
        with self._blamed_on("calls made back to back"):
            self._clear(layout)
            spots = self._arena.memory[BAND_BYTES : layout.size].view(torch.int64)[::_SAMPLE_STRIDE]
            on_gpu = partial(burst.on_gpu, arena=self._arena, copies=len(layout.placed))
            run = on_gpu if self._device.type == "cuda" else burst.on_cpu
            elapsed_us, answer, seen = run(
                self._worker, request, partial(self._write, layout), spots, self._timeout
            )
            if not isinstance(answers := answer.get("answers"), list) or len(answers) != len(calls):
                raise Failure("the worker's answer is malformed")
            for call, delivered in zip([] if idle else calls, answers, strict=False):
                self._verify_outputs(call, delivered)
            if not identical(seen, spots):
                raise Failure("outputs were still being written after the worker called them done")
        return elapsed_us

    @contextmanager
    def _prepared(self, reference: Reference, case: Case, label: str | None = None) -> Iterator[Call]:
        with self._blamed_on(label or case.label):
            if self._model is not case.model:
                self._construct(reference, case.model)
            layout = Layout()
            call = Call(case, layout)
            self._fill(layout)
            yield call

    def _limit(self, reference: Reference) -> float:
        """A warm call that takes far longer than eager has hung."""
        if self._calls < _CALLS_TO_WARM or self._interpreted or not reference.eager_us:
            return self._timeout
        return min(self._timeout, max(_SHORTEST_LIMIT, _HUNG_AT_TIMES_EAGER * reference.eager_us / 1e6))

    def _construct(self, reference: Reference, model: torch.nn.Module) -> None:
        layout = Layout()
        values = {name: layout.place(tensor.detach()) for name, tensor in weights.named(model).items()}
        if values:
            self._fill(layout)
        request = {"shape": reference.shape.index, "sizes": reference.shape.sizes, "values": values}
        homeless = self._worker.ask(
            {"do": "construct", **request, "learned": list(weights.learned(model))}, self._timeout
        ).get("homeless")
        self._hint = f"; ModelNew has no tensor to take the weights {homeless!s:.200}" if homeless else ""
        self._model, self._calls = model, 0

    def _fill(self, layout: Layout) -> None:
        self._clear(layout)
        self._write(layout)
        synchronize(self._device)

    def _clear(self, layout: Layout) -> None:
        self.make_room(layout.size)
        self._arena.memory[: layout.size].view(torch.int64).fill_(-1)  # POISON, eight bytes at a time
        synchronize(self._device)

    def _write(self, layout: Layout) -> None:
        for slot, tensor in layout.placed:
            self._arena.bytes_of(slot).copy_(raw_bytes(tensor))

    def _verify(self, call: Call, answer: Message) -> None:
        self._verify_outputs(call, answer)
        memory = self._arena.memory
        for path, (slot, original) in call.input_slots.items():
            if path in call.case.expected:
                self._arena.tensor(slot).copy_(original)  # so that only a write to its gaps shows
            if not identical(self._arena.bytes_of(slot), raw_bytes(original)):
                if identical(self._arena.tensor(slot), original):
                    raise Failure(f"wrote between the elements of {path}, whose strides leave gaps")
                raise Failure(f"{path} was overwritten; only inputs that the reference overwrites may be")
            end = slot.offset + slot.size
            bands = [memory[slot.offset - BAND_BYTES : slot.offset], memory[end : end + BAND_BYTES]]
            if torch.cat(bands).min() != POISON:
                raise Failure(f"wrote out of bounds, beside {path}")

    def _verify_outputs(self, call: Call, answer: Any) -> None:
        delivered = {path: self._arena.tensor(slot) for path, slot in call.outputs.items()}
        wanted = {path: trees.describe(tensor) for path, tensor in delivered.items()}
        if (claimed := answer.get("outputs") if isinstance(answer, dict) else None) != wanted:
            raise Failure(f"returns {_listed(claimed):.500}, but PyTorch returns {_listed(wanted)}")
        for path, tensor in delivered.items():
            self._compare(call.case, path, tensor)
        for path, slots in call.copies.items():
            in_place, copy = map(self._arena.tensor, slots)
            self._compare(call.case, path, copy)
            if not identical(in_place, copy):
                raise Failure(f"{path} was still being written after the call")

    def _compare(self, case: Case, path: str, tensor: torch.Tensor) -> None:
        fault, used = case.expected[path].compare(tensor)
        if fault:
            where = f"{path}, which the reference overwrites: " if path.startswith("input") else f"{path}: "
            raise Failure(
                ("" if path == "output" else where) + fault + self._hint, tolerance_used=used or None
            )
        self.tolerance_used = max(self.tolerance_used, used)

    @contextmanager
    def _blamed_on(self, label: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.has_failed = True
            if not failure.in_build:
                failure.args = (f"{label}: {failure}",)
            raise


def _listed(outputs: object) -> str:
    if not outputs or not isinstance(outputs, dict):
        return "nothing"
    return ", ".join(str(kind) if path == "output" else f"{path} = {kind}" for path, kind in outputs.items())
