"""A worker: holds one candidate, and does what the judge asks with it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from evolve.fitness import modules, precision, trees, weights
from evolve.fitness.arena import Arena, Slot, synchronize
from evolve.fitness.problem import LoadedProblem
from evolve.fitness.wire import Channel, Message
from evolve.fitness.worker import building
from evolve.fitness.worker.stopwatch import CpuStopwatch, GpuStopwatch
from evolve.records import Precision

FILE_NAME = "candidate.py"


def serve(judge: Channel, folder: Path) -> None:
    """Each request names a method of `Session`. The first is for its constructor."""
    opening = judge.receive()
    try:
        session = Session(folder, **opening)
    except Exception as error:  # noqa: BLE001 - no candidate has run yet, so the judge must hear of it
        judge.send({"error": modules.explain(error, FILE_NAME)})
        return
    building.announce_builds(judge, triton=opening["device"] != "cpu")
    judge.send({})
    while True:
        descriptors: list[int] = []
        request = judge.receive(descriptors=descriptors)
        if descriptors:
            request["descriptors"] = descriptors
        try:
            answer = getattr(session, request.pop("do"))(**request) or {}
        except BaseException as error:  # noqa: BLE001 - whatever a candidate raises is its verdict
            answer = {"error": modules.explain(error, FILE_NAME), "build": building.is_build_error(error)}
        judge.send(answer)


class Session:
    def __init__(self, folder: Path, problem: str, device: str, precision_name: Precision) -> None:
        self._folder = folder
        self._device = torch.device(device)
        self._precision = precision_name
        precision.configure(precision_name, self._device)
        self._stopwatch = GpuStopwatch(self._device) if self._device.type == "cuda" else CpuStopwatch()
        self._problem = LoadedProblem(problem, folder, self._device)
        self._arena = Arena(torch.empty(0, dtype=torch.uint8))
        self._candidate: type[torch.nn.Module] | None = None  # None: this worker runs the reference
        self._kept: dict[str, torch.Tensor] = {}

    def share(self, size: int, handle: bytes, descriptors: list[int] | None = None) -> None:
        self._arena.close()
        self._arena = Arena.open(size, self._device, handle, descriptors or [])

    def rehearse(self, source: str, shape: int, inputs: Message) -> None:
        """Compile Triton kernels without the GPU. The module is thrown away, for its state is garbage."""
        candidate = modules.load(source, self._folder / FILE_NAME).ModelNew
        # Whatever is really wrong comes up again in the first true call.
        with suppress(Exception):
            model = self._problem.build(candidate, self._problem.shapes[shape])
            arguments = self._decode(inputs)
            with building.work_held_back():
                model(*arguments)

    def load(self, source: str) -> None:
        self._candidate = modules.load(source, self._folder / FILE_NAME).ModelNew

    def construct(self, shape: int, values: dict[str, list[Any]], learned: list[str]) -> Message:
        self._model = self._problem.build(
            self._candidate or self._problem.model_class, self._problem.shapes[shape]
        )
        given = {name: self._arena.tensor(Slot(*slot)) for name, slot in values.items()}
        homeless = weights.copy_into(self._model, given, learned)
        self._weights = {one.untyped_storage().data_ptr() for one in weights.named(self._model).values()}
        synchronize(self._device)
        return {"homeless": homeless}

    def call(
        self, inputs: Message, span: int, outputs: dict[str, list[Any]], timed: bool, keep: bool
    ) -> Message:
        """Run the model on inputs that lie in the arena's first `span` bytes."""
        run = self._bind(self._decode(inputs))
        result = self._stopwatch.run(run, self._arena.memory[:span]) if timed else run()
        found = trees.outputs(result, self._device)
        # No wait comes first, so work that was left on another stream or thread is caught unfinished.
        answer = self._deliver(found, outputs)
        if keep:
            self._kept = {path: one.clone() if self._arena.holds(one) else one for path, one in found.items()}
        else:
            self._poison(found)
        synchronize(self._device)
        return answer | (self._stopwatch.read() if timed else {})

    def recall(self, outputs: dict[str, list[Any]]) -> Message:
        """Deliver the outputs of the last kept call again, as they are now."""
        answer = self._deliver(self._kept, outputs)
        self._poison(self._kept)
        self._kept = {}
        synchronize(self._device)
        return answer

    def _bind(self, arguments: list[Any]) -> Callable[[], Any]:
        if self._candidate:
            return lambda: self._model(*arguments)
        return lambda: precision.run_eager(self._model, arguments, self._precision, self._device)

    def _decode(self, node: Message) -> Any:
        [(kind, value)] = node.items()
        match kind:
            case "tensor":
                return self._arena.tensor(Slot(*value))
            case "list" | "tuple":
                items = [self._decode(item) for item in value]
                return items if kind == "list" else tuple(items)
            case "dict":
                return {key: self._decode(item) for key, item in value}
        return value

    def _deliver(self, found: dict[str, torch.Tensor], slots: dict[str, list[Any]]) -> Message:
        for path in found.keys() & slots.keys():
            target = self._arena.tensor(Slot(*slots[path]))
            if trees.describe(target) == trees.describe(found[path]):
                target.copy_(found[path])
        return {"outputs": {path: trees.describe(one) for path, one in found.items()}}

    def _poison(self, found: dict[str, torch.Tensor]) -> None:
        """The allocator hands this memory out again, and an old answer in it could pass for a new one."""
        for tensor in found.values():
            storage = tensor.untyped_storage()
            if not self._arena.holds(tensor) and storage.data_ptr() not in self._weights:
                tensor.new_empty(0, dtype=torch.uint8).set_(storage).fill_(0xFF)  # NaN in every float type
