"""One kernel in one worker: hands it cases through the arena, and checks what comes back."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from evolve.errors import UsageError
from evolve.fitness import trees, weights
from evolve.fitness.arena import Arena, Slot, raw_bytes, synchronize
from evolve.fitness.judge.reference import Case, Reference
from evolve.fitness.judge.remote import Failure, Worker
from evolve.fitness.wire import Message

_ALIGNMENT = 512  # what PyTorch's allocators give
_SHORTEST_LIMIT = 2.0
_HUNG_AT_TIMES_EAGER = 100


@dataclass(frozen=True)
class Sample:
    time_us: float
    launch_us: float


class _Layout:
    """Gives tensors their places in an arena, one after another."""

    def __init__(self) -> None:
        self.size = 0
        self.placed: list[tuple[Slot, torch.Tensor]] = []

    def reserve(self, like: torch.Tensor) -> Slot:
        slot = Slot.like(like, self.size)
        self.size += math.ceil(slot.size / _ALIGNMENT) * _ALIGNMENT
        return slot

    def place(self, tensor: torch.Tensor) -> Slot:
        self.placed.append((self.reserve(tensor), tensor))
        return self.placed[-1][0]

    def encode(self, tree: Any) -> Message:
        if isinstance(tree, torch.Tensor):
            return {"tensor": self.place(tree)}
        if isinstance(tree, Mapping):
            return {"dict": [(key, self.encode(value)) for key, value in tree.items()]}
        if isinstance(tree, list | tuple):
            return {"list" if isinstance(tree, list) else "tuple": [self.encode(item) for item in tree]}
        if not isinstance(tree, bool | int | float | str | None):
            raise UsageError(f"get_inputs returns a {type(tree).__name__}; use tensors, numbers and strings")
        return {"value": tree}


class _CaseLayout(_Layout):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.inputs = self.encode(case.inputs)
        self.input_bytes = self.size
        self.input_slots = dict(zip(trees.tensors(case.inputs, "input"), self.placed, strict=True))
        returned = {path: one for path, one in case.expected.items() if path not in self.input_slots}
        self.outputs = {path: self.reserve(one.blank()) for path, one in returned.items()}


class Contestant:
    def __init__(self, worker: Worker, device: torch.device, timeout: float, *, interpreted: bool) -> None:
        self._worker = worker
        self._device = device
        self._timeout = timeout
        self._interpreted = interpreted
        self._arena = Arena(torch.empty(0, dtype=torch.uint8))
        self._model: torch.nn.Module | None = None  # the reference whose weights the worker holds
        self._warm = False
        self._hint = ""

    def close(self) -> None:
        self._worker.close()
        self._arena.close()

    def rehearse(self, source: str, reference: Reference) -> None:
        layout = _Layout()
        inputs = layout.encode(reference.blank_inputs)
        self._make_room(max(layout.size, reference.bytes + (1 << 20)))
        request = {"do": "rehearse", "source": source, "shape": reference.index, "inputs": inputs}
        self._worker.ask(request, self._timeout)

    def load(self, source: str) -> None:
        self._worker.ask({"do": "load", "source": source}, None)

    def check(self, reference: Reference, case: Case, *, keep: bool = False) -> None:
        self._call(reference, case, timed=False, keep=keep)

    def time(self, reference: Reference, case: Case) -> Sample:
        answer = self._call(reference, case, timed=True, keep=False)
        match answer:
            case {"time_us": float(time_us), "launch_us": float(launch_us)} if 0 < time_us < math.inf:
                return Sample(time_us, launch_us if 0 <= launch_us < math.inf else 0.0)
        raise Failure("the worker's clock gave no usable time")

    def check_kept(self, case: Case) -> None:
        """The outputs of the last kept call must still be right."""
        layout = _CaseLayout(case)
        self._fill(layout)
        with self._blamed_on("an earlier output, after the next call (return a new tensor from each call)"):
            self._verify_outputs(
                case, layout, self._worker.ask({"do": "recall", "outputs": layout.outputs}, 60)
            )

    def _call(self, reference: Reference, case: Case, *, timed: bool, keep: bool) -> Message:
        with self._blamed_on(case.label):
            if self._model is not case.model:
                self._construct(reference, case.model)
            layout = _CaseLayout(case)
            self._fill(layout)
            request = {"inputs": layout.inputs, "span": layout.input_bytes, "outputs": layout.outputs}
            answer = self._worker.ask(
                {"do": "call", "timed": timed, "keep": keep, **request}, self._limit(reference)
            )
            self._warm = True
            self._verify_outputs(case, layout, answer)
            self._verify_inputs(case, layout)
        return answer

    def _limit(self, reference: Reference) -> float:
        """A first call may autotune. A warm one that takes far longer than eager has hung."""
        if not self._warm or self._interpreted or not reference.eager_us:
            return self._timeout
        return min(self._timeout, max(_SHORTEST_LIMIT, _HUNG_AT_TIMES_EAGER * reference.eager_us / 1e6))

    def _construct(self, reference: Reference, model: torch.nn.Module) -> None:
        layout = _Layout()
        values = {name: layout.place(tensor.detach()) for name, tensor in weights.named(model).items()}
        self._fill(layout)
        learned = list(weights.learned(model))
        request = {"do": "construct", "shape": reference.index, "values": values, "learned": learned}
        homeless = self._worker.ask(request, self._timeout).get("homeless")
        self._hint = f"; ModelNew has no tensor to take the weights {homeless!s:.200}" if homeless else ""
        self._model, self._warm = model, False

    def _make_room(self, size: int) -> None:
        if size > len(self._arena.memory):
            old, self._arena = self._arena, Arena.allocate(size, self._device)
            try:
                request = {"do": "share", "size": size, "handle": self._arena.handle}
                self._worker.ask(request, 60, self._arena.descriptors)
            finally:
                old.close()

    def _fill(self, layout: _Layout) -> None:
        self._make_room(layout.size)
        self._arena.memory[: layout.size].fill_(0xFF)
        for slot, tensor in layout.placed:
            self._arena.bytes_of(slot).copy_(raw_bytes(tensor))
        synchronize(self._device)

    def _verify_outputs(self, case: Case, layout: _CaseLayout, answer: Message) -> None:
        wanted = {path: trees.describe(self._arena.tensor(slot)) for path, slot in layout.outputs.items()}
        if answer.get("outputs") != wanted:
            raise Failure(
                f"returns {_listed(answer.get('outputs')):.500}, but PyTorch returns {_listed(wanted)}"
            )
        for path, slot in layout.outputs.items():
            if fault := case.expected[path].fault(self._arena.tensor(slot)):
                raise Failure((f"{path}: " if len(case.expected) > 1 else "") + fault + self._hint)

    def _verify_inputs(self, case: Case, layout: _CaseLayout) -> None:
        for path, (slot, original) in layout.input_slots.items():
            if path in case.expected:
                if fault := case.expected[path].fault(self._arena.tensor(slot)):
                    raise Failure(f"{path}, which PyTorch overwrites: {fault}")
            elif not torch.equal(self._arena.bytes_of(slot), raw_bytes(original)):
                raise Failure(f"{path} was overwritten; inputs must come back unchanged")

    @contextmanager
    def _blamed_on(self, label: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            raise (failure if failure.in_build else Failure(f"{label}: {failure}")) from None


def _listed(outputs: object) -> str:
    if not outputs or not isinstance(outputs, dict):
        return "nothing"
    return ", ".join(str(kind) if path == "output" else f"{path} = {kind}" for path, kind in outputs.items())
