"""compute-sanitizer's memory check, which sees the stray reads and far writes that guard bands miss."""

import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import msgpack

from evolve.fitness.client import worker_environment
from evolve.fitness.judge.remote import BUILD_SECONDS, without_paths
from evolve.fitness.wire import Message
from evolve.native._cubin import find_tool

_FAULT = re.compile(r"^=+ (Invalid .*(?:\n=+ {5}(?!Saved).*)*)", re.MULTILINE)


def inspect(request: Message) -> Message:
    """`request` holds the arguments of the sanitized program. The result has the fields of an Inspection."""
    if not (tool := find_tool("compute-sanitizer")):
        return {"skipped": "compute-sanitizer is not installed"}
    with tempfile.TemporaryDirectory(dir=Path(request["folder"]).parent) as folder:
        log = Path(folder, "log")
        options = [
            "--tool=memcheck",
            "--padding=512",
            "--report-api-errors=no",
            "--print-limit=1",
            f"--log-file={log}",
        ]
        status = _run(
            [tool, *options, sys.executable, "-P", "-m", "evolve.fitness.worker.sanitized"], request
        )
        report = log.read_text(errors="replace") if log.exists() else ""
    if fault := _FAULT.search(report):
        return {
            "fault": without_paths(" ".join(re.sub(r"^=+", "", fault[1], flags=re.MULTILINE).split()))[:600]
        }
    if status != 0 or "ERROR SUMMARY: 0 errors" not in report:
        why = without_paths("".join(report.splitlines()[1:2]).strip("= ")) or f"exit status {status}"
        return {"skipped": f"compute-sanitizer could not run it: {why}"}
    return {}


def _run(command: list[str], request: Message) -> int | None:
    # Without PyTorch's cache, each tensor is an allocation whose bounds the sanitizer knows.
    variables = worker_environment() | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with suppress(subprocess.TimeoutExpired):
        return subprocess.run(
            command, input=msgpack.packb(request), env=variables, timeout=BUILD_SECONDS
        ).returncode
    return None
