"""One judge on one device, wherever that is."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from evolve.config import FitnessSettings
from evolve.core.records import Bench, Problem, Verdict
from evolve.fitness.client import Judge
from evolve.utils.files import require_room

Task = Literal["evaluate", "time_baseline", "passes", "sanitize"]  # methods of Judge


class NodeLost(Exception):
    """The station is gone, with whatever it was doing."""


class NodeAbsent(NodeLost):
    """It was gone before the call."""


@dataclass(frozen=True)
class JudgeSpec:
    problem: Problem
    settings: FitnessSettings
    samples: bytes | None = None


@dataclass(frozen=True)
class NodeInfo:
    bench: Bench
    workers: int


class JudgeNode(Protocol):
    """`open` and `call` may raise Lost or UsageError."""

    name: str
    host: str
    is_placed: bool  # it has its device, and waits for nobody else's work to end

    async def open(self) -> NodeInfo: ...

    async def call(self, task: Task, *arguments: Any) -> Any: ...

    def require(self, backend: str) -> None: ...

    async def aclose(self) -> None: ...


class Desk:
    """A station's own end, on the machine that has the device. Its calls block."""

    _judge: Judge | None = None

    def open(self, brief: JudgeSpec, device: str | None, cores: int | None) -> NodeInfo:
        """`cores` is its share, where it has neighbours."""
        judge = self._judge = Judge(brief.problem, brief.settings, device, brief.samples)
        return NodeInfo(judge.bench, brief.settings.workers or min(judge.workers, cores or judge.workers))

    def call(self, task: Task, *arguments: Any) -> Any:
        result = getattr(self._judge, task)(*arguments)
        if isinstance(result, Verdict) and not result.ok:
            require_room(Path(tempfile.gettempdir()))  # a build that had no room is not the kernel's fault
        return result

    def close(self) -> None:
        if self._judge:
            self._judge.close()
