"""The judge's handle on one worker process: its commands, its time limits and its death."""

import builtins
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from evolve.core.records import FailureKind
from evolve.fitness import error_kinds
from evolve.fitness.judge.failures import CandidateFailure, malformed_answer, without_paths
from evolve.fitness.judge.remote.spawner import SpawnerClient
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.fitness.wire import Channel, Disconnected, Done, MalformedMessage, Message, Result, success_type
from evolve.fitness.worker_protocol import (
    BuildEnded,
    BuildStarted,
    BurstQueued,
    ResumeAfterBuild,
    WorkerCommand,
    WorkerError,
)

BUILD_SECONDS = 300.0
_MILLISECONDS_TO_DIE = 10_000
_MOST_LINES = 100_000
_NOTICE = BuildStarted | BuildEnded | BurstQueued


class Worker:
    """A worker process. It is stopped between commands, so it can neither work untimed nor slow another."""

    def __init__(
        self, spawner: SpawnerClient, folder: Path, lock: DeviceLock, *, keeps_lock: bool = False
    ) -> None:
        """A worker that several threads share `keeps_lock` while it builds, so that none can cut in."""
        self._keeps_lock = keeps_lock
        self._spawner = spawner
        self._lock = lock
        self.build_seconds_left = BUILD_SECONDS
        self._stderr_tail = b""
        ours, theirs = socket.socketpair()
        stderr_in, stderr_out = os.pipe()
        self._listener = threading.Thread(target=self._read_stderr, args=(stderr_in,), daemon=True)
        self._listener.start()
        with theirs, os.fdopen(stderr_out, "wb"):
            self._pid = spawner.fork(folder, theirs.fileno(), stderr_out)
        self._channel = Channel(ours)
        self._status: int | None = None

    def ask(
        self, command: WorkerCommand[Result], limit: float | None, descriptors: Sequence[int] = ()
    ) -> Result:
        """Send a command, and return its result. Raise CandidateFailure if there is none.

        `limit` is the time for running, in seconds. With None, the whole command counts as building.
        """
        self.send(command, descriptors)
        return self.result_of(command, limit)

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """Wake the worker, and send it a message."""
        self._signal(signal.SIGCONT)
        with suppress(Disconnected):  # waiting for the answer finds out why
            self._channel.send(message, descriptors, timeout=BUILD_SECONDS)

    def wait_for_message(self, seconds: float) -> None:
        """Wait until the worker sends anything, or the time is up."""
        self._channel.wait_readable(seconds)

    def result_of(self, command: WorkerCommand[Result], limit: float | None) -> Result:
        """Wait for the result of a command that was sent, and then stop the worker."""
        expected = success_type(command) | WorkerError | _NOTICE
        try:
            answer: Done[Result] | WorkerError = (
                self._await_build(expected) if limit is None else self._await_run(expected, limit)
            )
        except MalformedMessage:
            self.close()
            raise malformed_answer() from None
        except Disconnected:
            raise self._crash() from None
        self._signal(signal.SIGSTOP)
        if isinstance(answer, WorkerError):
            raise CandidateFailure(
                without_paths(answer.message),
                answer.kind,
                summary=_summary(answer),
                quotes_worker=True,
                in_build=answer.in_build,
            )
        return answer.result

    def close(self) -> int:
        """Kill the worker and its children, and return its exit status once it has let go of the device."""
        if self._status is None:
            self._signal(signal.SIGKILL)
            with suppress(OSError), os.fdopen(os.pidfd_open(self._pid)) as process:
                poller = select.poll()
                poller.register(process, select.POLLIN)
                # The wait is here, so that the spawner can fork others meanwhile.
                poller.poll(_MILLISECONDS_TO_DIE)
            self._status = self._spawner.reap(self._pid)
            self._channel.close()
        return self._status

    def _await_run(self, expected: Any, limit: float) -> Any:
        """Wait for an answer. A build meanwhile has its own time limit, and releases the device lock."""
        seconds_left = limit
        hang = CandidateFailure(f"hung: no answer within {limit:g} s", FailureKind.HANG)
        while True:
            began = time.monotonic()
            message = self._receive(expected, seconds_left, hang)
            seconds_left -= time.monotonic() - began
            if not isinstance(message, _NOTICE):
                return message
            if isinstance(message, BuildStarted):
                background = self._lock.background_work() if message.touches_gpu else nullcontext()
                with nullcontext() if self._keeps_lock else self._lock.released(), background:
                    while not isinstance(self._receive_from_build(expected), BuildEnded):
                        pass
                    self._signal(signal.SIGSTOP)
                self.send(ResumeAfterBuild())

    def _await_build(self, expected: Any) -> Any:
        while isinstance(message := self._receive_from_build(expected), _NOTICE):
            if isinstance(message, BuildEnded):
                self.send(ResumeAfterBuild())
        return message

    def _receive_from_build(self, expected: Any) -> Any:
        began, reason = time.monotonic(), f"still building after {BUILD_SECONDS:g} s"
        timeout = CandidateFailure(reason, FailureKind.BUILD_TIMEOUT, in_build=True)
        message = self._receive(expected, self.build_seconds_left, timeout)
        self.build_seconds_left -= time.monotonic() - began
        return message

    def _receive(self, expected: Any, seconds: float, timeout: CandidateFailure) -> Any:
        if seconds > 0:
            with suppress(TimeoutError):
                return self._channel.receive(expected, seconds)
        self.close()
        raise timeout

    def _signal(self, number: int) -> None:
        if self._status is None:
            with suppress(ProcessLookupError):
                os.killpg(self._pid, number)

    def _read_stderr(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb", buffering=0) as stderr:
            while part := stderr.read(1 << 16):
                self._stderr_tail = (self._stderr_tail + part)[-600:]

    def _crash(self) -> CandidateFailure:
        status = self.close()
        how = f"crashed: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
        self._listener.join(1)
        output = without_paths(self._stderr_tail.decode(errors="replace").strip())
        reason = f"{how}; its last output was: {output}" if output else how
        return CandidateFailure(reason, error_kinds.kind_of_crash(output), summary=how, quotes_worker=True)


def _summary(error: WorkerError) -> str:
    """Describe a worker's error with none of the worker's own text."""
    exception = error.exception if error.exception in dir(builtins) else "an error"
    what = "fails to build" if error.in_build else f"raises {exception}"
    return f"line {error.line} {what}" if error.line and 0 < error.line < _MOST_LINES else what
