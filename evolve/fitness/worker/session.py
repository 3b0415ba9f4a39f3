"""A worker: holds one candidate, and does what the judge asks with it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from evolve.backends import BACKENDS
from evolve.core.records import Precision
from evolve.fitness import gpu_memory, precision
from evolve.fitness.arena import Arena, raw_bytes, synchronize
from evolve.fitness.wire import Channel, Message
from evolve.fitness.worker import disassembly, profiling
from evolve.fitness.worker.building import Builds, is_build_error
from evolve.fitness.worker.guards import GuardBands
from evolve.fitness.worker.stopwatch import CpuStopwatch, GpuStopwatch
from evolve.problems import user_code
from evolve.problems.loading import FILE_NAME as PROBLEM_FILE
from evolve.problems.loading import LoadedProblem
from evolve.tensors import trees, weights
from evolve.tensors.output_layout import output_layouts
from evolve.tensors.strides import POISON, Slot

FILE_NAME = "candidate.py"
_MOST_SHAPES = 256
Slots = dict[str, list[Any]]
Copies = Sequence[Sequence[list[Any]]]  # for each overwritten input: its slot, and one to copy it to


def serve(judge: Channel, folder: Path) -> None:
    """The first request holds the arguments of `Session`, and each later one names a method of it."""
    try:
        session = Session(judge, folder, **judge.receive())
    except Exception as error:  # noqa: BLE001 - a problem file may raise anything
        return judge.send(_report(error))
    judge.send({})
    while True:
        descriptors: list[int] = []
        request = judge.receive(descriptors=descriptors)
        try:
            answer = getattr(session, request.pop("do"))(*descriptors, **request) or {}
        except BaseException as error:  # noqa: BLE001 - whatever a candidate raises is its verdict
            answer = _report(error)
        judge.send(answer)


def _report(error: BaseException) -> Message:
    """Describe an error for the judge."""
    text, frame = user_code.explain(error, FILE_NAME), user_code.last_frame_in(FILE_NAME, error)
    # The problem ran in the judge, so confinement is to blame, whatever its libraries say.
    in_problem = user_code.last_frame_in(PROBLEM_FILE, error)
    if in_problem and any(isinstance(cause, OSError) for cause in user_code.causes(error)):
        text = (
            f"line {in_problem.lineno} of the problem (`{in_problem.line}`) downloads something or reads "
            "your files, which a worker may not do; build the model from a config, with drawn weights"
        )
    return {
        "error": text,
        "build": is_build_error(error),
        "kind": type(error).__name__,
        "line": frame and frame.lineno,
    }


class Session:
    def __init__(
        self, judge: Channel, folder: Path, problem: str, device: str, setting: Precision, memory_share: float
    ) -> None:
        self._judge = judge
        self._folder = folder
        self._device = torch.device(device)
        self._gpu = self._device.type == "cuda"
        self._precision = setting
        precision.configure(setting, self._device)
        if self._gpu:
            torch.cuda.set_per_process_memory_fraction(memory_share)
        self._stopwatch = GpuStopwatch(self._device) if self._gpu else CpuStopwatch()
        self._problem = LoadedProblem(problem, folder, self._device)
        self._builds = Builds(judge, gpu=self._gpu)
        self._arena = Arena.allocate(8, torch.device("cpu"))  # until the judge shares one
        self._candidate: type[torch.nn.Module] | None = None  # None: this worker runs the reference
        self._kept: dict[str, torch.Tensor] = {}
        self._strides: dict[str, tuple[int, ...]] = {}  # of the last call's outputs

    def share(self, descriptor: int, size: int, output_bytes: int) -> None:
        self._arena.close()
        self._arena = Arena(descriptor, size, self._device)
        if self._gpu and output_bytes:
            torch.empty(
                output_bytes + (1 << 20), dtype=torch.uint8, device=self._device
            )  # stays in the cache

    def load(self, source: str, backend: str) -> None:
        self._backend = BACKENDS[backend]
        self._backend.prepare_worker(gpu=self._gpu)
        self._candidate = user_code.load(source, self._folder / FILE_NAME).ModelNew

    def construct(self, shape: int, sizes: dict[str, int], values: Slots, learned: list[str]) -> Message:
        self._model = self._problem.build(
            self._candidate or self._problem.model_class, self._problem.shapes[shape].resized(sizes)
        )
        given = {name: self._arena.tensor(Slot(*slot)) for name, slot in values.items()}
        homeless = weights.copy_into(self._model, given, learned)
        self._weights = {one.untyped_storage().data_ptr() for one in weights.named(self._model).values()}
        synchronize(self._device)
        return {"homeless": homeless}

    def compile(self, inputs: Message) -> None:
        """Turn the reference into the torch.compile baseline."""
        torch._dynamo.config.recompile_limit = _MOST_SHAPES  # beyond it, eager would run in its name
        with self._builds.announced():
            self._model.compile(dynamic=False)
            self._bind(inputs)()
            synchronize(self._device)

    def build_only(self, inputs: Message) -> None:
        """With no GPU a CUDA kernel cannot run, but `forward` may be where it is built."""
        try:
            self._bind(inputs)()
        except Exception as error:
            if is_build_error(error):
                raise

    def call(self, inputs: Message, span: int, outputs: Slots, copies: Copies, keep: bool) -> Message:
        """Run the model on inputs that lie in the arena's first `span` bytes. Every call is timed."""
        found = trees.outputs(
            self._stopwatch.run(self._bind(inputs), self._arena.memory[:span]), self._device
        )
        # No wait comes first, so work that was left on another stream or thread is caught unfinished.
        answer = self._deliver(found, outputs, copies)
        answer["layouts"] = output_layouts(
            found, trees.tensors(self._decode(inputs), "input"), self._own_weights()
        )
        self._strides = {path: one.stride() for path, one in found.items()}
        if keep:
            self._kept = {path: one.clone() if self._arena.holds(one) else one for path, one in found.items()}
        else:
            self._poison(found)
        synchronize(self._device)
        return answer | self._stopwatch.read()

    def call_guarded(self, inputs: Message, outputs: Slots, copies: Copies) -> Message:
        run = self._bind(inputs)
        self.release()
        with GuardBands() as bands:
            result = run()
        answer = self._deliver(trees.outputs(result, self._device), outputs, copies)
        synchronize(self._device)
        breach = bands.breach()
        del result, bands
        self.release()
        return {"error": breach, "breach": True} if breach else answer

    def release(self, beyond: int = 1 << 30) -> None:
        """Give back the memory that PyTorch has cached, if that is more than so many bytes."""
        synchronize(self._device)
        if self._gpu and torch.cuda.memory_reserved() > beyond:
            torch.cuda.empty_cache()

    def recall(self, outputs: Slots) -> Message:
        """Deliver the outputs of the last kept call again, as they are now."""
        answer = self._deliver(self._kept, outputs)
        self._poison(self._kept)
        self._kept = {}
        self.release()
        return answer

    def burst(self, calls: list[Message], idle: bool) -> Message:
        """Calls back to back, for the judge's clock. `idle` leaves out the model, to time all the rest."""
        runs = [
            self._blanks(call["outputs"]) if idle else partial(self._outputs, self._bind(call["inputs"]))
            for call in calls
        ]
        if self._gpu:
            gpu_memory.hold_stream_until_set(self._arena.go)
        answers = [
            self._deliver(run(), call["outputs"], call["copies"])
            for run, call in zip(runs, calls, strict=True)
        ]
        self._arena.done.fill_(1)
        self._judge.send({"notice": "queued"})
        synchronize(self._device)
        return {"answers": answers}

    def profile(self, inputs: Message) -> Message:
        if self._gpu:
            return profiling.on_gpu(self._bind(inputs), self._stopwatch.flush_l2, self._builds)
        return profiling.on_cpu(self._bind(inputs), has_own_code=self._backend.has_own_code)

    def disassemble(self, inputs: Message) -> Message:
        if self._gpu:
            return disassembly.on_gpu(self._bind(inputs), self._folder)
        return disassembly.on_cpu(self._bind(inputs), self._folder)

    def _bind(self, inputs: Message) -> Callable[[], Any]:
        arguments = self._decode(inputs)
        if self._candidate:
            return lambda: self._model(*arguments)
        return lambda: precision.run_eager(self._model, arguments, self._precision, self._device)

    def _own_weights(self) -> dict[str, torch.Tensor]:
        """Return the model's tensors, but for any that it has kept since it was constructed."""
        tensors = weights.named(self._model).items()
        return {name: one for name, one in tensors if one.untyped_storage().data_ptr() in self._weights}

    def _outputs(self, run: Callable[[], Any]) -> dict[str, torch.Tensor]:
        return trees.outputs(run(), self._device)

    def _blanks(self, slots: Slots) -> Callable[[], dict[str, torch.Tensor]]:
        """Laid out as the real outputs are, for a transposed one takes longer to deliver."""
        targets = {path: self._arena.tensor(Slot(*slot)) for path, slot in slots.items()}
        return lambda: {
            path: one.new_empty_strided(one.shape, self._strides.get(path, one.stride()))
            for path, one in targets.items()
        }

    def _decode(self, node: Message) -> Any:
        [(kind, value)] = node.items()
        match kind:
            case "tensor":
                return self._arena.tensor(Slot(*value))
            case "dtype":
                return getattr(torch, value)
            case "list" | "tuple":
                items = [self._decode(item) for item in value]
                return items if kind == "list" else tuple(items)
            case "dict":
                return {key: self._decode(item) for key, item in value}
        return value

    def _deliver(self, found: dict[str, torch.Tensor], slots: Slots, copies: Copies = ()) -> Message:
        for source, copy in copies:
            self._arena.tensor(Slot(*copy)).copy_(self._arena.tensor(Slot(*source)))
        for path in found.keys() & slots.keys():
            target = self._arena.tensor(Slot(*slots[path]))
            if trees.describe(target) == trees.describe(found[path]):
                target.copy_(found[path])
        return {"outputs": {path: trees.describe(one) for path, one in found.items()}}

    def _poison(self, found: dict[str, torch.Tensor]) -> None:
        """The allocator hands this memory out again, and an old answer in it could pass for a new one."""
        for tensor in found.values():
            if not self._arena.holds(tensor) and tensor.untyped_storage().data_ptr() not in self._weights:
                raw_bytes(tensor).fill_(POISON)
