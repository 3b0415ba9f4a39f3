"""Starts a tool on the program that runs a candidate, `worker/watched.py`."""

import socket
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from pathlib import Path

from evolve.fitness.confinement.environment import worker_environment
from evolve.fitness.judge.remote.worker import BUILD_SECONDS
from evolve.fitness.wire import Channel, Disconnected
from evolve.fitness.worker_protocol import WatchedJob
from evolve.utils import processes


def watch(
    tool: list[str],
    job: WatchedJob,
    lock: AbstractContextManager[None],
    *,
    seconds: float = BUILD_SECONDS,
    variables: Mapping[str, str] | None = None,
) -> tuple[int, str]:
    """Return a tool's exit status and its log. The candidate runs under `lock`, for at most `seconds`.

    The program takes seconds to import PyTorch, and timings go on meanwhile.
    """
    command, environment = processes.module_command("evolve.fitness.worker.watched", worker_environment())
    ours, theirs = socket.socketpair()
    # The log lies where the candidate cannot write.
    with (
        tempfile.TemporaryDirectory(dir=Path(job.folder).parent) as folder,
        closing(Channel(ours)) as channel,
    ):
        log = Path(folder, "log")
        with theirs:
            process = subprocess.Popen(
                [*tool, "--log-file", str(log), *command],
                stdin=theirs.fileno(),
                env=environment | {"HOME": folder, **(variables or {})},
            )
        try:
            channel.receive(None, BUILD_SECONDS)
            with lock:
                channel.send(job, timeout=seconds)
                process.wait(seconds)
        except Disconnected:  # the tool could not start it, and its log says why
            process.wait(seconds)
        except (TimeoutError, subprocess.TimeoutExpired):
            process.kill()  # the program dies with its parent
        return process.wait(), log.read_text(errors="replace") if log.exists() else ""
