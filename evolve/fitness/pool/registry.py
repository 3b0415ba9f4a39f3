"""The stations that are at work, and whose turn each is. The first of them is the referee."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from evolve.backends import DEVICE_BACKENDS
from evolve.core.errors import Busy, UsageError
from evolve.fitness.pool.node import JudgeNode, NodeInfo, NodeLost

_PATIENCE_SECONDS = 600
_REST_SECONDS = 15  # of a GPU that another program is using
_REFEREE_SECONDS = 60
_POLL_SECONDS = 0.5
_log = logging.getLogger("evolve")


@dataclass(eq=False)
class RegisteredNode:
    node: JudgeNode
    offer: NodeInfo
    calls: int = 0
    rests_until: float = 0.0

    @property
    def is_free(self) -> bool:
        return self.calls < self.offer.workers and self.rests_until <= _now()


class NodeRegistry:
    def __init__(self, stop: threading.Event, patience: float = _PATIENCE_SECONDS) -> None:
        """`patience` is how long a call waits for a station that can take it, unless `stop` is set."""
        self.members: list[RegisteredNode] = []
        self.failure: Exception | None = None  # why no station is to be expected
        self._stop = stop
        self._patience = patience
        self._first: RegisteredNode | None = None
        self._nodes: dict[str, JudgeNode] = {}  # the members, and those that are opening
        self._untried: set[JudgeNode] = set()  # at their first opening
        self._barred: set[str] = set()
        self._reserved: set[str] = set()  # nodes
        self._joining: set[asyncio.Task[None]] = set()
        self._leaving: set[asyncio.Task[None]] = set()
        self._empty_since = _now()
        self._awaiting_referee = 0
        self._changed = asyncio.Event()

    def knows(self, name: str) -> bool:
        return name in self._nodes or name in self._barred

    def enlist(self, node: JudgeNode) -> None:
        self._nodes[node.name] = node
        self._untried.add(node)
        _start(self._admit(node), self._joining)

    async def ready(self) -> None:
        """Those that are starting are waited for, so that the same card is the referee in every run."""
        while not self.members or self._is_starting():
            await self._change()
        self.members.sort(key=lambda one: list(self._nodes).index(one.node.name))

    def dismiss(self, node: JudgeNode, cause: Exception) -> None:
        """One that was lost may be enlisted again."""
        if self._nodes.get(node.name) is not node:
            return
        del self._nodes[node.name]
        was_member = any(one.node is node for one in self.members)
        self.members = [one for one in self.members if one.node is not node]
        self._empty_since = _now() if was_member else self._empty_since
        if isinstance(cause, NodeLost):
            self.failure = None
            _log.warning(f"{node.name} is lost{', so its work is done again' * was_member}: {cause}")
        else:
            self._barred.add(node.name)
            self.failure = None if self.members else cause
            if self._nodes:
                _log.warning(f"Going on without {node.name}: {cause}")
        _start(node.aclose(), self._leaving)
        self._announce()

    def rest(self, member: RegisteredNode, load: Busy, since: float) -> None:
        """A referee keeps its place for a while, for the next one's times differ a little."""
        if _now() > since + self._patience or self._stop.is_set():
            raise load
        if not member.rests_until or member.rests_until < _now() - _REST_SECONDS:
            _log.warning(f"{member.node.name} rests, and its timing is done again: {load}")
        member.rests_until = _now() + _REST_SECONDS
        if _now() > since + _REFEREE_SECONDS:
            self.demote(member)

    def demote(self, member: RegisteredNode) -> None:
        self.members.sort(key=lambda one: one is member)

    @asynccontextmanager
    async def turn(self, *, of_referee: bool, alone: bool) -> AsyncIterator[RegisteredNode]:
        """`alone` is on its whole node."""
        self._awaiting_referee += of_referee
        try:
            while not (member := self._choose(of_referee)):
                await self._change()
        finally:
            self._awaiting_referee -= of_referee
        member.calls += 1
        reserved = {member.node.host} if alone else set()
        self._reserved |= reserved
        try:
            while sum(one.calls for one in self.members if one.node.host in reserved) > 1:
                await self._change()
            yield member
        finally:
            member.calls -= 1
            self._reserved -= reserved
            self._announce()

    async def aclose(self) -> None:
        for task in self._joining:
            task.cancel()
        await asyncio.gather(*self._leaving, *(one.aclose() for one in self._nodes.values()))

    async def _admit(self, node: JudgeNode) -> None:
        try:
            member = RegisteredNode(node, await self._opened(node))
            self._first = self._first or member
            if member is not self._first:
                _require_alike(member, self._first)
                _log.info(f"{node.name} joins.")
        except Exception as cause:  # noqa: BLE001 - nobody awaits this task, so a call raises it
            return self.dismiss(node, cause)
        self.failure = None
        self.members.append(member)
        return self._announce()

    async def _opened(self, node: JudgeNode) -> NodeInfo:
        began = _now()
        while True:
            try:
                return await node.open()
            except Busy as load:
                if not self.members and _now() > began + self._patience:
                    raise
                _log.warning(f"{node.name} joins once it is free: {load}")
            finally:
                self._untried.discard(node)
            await asyncio.sleep(min(max(_REST_SECONDS, _now() - began), self._patience))

    def _choose(self, of_referee: bool) -> RegisteredNode | None:
        """The referee comes last, and its own work goes first."""
        referee, others = self.members[:1], self.members[1:]
        eligible = referee if of_referee else others + referee * (not self._awaiting_referee)
        free = (one for one in eligible if one.is_free and one.node.host not in self._reserved)
        return min(free, key=lambda one: one.calls, default=None)

    def _is_starting(self) -> bool:
        return any(one.is_placed for one in self._untried)

    async def _change(self) -> None:
        if not self.members:
            if self.failure and not self._nodes:
                raise self.failure
            if self._stop.is_set() and not self._is_starting():
                raise UsageError("interrupted while no device was free; the same command goes on")
            is_overdue = _now() > self._empty_since + self._patience
            if is_overdue and not any(one.is_placed for one in self._nodes.values()):
                raise UsageError(f"no node of the cluster has been free for {self._patience:g} s (ray.wait)")
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _require_alike(member: RegisteredNode, first: RegisteredNode) -> None:
    ours, theirs = first.offer.bench, member.offer.bench
    if ours.key != theirs.key:
        kinds = [f"{one.hardware} with {_versions(one.facts)}" for one in (theirs, ours)]
        raise UsageError(f"times from {kinds[0]} do not compare with those from {kinds[1]}")
    for backend in DEVICE_BACKENDS[ours.device]:
        try:
            first.node.require(backend)
        except UsageError:
            continue
        member.node.require(backend)


def _versions(facts: dict[str, str]) -> str:
    return " and ".join(f"{name} {facts[name]}" for name in ("PyTorch", "Triton") if name in facts)


def _start(work: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]]) -> None:
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)


def _now() -> float:
    return asyncio.get_running_loop().time()
