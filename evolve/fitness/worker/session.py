"""A worker: holds one candidate, and carries out the judge's commands with it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from evolve.backends import BACKENDS
from evolve.fitness import error_kinds, gpu_memory, precision
from evolve.fitness.arena import Arena, raw_bytes, synchronize
from evolve.fitness.wire import Channel, Done, Message, any_subclass
from evolve.fitness.worker import disassembly, plain_read, profiling, source_lines
from evolve.fitness.worker.building import BuildAnnouncer
from evolve.fitness.worker.guards import GuardBands
from evolve.fitness.worker.stopwatch import CpuStopwatch, GpuStopwatch
from evolve.fitness.worker_protocol import (
    AttachArena,
    BuildOnly,
    BurstQueued,
    CallSlots,
    CompileReference,
    ConstructModel,
    CountInstructions,
    Descriptions,
    GuardedResult,
    Input,
    LoadCandidate,
    LocateInstructions,
    ProfileResult,
    ReleaseMemory,
    ReportLoops,
    ResendKept,
    RunBurst,
    RunGuarded,
    RunProfiled,
    RunTimed,
    StartSession,
    TimedResult,
    TimePlainRead,
    WorkerCommand,
    WorkerError,
    decode_inputs,
)
from evolve.problems import user_code
from evolve.problems.loading import FILE_NAME as PROBLEM_FILE
from evolve.problems.loading import LoadedProblem
from evolve.tensors import trees, weights
from evolve.tensors.output_layout import output_layouts
from evolve.tensors.spec import POISON
from evolve.tensors.strides import Slot

FILE_NAME = "candidate.py"
_MOST_SHAPES = 256
_PLAIN_READS = 11
_COMMAND = any_subclass(WorkerCommand)


def serve(judge: Channel, folder: Path) -> None:
    """Start a session, and answer the judge's commands until the worker is killed."""
    try:
        session = Session(judge, folder, judge.receive(StartSession))
    except Exception as error:  # noqa: BLE001 - a problem file may raise anything
        return judge.send(_report(error))
    judge.send(Done(None))
    while True:
        descriptors: list[int] = []
        command = judge.receive(_COMMAND, descriptors=descriptors)
        try:
            answer: Message = Done(session.handle(command, descriptors))
        except BaseException as error:  # noqa: BLE001 - whatever a candidate raises is its verdict
            answer = _report(error)
        judge.send(answer)


def _report(error: BaseException) -> WorkerError:
    """Describe an error for the judge."""
    text, frame = user_code.explain(error, FILE_NAME), user_code.last_frame_in(FILE_NAME, error)
    # The problem ran in the judge, so confinement is to blame, whatever its libraries say.
    in_problem = user_code.last_frame_in(PROBLEM_FILE, error)
    if in_problem and any(isinstance(cause, OSError) for cause in user_code.causes(error)):
        text = (
            f"line {in_problem.lineno} of the problem (`{in_problem.line}`) downloads something or reads "
            "your files, which a worker may not do; build the model from a config, with drawn weights"
        )
    return WorkerError(
        message=text,
        kind=error_kinds.kind_of(error),
        in_build=error_kinds.is_build_error(error),
        exception=type(error).__name__,
        line=frame.lineno if frame else None,
    )


