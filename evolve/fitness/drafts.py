"""Builds a kernel for a campaign's device at once, in a confined process on this machine, with no judge."""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import closing, suppress

from evolve.backends import backend_of
from evolve.core.records import Bench, DeviceKind, Problem
from evolve.core.source import static_fault
from evolve.fitness.confinement.environment import worker_environment
from evolve.fitness.wire import Channel, Disconnected, MalformedMessage, Message
from evolve.utils import processes

_SECONDS = 120


class BuildDraft(Message, frozen=True):
    """What `worker/draft.py` is asked to build, and for which device. On a CPU, the numbers are 0."""

    problem: str
    source: str
    folder: str
    device: DeviceKind
    capability: int  # such as 90
    multiprocessors: int
    shared_bytes: int  # the most that a block may have


class BuildReport(Message, frozen=True):
    """The result of building a kernel without running it."""

    error: str | None
    findings: list[str]  # a line for each kernel that was compiled, and for each warning


def build(source: str, problem: Problem, bench: Bench) -> BuildReport | None:
    """Return what the compiler says of a kernel, or None if this machine cannot tell."""
    if fault := static_fault(source):
        return BuildReport(fault, [])
    backend, facts = backend_of(source), bench.facts
    if backend.device != bench.device or backend.missing_tool("cpu"):
        return None
    capability = int(facts.get("architecture", "0").removeprefix("sm_"))
    shared_bytes = int(facts.get("shared memory per block", "0").removesuffix(" KiB")) << 10
    if bench.device == "cuda" and not (capability and shared_bytes):
        return None
    with tempfile.TemporaryDirectory(prefix="evolve-") as folder:
        sizes = capability, int(facts.get("SMs", 0)), shared_bytes
        return _ask(BuildDraft(problem.source, source, folder, bench.device, *sizes))


def _ask(job: BuildDraft) -> BuildReport | None:
    command, variables = processes.module_command("evolve.fitness.worker.draft", worker_environment())
    ours, theirs = socket.socketpair()
    with theirs:
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(
            command, env=variables, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, start_new_session=True
        )
    try:
        with closing(Channel(ours)) as channel:
            channel.send(job, timeout=_SECONDS)
            report: BuildReport = channel.receive(BuildReport, _SECONDS)
            return report
    except (Disconnected, MalformedMessage, TimeoutError):
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
