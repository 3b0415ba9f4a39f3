"""The messages between the judge process, the spawner and the workers.

Tensors cross in the arena, and messages hold only their slots. A worker is untrusted: each of its answers is
decoded as the type that the command declares, and anything else counts as the candidate's failure.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic

import torch

from evolve.core.errors import UsageError
from evolve.core.records import FailureKind, KernelUse, Precision
from evolve.fitness.wire import Message, Result
from evolve.tensors.output_layout import OutputLayout
from evolve.tensors.strides import Slot

Descriptions = dict[str, str]  # the dtype and shape of each output, by its path


class TensorInput(Message, frozen=True):
    """A tensor among a call's inputs."""

    slot: Slot


class DtypeInput(Message, frozen=True):
    """A dtype among a call's inputs."""

    name: str


class SequenceInput(Message, frozen=True):
    """A list or a tuple among a call's inputs."""

    items: "list[Input]"
    is_tuple: bool


class DictInput(Message, frozen=True):
    """A dict among a call's inputs."""

    items: "list[tuple[Any, Input]]"


Input = TensorInput | DtypeInput | SequenceInput | DictInput | bool | int | float | str | None


def encode_inputs(tree: Any, place: Callable[[torch.Tensor], Slot]) -> Input:
    """Describe a call's inputs for a worker. `place` gives each tensor its slot in the arena."""
    match tree:
        case torch.Tensor():
            return TensorInput(place(tree))
        case torch.dtype():
            return DtypeInput(str(tree).removeprefix("torch."))
        case list() | tuple():
            return SequenceInput([encode_inputs(item, place) for item in tree], isinstance(tree, tuple))
        case Mapping():
            return DictInput([(key, encode_inputs(value, place)) for key, value in tree.items()])
        case bool() | int() | float() | str() | None:
            return tree
    raise UsageError(f"get_inputs returns a {type(tree).__name__}; use tensors, numbers, strings and dtypes")


def decode_inputs(tree: Input, tensor_at: Callable[[Slot], torch.Tensor]) -> Any:
    """Undo `encode_inputs`."""
    match tree:
        case TensorInput(slot):
            return tensor_at(slot)
        case DtypeInput(name):
            return getattr(torch, name)
        case SequenceInput(items, is_tuple):
            return (tuple if is_tuple else list)(decode_inputs(item, tensor_at) for item in items)
        case DictInput(pairs):
            return {key: decode_inputs(value, tensor_at) for key, value in pairs}
    return tree


class CallSlots(Message, frozen=True):
    """Where one call's inputs lie in the arena, and where its outputs go."""

    inputs: Input
    outputs: dict[str, Slot]
    copies: list[tuple[Slot, Slot]]  # for each overwritten input: its slot, and one to copy it to


class TimedResult(Message, frozen=True):
    """What a worker reports of a timed call."""

    outputs: Descriptions
    layouts: dict[str, OutputLayout]
    time_us: float
    launch_us: float


class GuardedResult(Message, frozen=True):
    """What a worker reports of a call between guard bands."""

    outputs: Descriptions
    out_of_bounds: str | None  # describes the first band that was written to


class ProfileResult(Message, frozen=True):
    """What a worker reports of a profiled call."""

    kernels: list[KernelUse]
    peak_bytes: int | None = None


class WorkerCommand(Message, Generic[Result], frozen=True):
    """Something for a worker to do, in `Session.handle`. The type parameter is its result."""


class StartSession(WorkerCommand[None], frozen=True):
    """Set up the device and load the problem. This is a worker's first command."""

    problem: str
    device: str
    precision: Precision
    memory_share: float  # of the GPU, that its PyTorch may allocate


class AttachArena(WorkerCommand[None], frozen=True):
    """Map a new arena, whose file descriptor comes with this message."""

    size: int
    output_bytes: int  # GPU memory to allocate ahead, for the outputs


