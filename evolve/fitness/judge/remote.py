"""The judge's handle on worker processes. Nothing that a worker says is taken on trust."""

import os
import re
import shutil
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from evolve.fitness.wire import Channel, Disconnected, Message

BUILD_SECONDS = 300.0


class Failure(Exception):
    """The candidate is at fault. The message is for a person, and for the next prompt."""

    def __init__(self, reason: str, *, in_build: bool = False) -> None:
        super().__init__(reason)
        self.in_build = in_build


class Spawner:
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

    def __init__(self, spawner: Spawner, folder: Path) -> None:
        self._spawner = spawner
        self._folder = folder
        self._build_seconds_left = BUILD_SECONDS
        ours, theirs = socket.socketpair()
        with theirs:
            self._pid: int = spawner.ask({"fork": str(folder)}, [theirs.fileno()])["pid"]
        self._channel = Channel(ours)
        self._alive = True

    def ask(self, request: Message, limit: float | None, descriptors: Sequence[int] = ()) -> Message:
        """`limit` is for running, in seconds. With None, the whole request counts as building."""
        self._signal(signal.SIGCONT)
        try:
            self._channel.send(request, descriptors, timeout=BUILD_SECONDS)
            answer = self._await_answer(limit)
        except Disconnected:
            raise Failure(self._cause_of_death()) from None
        self._signal(signal.SIGSTOP)
        if "error" in answer:
            raise Failure(self._without_paths(str(answer["error"])), in_build=answer.get("build") is True)
        return answer

    def _await_answer(self, limit: float | None) -> Message:
        run_seconds_left, builds = limit or 0.0, 0
        while True:
            building = limit is None or builds > 0
            seconds_left = self._build_seconds_left if building else run_seconds_left
            began = time.monotonic()
            try:
                if seconds_left <= 0:
                    raise TimeoutError
                message = self._channel.receive(seconds_left)
            except TimeoutError:
                self.close(wait=True)
                if building:
                    raise Failure(f"still building after {BUILD_SECONDS:g} s", in_build=True) from None
                raise Failure(f"hung: no answer within {limit:g} s") from None
            if building:
                self._build_seconds_left -= time.monotonic() - began
            else:
                run_seconds_left -= time.monotonic() - began
            if "building" not in message:
                return message
            builds += 1 if message["building"] == 1 else -1

    def close(self, *, wait: bool = False) -> int | None:
        """Kill the worker and its children. With `wait`, return its exit status."""
        if not self._alive:
            return None
        self._alive = False
        self._channel.close()
        status: int | None = self._spawner.ask({"kill": self._pid, "wait": wait})["status"]
        return status

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._pid, number)

    def _cause_of_death(self) -> str:
        status = self.close(wait=True) or 0
        how = f"crashed: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
        with suppress(OSError), (self._folder / f"{self._pid}.log").open("rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - 600))
            if last_words := log.read(600).decode(errors="replace").strip():
                return f"{how}; its last output was: {self._without_paths(last_words)}"
        return how

    def _without_paths(self, text: str) -> str:
        """A verdict is stored, shared and shown to an LLM, so it keeps file names but not their folders."""
        return re.sub(r"(?<![\w)\]/:.])/(?:[\w.+-]+/){2,}", "", text[:4000])