class Session:
    """A worker's state: the problem, the model and the arena. `worker_protocol` describes each command."""

    def __init__(self, judge: Channel, folder: Path, start: StartSession) -> None:
        self._judge = judge
        self._folder = folder
        self._device = torch.device(start.device)
        self._gpu = self._device.type == "cuda"
        self._precision = start.precision
        precision.configure(start.precision, self._device)
        if self._gpu:
            torch.cuda.set_per_process_memory_fraction(start.memory_share)
        self._stopwatch = GpuStopwatch(self._device) if self._gpu else CpuStopwatch()
        self._problem = LoadedProblem(start.problem, folder, self._device)
        self._builds = BuildAnnouncer(judge, gpu=self._gpu)
        self._arena = Arena.allocate(8, torch.device("cpu"))  # until the judge shares one
        self._candidate: type[torch.nn.Module] | None = None  # None: this worker runs the reference
        self._kept: dict[str, torch.Tensor] = {}
        self._strides: dict[str, tuple[int, ...]] = {}  # of the last call's outputs

    def handle(self, command: WorkerCommand[Any], descriptors: list[int]) -> object:
        """Carry out a command, and return its result."""
        match command:
            case RunTimed(call, inputs_end, keep):
                return self._run_timed(call, inputs_end, keep=keep)
            case RunGuarded(call):
                return self._run_guarded(call)
            case RunBurst(calls, idle):
                return self._run_burst(calls, idle=idle)
            case RunProfiled(inputs):
                return self._profile(inputs)
            case CountInstructions(inputs):
                count = disassembly.on_gpu if self._gpu else disassembly.on_cpu
                return count(self._bind(inputs), self._folder)
            case LocateInstructions(inputs):
                return source_lines.by_kernel(self._bind(inputs), self._folder)
            case ReportLoops():
                return [line for backend in BACKENDS.values() for line in backend.vectoriser_report()]
            case TimePlainRead(size):
                return self._time_plain_read(size)
            case ResendKept(outputs):
                return self._resend_kept(outputs)
            case ConstructModel():
                return self._construct(command)
            case AttachArena(size, output_bytes):
                self._attach(descriptors[0], size, output_bytes)
            case LoadCandidate(source, backend):
                self._load(source, backend)
            case CompileReference(inputs):
                self._compile(inputs)
            case BuildOnly(inputs):
                self._build_only(inputs)
            case ReleaseMemory(beyond):
                self._release_memory(beyond)
        return None

    def _attach(self, descriptor: int, size: int, output_bytes: int) -> None:
        self._arena.close()
        self._arena = Arena(descriptor, size, self._device)
        if self._gpu and output_bytes:  # this memory stays in PyTorch's cache
            torch.empty(output_bytes + (1 << 20), dtype=torch.uint8, device=self._device)

    def _load(self, source: str, backend: str) -> None:
        self._backend = BACKENDS[backend]
        self._backend.prepare_worker(gpu=self._gpu)
        self._candidate = user_code.load(source, self._folder / FILE_NAME).ModelNew

    def _construct(self, command: ConstructModel) -> list[str]:
        shape = self._problem.shapes[command.shape].resized(command.sizes)
        self._model = self._problem.build(self._candidate or self._problem.model_class, shape)
        given = {name: self._arena.tensor(slot) for name, slot in command.weights.items()}
        unmatched = weights.copy_into(self._model, given, command.learned)
        self._weight_addresses = set(map(_address, weights.named(self._model).values()))
        synchronize(self._device)
        return unmatched

    def _compile(self, inputs: Input) -> None:
        torch._dynamo.config.recompile_limit = _MOST_SHAPES  # beyond it, eager would run in its name
        with self._builds.announced():
            self._model.compile(dynamic=False)
            self._bind(inputs)()
            synchronize(self._device)

    def _build_only(self, inputs: Input) -> None:
        try:
            self._bind(inputs)()  # it cannot run, but `forward` may be where it is built
        except Exception as error:
            if error_kinds.is_build_error(error):
                raise

    def _run_timed(self, call: CallSlots, inputs_end: int, *, keep: bool) -> TimedResult:
        found = trees.outputs(
            self._stopwatch.run(self._bind(call.inputs), self._arena.memory[:inputs_end]), self._device
        )
        # No wait comes first, so work that was left on another stream or thread is caught unfinished.
        outputs = self._deliver(found, call.outputs, call.copies)
        inputs = trees.tensors(decode_inputs(call.inputs, self._arena.tensor), "input")
        layouts = output_layouts(found, inputs, self._own_weights())
        self._strides = {path: tensor.stride() for path, tensor in found.items()}
        if keep:
            self._kept = {
                path: tensor.clone() if self._arena.holds(tensor) else tensor
                for path, tensor in found.items()
            }
        else:
            self._poison(found)
        synchronize(self._device)
        return TimedResult(outputs, layouts, **self._stopwatch.read())

    def _run_guarded(self, call: CallSlots) -> GuardedResult:
        run = self._bind(call.inputs)
        self._release_memory()
        with GuardBands() as bands:
            result = run()
        outputs = self._deliver(trees.outputs(result, self._device), call.outputs, call.copies)
        synchronize(self._device)
        out_of_bounds = bands.first_overwritten()
        del result, bands
        self._release_memory()
        return GuardedResult(outputs, out_of_bounds)

    def _run_burst(self, calls: list[CallSlots], *, idle: bool) -> list[Descriptions]:
        runs = [
            self._blanks(call.outputs) if idle else partial(self._outputs, self._bind(call.inputs))
            for call in calls
        ]
        if self._gpu:
            gpu_memory.hold_stream_until_set(self._arena.go)
        outputs = [
            self._deliver(run(), call.outputs, call.copies) for run, call in zip(runs, calls, strict=True)
        ]
        self._arena.done.fill_(1)
        self._judge.send(BurstQueued())
        synchronize(self._device)
        return outputs

    def _profile(self, inputs: Input) -> ProfileResult:
        if self._gpu:
            return profiling.on_gpu(self._bind(inputs), self._stopwatch.flush_l2, self._builds)
        return profiling.on_cpu(self._bind(inputs), has_own_code=self._backend.has_own_code)

    def _time_plain_read(self, size: int) -> float:
        call, times_us = plain_read.of(self._arena.memory[:size]), []
        for _ in range(_PLAIN_READS):
            self._stopwatch.run(call, self._arena.memory[:0])
            synchronize(self._device)
            times_us.append(self._stopwatch.read()["time_us"])
        return median(times_us)

    def _resend_kept(self, slots: dict[str, Slot]) -> Descriptions:
        outputs = self._deliver(self._kept, slots)
        self._poison(self._kept)
        self._kept = {}
        self._release_memory()
        return outputs

    def _release_memory(self, beyond: int = 1 << 30) -> None:
        synchronize(self._device)
        if self._gpu and torch.cuda.memory_reserved() > beyond:
            torch.cuda.empty_cache()

    def _bind(self, inputs: Input) -> Callable[[], Any]:
        """Return a function that calls the model on these inputs."""
        arguments = decode_inputs(inputs, self._arena.tensor)
        if self._candidate:
            return lambda: self._model(*arguments)
        return lambda: precision.run_eager(self._model, arguments, self._precision, self._device)

    def _own_weights(self) -> dict[str, torch.Tensor]:
        """Return the model's tensors, without any that it has added since it was constructed."""
        tensors = weights.named(self._model).items()
        return {name: tensor for name, tensor in tensors if _address(tensor) in self._weight_addresses}

    def _outputs(self, run: Callable[[], Any]) -> dict[str, torch.Tensor]:
        return trees.outputs(run(), self._device)

    def _blanks(self, slots: dict[str, Slot]) -> Callable[[], dict[str, torch.Tensor]]:
        """Return a function that allocates outputs with the real strides, which affect a copy's time."""
        targets = {path: self._arena.tensor(slot) for path, slot in slots.items()}
        return lambda: {
            path: target.new_empty_strided(target.shape, self._strides.get(path, target.stride()))
            for path, target in targets.items()
        }

    def _deliver(
        self, found: dict[str, torch.Tensor], slots: dict[str, Slot], copies: Sequence[tuple[Slot, Slot]] = ()
    ) -> Descriptions:
        """Copy the outputs to their slots in the arena, and return the dtype and shape of each."""
        for source, copy in copies:
            self._arena.tensor(copy).copy_(self._arena.tensor(source))
        for path in found.keys() & slots.keys():
            target = self._arena.tensor(slots[path])
            if trees.describe(target) == trees.describe(found[path]):
                target.copy_(found[path])
        return {path: trees.describe(tensor) for path, tensor in found.items()}

    def _poison(self, found: dict[str, torch.Tensor]) -> None:
        """Overwrite outputs. Their memory is reused, and an old answer in it could pass for a new one."""
        for tensor in found.values():
            if not self._arena.holds(tensor) and _address(tensor) not in self._weight_addresses:
                raw_bytes(tensor).fill_(POISON)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