class LoadCandidate(WorkerCommand[None], frozen=True):
    """Import a candidate. A worker that gets none runs the reference."""

    source: str
    backend: str


class ConstructModel(WorkerCommand[list[str]], frozen=True):
    """Construct the model for a shape, and copy weights in. The result names those with no tensor in it."""

    shape: int
    sizes: dict[str, int]
    weights: dict[str, Slot]
    learned: list[str]


class CompileReference(WorkerCommand[None], frozen=True):
    """Turn the reference into the torch.compile baseline."""

    inputs: Input


class BuildOnly(WorkerCommand[None], frozen=True):
    """Call the model, and report only errors of its build. This is for a CUDA kernel with no GPU."""

    inputs: Input


class RunTimed(WorkerCommand[TimedResult], frozen=True):
    """Call the model once, by the worker's stopwatch."""

    call: CallSlots
    inputs_end: int  # the inputs lie in this many bytes at the start of the arena
    keep: bool  # hold on to the outputs, for `ResendKept`


class RunGuarded(WorkerCommand[GuardedResult], frozen=True):
    """Call the model once, with guard bands around each tensor that it allocates."""

    call: CallSlots


class RunBurst(WorkerCommand[list[Descriptions]], frozen=True):
    """Make calls back to back, for the judge's own clock."""

    calls: list[CallSlots]
    idle: bool  # leave out the model, to time all the rest


class RunProfiled(WorkerCommand[ProfileResult], frozen=True):
    """Call the model under PyTorch's profiler."""

    inputs: Input


class CountInstructions(WorkerCommand[dict[str, int]], frozen=True):
    """Call the model, and count the instructions of its own kernels by kind."""

    inputs: Input


class SourceLine(Message, frozen=True):
    """A line of a GPU kernel's source, with the positions of its instructions in the machine code."""

    number: int
    text: str
    instructions: list[int]


class LocateInstructions(WorkerCommand[dict[str, list[SourceLine]]], frozen=True):
    """Call the model, and list the lines of each of its own GPU kernels, by the kernel's name."""

    inputs: Input


class ReportLoops(WorkerCommand[list[str]], frozen=True):
    """Tell what the vectoriser made of each loop in the code that has been built."""


class TimePlainRead(WorkerCommand[float], frozen=True):
    """Time a call that only reads so many bytes of the arena. The result is in µs."""

    bytes: int


class ResendKept(WorkerCommand[Descriptions], frozen=True):
    """Deliver the outputs of the last kept call again, as they are now."""

    outputs: dict[str, Slot]


class ReleaseMemory(WorkerCommand[None], frozen=True):
    """Give back the GPU memory that PyTorch has cached, if that is more than so many bytes."""

    beyond: int


class WorkerError(Message, frozen=True):
    """A worker's answer to a command that raised an exception."""

    message: str
    kind: FailureKind
    in_build: bool
    exception: str  # the name of its class
    line: int | None  # of the candidate


class BuildStarted(Message, frozen=True):
    """A worker's notice that a compiler has started. The judge releases the device lock meanwhile."""

    touches_gpu: bool


class BuildEnded(Message, frozen=True):
    """A worker's notice that the compiler is done. It then waits for `ResumeAfterBuild`."""


class ResumeAfterBuild(Message, frozen=True):
    """The judge's notice that it holds the device lock again."""


class BurstQueued(Message, frozen=True):
    """A worker's notice that all the calls of a burst are queued."""


class ForkWorker(Message, frozen=True):
    """Asks the spawner for a worker, and gets its process id. Its socket and its stderr come with this."""

    folder: str


class ReapWorker(Message, frozen=True):
    """Asks the spawner to kill a worker, and gets its exit status."""

    pid: int


class WatchedJob(Message, frozen=True):
    """The task of the program that compute-sanitizer or Nsight Compute watches."""

    session: StartSession
    source: str
    folder: str
    samples: bytes | None
    profiled_shape: int | None = None  # its position among all the listed shapes; None for the sanitizer
