"""The results of the commands for whole models. Times are for one pass, or one run of the driver."""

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
    """The time of one operator, or of all the modules and functions that compute the same thing."""

    name: str
    share: float
    time_us: float
    calls: float
    bound: Bound
    winnable_us: float  # the time above its floor
    shapes: tuple[str, ...]  # of its inputs, most expensive first
    operator: str | None = None  # the library's problem that computes the same


@dataclass(frozen=True)
class Profile:
    """The result of `evolve profile`."""

    model: str
    hardware: str
    time_us: float  # on the device
    wall_us: float  # including the host's time
    ops: tuple[Cost, ...]
    modules: tuple[Cost, ...]


@dataclass(frozen=True)
class Extracted:
    """One problem, as `evolve extract` reports it."""

    name: str  # of its folder
    operator: str | None  # the library's problem that computes the same
    share: float
    calls: float
    shapes: tuple[str, ...]  # of its inputs, most expensive first
    places: tuple[str, ...]
    seeds: tuple[str, ...]


@dataclass(frozen=True)
class Extraction:
    """The result of `evolve extract`."""

    model: str
    folder: str
    problems: tuple[Extracted, ...]

    @classmethod
    def of(cls, manifest: Manifest, folder: Path) -> Self:
        """Return the report on the problems in a manifest."""
        problems = (
            Extracted(
                name=problem.name,
                operator=problem.operator,
                share=manifest.share_of(problem),
                calls=sum(case.calls for case in problem.cases),
                shapes=tuple(", ".join(map(str, case.inputs)) for case in problem.cases),
                places=tuple(map(str, problem.places)),
                seeds=problem.seeds,
            )
            for problem in manifest.problems
        )
        return cls(manifest.subject.name, str(folder), tuple(problems))


@dataclass(frozen=True)
class ProblemProgress:
    """How far one problem's campaign has come."""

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
    """The result of `evolve optimize`."""

    model: str
    stopped: str
    predicted: float
    problems: tuple[ProblemProgress, ...]


@dataclass(frozen=True)
class KernelTrial:
    """How one winner did in the model."""

    problem: str
    candidate: str
    predicted: float  # the model's speed-up with this kernel alone, from the judge's times
    measured: float | None = None  # over the model with the kernels that were kept before it
    reached: float | None = None  # the share of that function's calls
    left_out: str | None = None
    left_out_of_compile: str | None = None
    traced_by: str | None = None  # the version of PyTorch, if torch.compile can trace the kernel's code


@dataclass(frozen=True)
class ModelTiming:
    """The model's time in one mode, without and with the evolved kernels."""

    mode: Mode
    plain_us: float | None = None
    evolved_us: float | None = None  # None if no kernel is kept in this mode
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    skipped: str | None = None


@dataclass(frozen=True)
class Drift:
    """How far the model's outputs move with the kernels: root mean square errors, relative to their size."""

    from_eager: float
    tolerance_used: float  # above 1 is a failure


@dataclass(frozen=True)
class Verification:
    """The result of `evolve verify`, which `evolve.apply` reads."""

    model: str
    hardware: str
    kernels: tuple[KernelTrial, ...]
    predicted: float  # the speed-up with all the kernels that are kept
    races: tuple[ModelTiming, ...]
    drift: Drift | None
    tokens: int | None  # the number that one pass of a language model generates or reads
