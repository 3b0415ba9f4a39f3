"""The messages between a caller and the judge process.

A request travels unchanged from the campaign through the pool, a node and the client to the judge process.
To add an operation, subclass `Request` here, and handle it in `Server._handle` in `judge/__main__.py`.
"""

from dataclasses import dataclass
from typing import Any, Generic

from evolve.core.errors import Cause, UsageError
from evolve.core.records import (
    Baseline,
    Bench,
    Diagnosis,
    Disassembly,
    FailureKind,
    Inspection,
    Precision,
    Problem,
    Stage,
    Timing,
    Verdict,
)
from evolve.core.source import fingerprint
from evolve.fitness.wire import Message, Result


@dataclass(frozen=True)
class Incumbent:
    """The kernel that a candidate must beat to be confirmed."""

    source: str
    time_us: float


@dataclass(frozen=True)
class SeedBaseline:
    """The seed, which a would-be elite is timed beside, and must not trail by much at any shape."""

    source: str
    timings: tuple[Timing, ...]  # at the listed shapes, then the unlisted; none if not timed on this bench


class LoadProblem(Message, frozen=True):
    """The first message to a judge process. Its result is a `JudgeInfo`."""

    problem: Problem
    settings: dict[str, Any]  # the fields of FitnessSettings
    device: str | None
    samples: bytes | None  # the content of the problem's samples.pt


class JudgeInfo(Message, frozen=True):
    """What a judge measures on, and how many requests it serves at once."""

    bench: Bench
    workers: int


class Request(Message, Generic[Result], frozen=True):
    """An operation of the judge. The type parameter is its result."""

    def abandoned(self, bench: Bench, reason: str) -> Result:
        """Return the result to record if no judge carries this out. By default, that is an error."""
        raise UsageError(reason)


class Evaluate(Request[Verdict], frozen=True):
    """Check a kernel and time it. If it may beat the incumbent, confirm that."""

    source: str
    incumbent: Incumbent | None = None
    seed: SeedBaseline | None = None

    def abandoned(self, bench: Bench, reason: str) -> Verdict:
        return Verdict(False, Stage.SMOKE, reason, failure=FailureKind.CRASH)


class TimeBaseline(Request[Baseline], frozen=True):
    """Time a kernel beside eager PyTorch. With no source, time the reference under torch.compile."""

    name: str
    source: str | None = None

    def abandoned(self, bench: Bench, reason: str) -> Baseline:
        return Baseline(bench.key, self.name, reason=reason)


class PassesUnder(Request[bool], frozen=True):
    """Tell whether a kernel would pass under another precision setting.

    PyTorch's flags belong to the whole process, so no other request may be in flight.
    """

    source: str
    precision: Precision

    def abandoned(self, bench: Bench, reason: str) -> bool:
        return False


class Sanitize(Request[Inspection], frozen=True):
    """Run a kernel under compute-sanitizer's memory check."""

    source: str

    def abandoned(self, bench: Bench, reason: str) -> Inspection:
        return Inspection(fingerprint(self.source), bench.key, skipped=reason)


class Disassemble(Request[Disassembly], frozen=True):
    """Count the instructions in a kernel's machine code, at one of the timed shapes."""

    source: str
    shape: int  # its position among them


class Diagnose(Request[Diagnosis], frozen=True):
    """Measure what bounds a kernel, at one of the timed shapes."""

    source: str
    shape: int  # its position among them

    def abandoned(self, bench: Bench, reason: str) -> Diagnosis:
        return Diagnosis(fingerprint(self.source), bench.key, missing=reason)


class Refused(Message, frozen=True):
    """An answer: the problem or the request is unusable, and another try would not help."""

    message: str
    cause: Cause | None = None  # set if the fault is this one problem's


class BusyAnswer(Message, frozen=True):
    """An answer: another program is using the GPU."""

    message: str


class JudgeFault(Message, frozen=True):
    """An answer: the judge itself failed, so the client tries again with a new one."""

    message: str
    was_killed: bool = False
