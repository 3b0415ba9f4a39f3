"""The interface of a node: one judge on one device, wherever that is."""

from dataclasses import dataclass
from typing import Protocol

from evolve.config import FitnessSettings
from evolve.core.records import Problem
from evolve.fitness.client import Judge
from evolve.fitness.protocol import JudgeInfo, Request
from evolve.fitness.wire import Result


class NodeLost(Exception):
    """The node is gone, with whatever it was doing."""


class NodeAbsent(NodeLost):
    """The node was gone before the request reached it."""


@dataclass(frozen=True)
class JudgeSpec:
    """What every judge of a pool is started with."""

    problem: Problem
    settings: FitnessSettings
    samples: bytes | None = None

    def start(self, device: str | None, cores: int | None) -> tuple[Judge, JudgeInfo]:
        """Start a judge on this machine. `cores` is its share of them, if it has neighbours."""
        judge = Judge(self.problem, self.settings, device, self.samples)
        workers = self.settings.workers or min(judge.workers, cores or judge.workers)
        return judge, JudgeInfo(judge.bench, workers)


class JudgeNode(Protocol):
    """A judge that can be awaited. `open` and `ask` may raise NodeLost or UsageError."""

    name: str
    host: str
    has_device: bool  # false while it waits for someone else's work on the device to end

    async def open(self) -> JudgeInfo:
        """Start its judge."""

    async def ask(self, request: Request[Result]) -> Result:
        """Pass a request to its judge, and return the result."""

    def require(self, backend: str) -> None:
        """Raise UsageError if its host cannot build kernels in that language."""

    async def aclose(self) -> None:
        """End its judge."""
