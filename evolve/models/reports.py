"""What the commands on a model find. Times are for one pass of the model, or one run of its driver."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from evolve.core.records import Bound
from evolve.models.manifest import Manifest

VERIFICATION_FILE = "verified.json"
EXHAUSTED = "no problem has more to try"
NEEDS_LLM = "it has no seed, so it needs an LLM"
Mode = Literal["eager", "torch.compile", "CUDA graphs"]


@dataclass(frozen=True)
class Cost:
    """Of an operator, or of the modules and functions that compute the same."""

    name: str
    share: float
    time_us: float
    calls: float
    bound: Bound
    winnable_us: float  # the time above its floor
    shapes: tuple[str, ...]  # of its inputs, costliest first
    operator: str | None = None  # of the library


@dataclass(frozen=True)
class Profile:
    model: str
    hardware: str
    time_us: float  # on the device
    wall_us: float  # with the host's part
    ops: tuple[Cost, ...]
    modules: tuple[Cost, ...]


@dataclass(frozen=True)
class Extracted:
    name: str  # of its folder
    operator: str | None  # of the library
    share: float
    calls: float
    shapes: tuple[str, ...]  # of its inputs, costliest first
    places: tuple[str, ...]
    seeds: tuple[str, ...]


@dataclass(frozen=True)
class Extraction:
    model: str
    folder: str
    problems: tuple[Extracted, ...]

    @classmethod
    def of(cls, manifest: Manifest, folder: Path) -> Self:
        problems = (
            Extracted(
                name=one.name,
                operator=one.operator,
                share=one.time_us / manifest.time_us,
                calls=sum(case.calls for case in one.cases),
                shapes=tuple(", ".join(map(str, case.inputs)) for case in one.cases),
                places=tuple(map(str, one.places)),
                seeds=one.seeds,
            )
            for one in manifest.problems
        )
        return cls(manifest.subject.name, str(folder), tuple(problems))


@dataclass(frozen=True)
class ProblemProgress:
    """A problem's campaign."""

    problem: str
    share: float  # of the model's time
    speedup: float | None  # of its best kernel, over eager PyTorch
    evaluations: int
    minutes: float
    usd: float
    done: str | None  # why it gets no more of the budget
    wants_replies: bool


@dataclass(frozen=True)
class Optimization:
    model: str
    stopped: str
    predicted: float
    problems: tuple[ProblemProgress, ...]


@dataclass(frozen=True)
class KernelTrial:
    """A winner in the model."""

    problem: str
    candidate: str
    predicted: float  # the model's speed-up with this kernel alone, from the judge's times
    measured: float | None = None  # over the model with the kernels that were kept before it
    reached: float | None = None  # the share of that function's calls
    left_out: str | None = None
    left_out_of_compile: str | None = None
    traced_by: str | None = None  # the version of PyTorch, if its compiler follows the kernel's code


@dataclass(frozen=True)
class Race:
    mode: Mode
    plain_us: float | None = None
    evolved_us: float | None = None  # None if no kernel is kept in this mode
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    skipped: str | None = None


@dataclass(frozen=True)
class Drift:
    """Root mean square errors of the outputs, relative to their size."""

    from_eager: float
    tolerance_used: float  # above 1 is a failure


@dataclass(frozen=True)
class Verification:
    model: str
    hardware: str
    kernels: tuple[KernelTrial, ...]
    predicted: float  # with all that are kept
    races: tuple[Race, ...]
    drift: Drift | None
    tokens: int | None  # that one pass of a language model makes or reads
