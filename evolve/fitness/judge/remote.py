"""The judge's handle on worker processes. Nothing that a worker says is taken on trust."""

import builtins
import os
import re
import select
import shutil
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch

from evolve.core.records import HUNG, OVERDUE
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.fitness.wire import Channel, Disconnected, Message

BUILD_SECONDS = 300.0
_MILLISECONDS_TO_DIE = 10_000
_MOST_LINES = 100_000


class CandidateFailure(Exception):
    """The candidate is at fault. The message is for a person, and for the next prompt.

    `summary` stands in for it where the values and the sizes of a call must stay private.
    """

    def __init__(
        self,
        reason: str,
        *,
        summary: str | None = None,
        quotes_worker: bool = False,
        in_build: bool = False,
        tolerance_used: float | None = None,
    ) -> None:
        super().__init__(reason)
        self.summary = summary or reason
        self.quotes_worker = quotes_worker
        self.in_build = in_build
        self.tolerance_used = tolerance_used  # if the fault is in the values of floats


class SpawnerClient:
    def __init__(self, channel: Channel, device: torch.device) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._users: Counter[Path] = Counter()
        self._kept: set[Path] = set()
        self.root = Path(channel.receive()["root"])
        channel.send({"device": device.type})

    def ask(self, request: Message, descriptors: Sequence[int] = ()) -> Message:
        with self._lock:
            self._channel.send(request, descriptors)
            return self._channel.receive()

    def keep(self, name: str) -> None:
        """Keep a folder, and the builds in it, for later workers."""
        self._kept.add(self.root / name)

    @contextmanager
    def folder(self, name: str) -> Iterator[Path]:
        path = self.root / name
        with self._lock:
            path.mkdir(exist_ok=True)
            self._users[path] += 1
        try:
            yield path
        finally:
            with self._lock:
                self._users -= Counter([path])
                if path not in self._users and path not in self._kept:
                    shutil.rmtree(path, ignore_errors=True)


class Worker:
    """A worker is stopped between requests, so it can neither work untimed nor slow another down."""

    def __init__(
        self, spawner: SpawnerClient, folder: Path, turn: DeviceLock, *, keeps_turn: bool = False
    ) -> None:
        """A worker that several threads share `keeps_turn` while it builds, so that none can cut in."""
        self._keeps_turn = keeps_turn
        self._spawner = spawner
        self._turn = turn
        self.build_seconds_left = BUILD_SECONDS
        self._last_words = b""
        ours, theirs = socket.socketpair()
        errors_in, errors_out = os.pipe()
        self._listener = threading.Thread(target=self._keep_last_words, args=(errors_in,), daemon=True)
        self._listener.start()
        with theirs, os.fdopen(errors_out, "wb"):
            self._pid: int = spawner.ask({"fork": str(folder)}, [theirs.fileno(), errors_out])["pid"]
        self._channel = Channel(ours)
        self._status: int | None = None

    def ask(self, request: Message, limit: float | None, descriptors: Sequence[int] = ()) -> Message:
        """`limit` is for running, in seconds. With None, the whole request counts as building."""
        self.send(request, descriptors)
        return self.answer(limit)

    def send(self, request: Message, descriptors: Sequence[int] = ()) -> None:
        self._signal(signal.SIGCONT)
        with suppress(Disconnected):  # waiting for the answer finds out why
            self._channel.send(request, descriptors, timeout=BUILD_SECONDS)

    def pause_until_heard(self, seconds: float) -> None:
        self._channel.wait_readable(seconds)

    def answer(self, limit: float | None) -> Message:
        try:
            answer = self._await_build() if limit is None else self._await_run(limit)
        except Disconnected:
            raise self._death() from None
        self._signal(signal.SIGSTOP)
        if "error" in answer:
            reason, in_build = without_paths(str(answer["error"])), answer.get("build") is True
            raise CandidateFailure(reason, summary=_outline(answer), quotes_worker=True, in_build=in_build)
        return answer

    def _await_run(self, limit: float) -> Message:
        seconds_left = limit
        while True:
            began = time.monotonic()
            message = self._receive(seconds_left, CandidateFailure(f"{HUNG} {limit:g} s"))
            seconds_left -= time.monotonic() - began
            if "notice" not in message:
                return message
            if message["notice"] == "building":
                stirs = self._turn.stirring() if message.get("stirs") else nullcontext()
                with nullcontext() if self._keeps_turn else self._turn.given_up(), stirs:
                    while self._receive_from_build().get("notice") != "built":
                        pass
                    self._signal(signal.SIGSTOP)
                self.send({})

    def _await_build(self) -> Message:
        while "notice" in (message := self._receive_from_build()):
            if message["notice"] == "built":
                self.send({})
        return message

    def _receive_from_build(self) -> Message:
        began = time.monotonic()
        overdue = CandidateFailure(f"{OVERDUE} {BUILD_SECONDS:g} s", in_build=True)
        message = self._receive(self.build_seconds_left, overdue)
        self.build_seconds_left -= time.monotonic() - began
        return message

    def _receive(self, seconds: float, overdue: CandidateFailure) -> Message:
        if seconds > 0:
            with suppress(TimeoutError):
                return self._channel.receive(seconds)
        self.close()
        raise overdue

    def close(self) -> int:
        """Kill the worker and its children, and return its exit status once it has let go of the device."""
        if self._status is None:
            self._signal(signal.SIGKILL)
            with suppress(OSError), os.fdopen(os.pidfd_open(self._pid)) as process:
                poller = select.poll()
                poller.register(process, select.POLLIN)
                # The wait is here, so that the spawner can fork others meanwhile.
                poller.poll(_MILLISECONDS_TO_DIE)
            self._status = int(self._spawner.ask({"reap": self._pid})["status"])
            self._channel.close()
        return self._status

    def _signal(self, number: int) -> None:
        if self._status is None:
            with suppress(ProcessLookupError):
                os.killpg(self._pid, number)

    def _keep_last_words(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb", buffering=0) as errors:
            while part := errors.read(1 << 16):
                self._last_words = (self._last_words + part)[-600:]

    def _death(self) -> CandidateFailure:
        status = self.close()
        how = f"crashed: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
        self._listener.join(1)
        last_words = without_paths(self._last_words.decode(errors="replace").strip())
        reason = f"{how}; its last output was: {last_words}" if last_words else how
        return CandidateFailure(reason, summary=how, quotes_worker=True)


def _outline(answer: Message) -> str:
    """Word a worker's error with none of the worker's own text."""
    if answer.get("breach") is True:
        return "wrote out of bounds"
    kind, line = str(answer.get("kind")), answer.get("line")
    what = (
        "fails to build"
        if answer.get("build") is True
        else f"raises {kind if kind in dir(builtins) else 'an error'}"
    )
    return f"line {line} {what}" if type(line) is int and 0 < line < _MOST_LINES else what


def without_paths(text: str) -> str:
    """A verdict is stored, shared and shown to an LLM, so it keeps file names but not their folders."""
    return re.sub(r"(?<![\w)\]/:.])/(?:[\w.+-]+/){2,}", "", text[:4000])
