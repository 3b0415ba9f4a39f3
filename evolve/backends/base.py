"""The interface that each kernel language implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum, auto
from functools import wraps
from typing import Any, NamedTuple

from evolve.core.records import DeviceKind
from evolve.core.source import SourceUsage

# Returns a context for one build. Inside it the worker has its own time limit, and gives up the device.
AnnounceBuild = Callable[[], AbstractContextManager[None]]


class WithoutDevice(Enum):
    """What the judge can do with a GPU kernel on a machine that has no GPU."""

    COMPILE = auto()
    INTERPRET = auto()


class LaunchedKernel(NamedTuple):
    """A GPU kernel's machine code, and the source that it was compiled from."""

    name: str
    cubin: bytes
    file_name: str  # of the source, as the cubin's line information has it
    source: str


class Backend(ABC):
    """A kernel language. Methods import their compilers lazily, since every process loads this package."""

    name: str  # settings and stored campaigns use it, and its part of the prompt is parts/NAME.md
    title = ""  # as a sentence names it
    device: DeviceKind | None = None  # where its kernels are timed; None for anywhere
    is_default = False  # on its device, for an island that names no language
    has_own_code = True  # beside PyTorch's operators
    is_portable = True  # a kernel that was written for one device of its kind usually builds for the others
    without_device: WithoutDevice | None = None
    native_builder: str | None = None  # the function of evolve.native that an export must carry
    build_errors: tuple[str, ...] = ()  # the class names of the exceptions that its compiler raises
    kernelbench_backend: str | None = None  # the name under which KernelBench's static checker accepts it
    solution_language: str | None = None  # in FlashInfer-Bench's format, if it is more than Python there

    @abstractmethod
    def recognises(self, usage: SourceUsage) -> bool:
        """Return whether a file with these imports and calls has kernels in this language."""

    def runs_on(self, device: DeviceKind) -> bool:
        """Return whether its kernels can be timed on a kind of device."""
        return self.device in (None, device)

    def missing_tool(self, device: DeviceKind) -> str | None:
        """Return a message if this machine cannot build its kernels, which is no fault of theirs."""
        return None

    def watch_builds(self, announce: AnnounceBuild, *, gpu: bool) -> None:
        """Patch its in-process compiler to announce each build. Every worker calls this once.

        Compilers that run as subprocesses are noticed anyway.
        """
        return

    def prepare_worker(self, *, gpu: bool) -> None:
        """Get a worker ready to import a candidate in this language."""
        return

    def spilled_bytes(self) -> dict[str, int]:
        """Return the local memory that each thread uses, for each kernel that this worker has built."""
        return {}

    def compiler_warnings(self) -> dict[str, str]:
        """Return any warning of lost speed, for each kernel that this worker has built."""
        return {}

    def vectoriser_report(self) -> list[str]:
        """Return a line on each loop of the CPU code that this worker has built."""
        return []

    def compile_only(self, capability: int, shared_bytes: int, note: Callable[[bytes], object]) -> None:
        """From now on, only compile its kernels: a GPU's for such a GPU, with each cubin going to `note`."""
        return

    def watch_launches(self, note: Callable[[LaunchedKernel], None]) -> None:
        """Call `note` with each kernel that is launched from now on."""
        return


def announcing(function: Callable[..., Any], announce: AnnounceBuild) -> Callable[..., Any]:
    """Wrap a compiler's entry point, so that each call of it is announced as a build."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with announce():
            return function(*args, **kwargs)

    return call
