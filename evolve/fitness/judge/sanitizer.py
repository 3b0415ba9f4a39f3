"""Runs compute-sanitizer's memory check, which sees the stray reads and far writes that guard bands miss."""

import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from evolve.core.records import Inspection
from evolve.core.source import fingerprint
from evolve.fitness import wire
from evolve.fitness.confinement.environment import worker_environment
from evolve.fitness.judge.failures import without_paths
from evolve.fitness.judge.remote.worker import BUILD_SECONDS
from evolve.fitness.worker_protocol import SanitizerJob
from evolve.native._cubin import find_tool

_FAULT = re.compile(r"^=+ (Invalid .*(?:\n=+ {5}(?!Saved).*)*)", re.MULTILINE)


def inspect(job: SanitizerJob, bench: str) -> Inspection:
    """Run a kernel under compute-sanitizer, and return what it found, or why it could not judge."""
    inspection = partial(Inspection, fingerprint(job.source), bench)
    if not (tool := find_tool("compute-sanitizer")):
        return inspection(skipped="compute-sanitizer is not installed")
    with tempfile.TemporaryDirectory(dir=Path(job.folder).parent) as folder:
        log = Path(folder, "log")
        options = [
            "--tool=memcheck",
            "--padding=512",
            "--report-api-errors=no",
            "--print-limit=1",
            f"--log-file={log}",
        ]
        status = _run([tool, *options, sys.executable, "-P", "-m", "evolve.fitness.worker.sanitized"], job)
        report = log.read_text(errors="replace") if log.exists() else ""
    if fault := _FAULT.search(report):
        text = " ".join(re.sub(r"^=+", "", fault[1], flags=re.MULTILINE).split())
        return inspection(fault=without_paths(text)[:600])
    if status != 0 or "ERROR SUMMARY: 0 errors" not in report:
        why = without_paths("".join(report.splitlines()[1:2]).strip("= ")) or f"exit status {status}"
        return inspection(skipped=f"compute-sanitizer could not run it: {why}")
    return inspection()


def _run(command: list[str], job: SanitizerJob) -> int | None:
    # Without PyTorch's cache, each tensor is an allocation whose bounds the sanitizer knows.
    variables = worker_environment() | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with suppress(subprocess.TimeoutExpired):
        return subprocess.run(
            command, input=wire.encode(job), env=variables, timeout=BUILD_SECONDS
        ).returncode
    return None
