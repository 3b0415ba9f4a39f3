"""Tracks the judge nodes that are at work, and hands them out to requests."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from evolve.backends import DEVICE_BACKENDS
from evolve.core.errors import DeviceBusy, UsageError
from evolve.fitness.pool.node import JudgeNode, NodeLost
from evolve.fitness.protocol import JudgeInfo

_WAIT_SECONDS = 600
_PAUSE_SECONDS = 15  # for a GPU that another program is using
_PRIMARY_SECONDS = 60  # that a busy primary keeps its role
_POLL_SECONDS = 0.5
_log = logging.getLogger("evolve")


@dataclass(eq=False)
class RegisteredNode:
    """A node whose judge has started."""

    node: JudgeNode
    info: JudgeInfo
    in_flight: int = 0
    paused_until: float = 0.0

    @property
    def is_free(self) -> bool:
        """Return whether it can take another request now."""
        return self.in_flight < self.info.workers and self.paused_until <= _now()


class NodeRegistry:
    """The nodes of a pool. The first of its `members` is the primary."""

    def __init__(self, stop: threading.Event, max_wait: float = _WAIT_SECONDS) -> None:
        """A request waits up to `max_wait` seconds for a node that can take it, unless `stop` is set."""
        self.members: list[RegisteredNode] = []
        self.failure: Exception | None = None  # why no node is to be expected
        self._stop = stop
        self._max_wait = max_wait
        self._first: RegisteredNode | None = None
        self._nodes: dict[str, JudgeNode] = {}  # the members, and those that are opening
        self._starting: set[JudgeNode] = set()  # at their first try to open
        self._excluded: set[str] = set()
        self._reserved_hosts: set[str] = set()
        self._joining: set[asyncio.Task[None]] = set()
        self._leaving: set[asyncio.Task[None]] = set()
        self._empty_since = _now()
        self._awaiting_primary = 0
        self._changed = asyncio.Event()

    def knows(self, name: str) -> bool:
        """Return whether a node of this name is here already, or was excluded for a fault."""
        return name in self._nodes or name in self._excluded

    def add(self, node: JudgeNode) -> None:
        """Start a node's judge in the background. It becomes a member once that is ready."""
        self._nodes[node.name] = node
        self._starting.add(node)
        _start(self._join(node), self._joining)

    async def ready(self) -> None:
        """Wait for a member, and for all nodes that are starting, so that every run has the same primary."""
        while not self.members or self._is_starting():
            await self._wait_for_change()
        self.members.sort(key=lambda member: list(self._nodes).index(member.node.name))

    def remove(self, node: JudgeNode, cause: Exception) -> None:
        """Close a node. One that was lost may be added again, and one with any other fault may not."""
        if self._nodes.get(node.name) is not node:
            return
        del self._nodes[node.name]
        was_member = any(member.node is node for member in self.members)
        self.members = [member for member in self.members if member.node is not node]
        self._empty_since = _now() if was_member else self._empty_since
        if isinstance(cause, NodeLost):
            self.failure = None
            _log.warning(f"{node.name} is lost{', so its work is done again' * was_member}: {cause}")
        else:
            self._excluded.add(node.name)
            self.failure = None if self.members else cause
            if self._nodes:
                _log.warning(f"Going on without {node.name}: {cause}")
        _start(node.aclose(), self._leaving)
        self._notify_change()

    def pause(self, member: RegisteredNode, load: DeviceBusy, since: float) -> None:
        """Give no work for a while to a node that another program has been using `since` then.

        Raise `load` once that has lasted too long. A primary keeps its role at first, because the next one's
        times differ a little.
        """
        if _now() > since + self._max_wait or self._stop.is_set():
            raise load
        if not member.paused_until or member.paused_until < _now() - _PAUSE_SECONDS:
            _log.warning(f"{member.node.name} is paused, and its timing is done again: {load}")
        member.paused_until = _now() + _PAUSE_SECONDS
        if _now() > since + _PRIMARY_SECONDS:
            self.demote(member)

    def demote(self, member: RegisteredNode) -> None:
        """Move a member to the end, so that another is the primary."""
        self.members.sort(key=lambda other: other is member)

    @asynccontextmanager
    async def acquire(self, *, primary_only: bool, alone: bool) -> AsyncIterator[RegisteredNode]:
        """Wait for a free node, and hold it for one request. With `alone`, its host does nothing else."""
        self._awaiting_primary += primary_only
        try:
            while not (member := self._choose(primary_only)):
                await self._wait_for_change()
        finally:
            self._awaiting_primary -= primary_only
        member.in_flight += 1
        reserved = {member.node.host} if alone else set()
        self._reserved_hosts |= reserved
        try:
            while sum(other.in_flight for other in self.members if other.node.host in reserved) > 1:
                await self._wait_for_change()
            yield member
        finally:
            member.in_flight -= 1
            self._reserved_hosts -= reserved
            self._notify_change()

    async def aclose(self) -> None:
        """Close every node."""
        for task in self._joining:
            task.cancel()
        await asyncio.gather(*self._leaving, *(node.aclose() for node in self._nodes.values()))

    async def _join(self, node: JudgeNode) -> None:
        try:
            member = RegisteredNode(node, await self._open_when_free(node))
            self._first = self._first or member
            if member is not self._first:
                _require_alike(member, self._first)
                _log.info(f"{node.name} joins.")
        except Exception as cause:  # noqa: BLE001 - nobody awaits this task, so a call raises it
            return self.remove(node, cause)
        self.failure = None
        self.members.append(member)
        return self._notify_change()

    async def _open_when_free(self, node: JudgeNode) -> JudgeInfo:
        began = _now()
        while True:
            try:
                return await node.open()
            except DeviceBusy as load:
                if not self.members and _now() > began + self._max_wait:
                    raise
                _log.warning(f"{node.name} joins once it is free: {load}")
            finally:
                self._starting.discard(node)
            await asyncio.sleep(min(max(_PAUSE_SECONDS, _now() - began), self._max_wait))

    def _choose(self, primary_only: bool) -> RegisteredNode | None:
        """Return the least busy free node. The primary comes last, and work that needs it goes first."""
        primary, others = self.members[:1], self.members[1:]
        eligible = primary if primary_only else others + primary * (not self._awaiting_primary)
        free = (
            member for member in eligible if member.is_free and member.node.host not in self._reserved_hosts
        )
        return min(free, key=lambda member: member.in_flight, default=None)

    def _is_starting(self) -> bool:
        return any(node.has_device for node in self._starting)

    async def _wait_for_change(self) -> None:
        """Wait briefly for a node to join, leave or finish. Raise if there is none, and none to expect."""
        if not self.members:
            if self.failure and not self._nodes:
                raise self.failure
            if self._stop.is_set() and not self._is_starting():
                raise UsageError("interrupted while no device was free; the same command goes on")
            is_overdue = _now() > self._empty_since + self._max_wait
            if is_overdue and not any(node.has_device for node in self._nodes.values()):
                raise UsageError(f"no node of the cluster has been free for {self._max_wait:g} s (ray.wait)")
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)

    def _notify_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _require_alike(member: RegisteredNode, first: RegisteredNode) -> None:
    """Raise UsageError unless a node has the first one's hardware, versions and compilers."""
    ours, theirs = first.info.bench, member.info.bench
    if ours.key != theirs.key:
        kinds = [f"{bench.hardware} with {_versions(bench.facts)}" for bench in (theirs, ours)]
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
