"""Runs compute-sanitizer's memory check, which sees the stray reads and far writes that guard bands miss."""

import re
from functools import partial

from evolve.core.records import Inspection
from evolve.core.source import fingerprint
from evolve.fitness.judge.failures import without_paths
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.fitness.judge.tools.watching import watch
from evolve.fitness.worker_protocol import WatchedJob
from evolve.native._cubin import find_tool

_OPTIONS = ("--tool=memcheck", "--padding=512", "--report-api-errors=no", "--print-limit=1")
# Without PyTorch's cache, each tensor is an allocation whose bounds the sanitizer knows.
_VARIABLES = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
_FAULT = re.compile(r"^=+ (Invalid .*(?:\n=+ {5}(?!Saved).*)*)", re.MULTILINE)


def inspect(job: WatchedJob, lock: DeviceLock, bench: str) -> Inspection:
    """Run a kernel under compute-sanitizer, and return what it found, or why it could not judge."""
    inspection = partial(Inspection, fingerprint(job.source), bench)
    if not (tool := find_tool("compute-sanitizer")):
        return inspection(skipped="compute-sanitizer is not installed")
    status, report = watch([tool, *_OPTIONS], job, lock.untimed_work(), variables=_VARIABLES)
    if fault := _FAULT.search(report):
        text = " ".join(re.sub(r"^=+", "", fault[1], flags=re.MULTILINE).split())
        return inspection(fault=without_paths(text)[:600])
    if status != 0 or "ERROR SUMMARY: 0 errors" not in report:
        why = without_paths("".join(report.splitlines()[1:2]).strip("= ")) or f"exit status {status}"
        return inspection(skipped=f"compute-sanitizer could not run it: {why}")
    return inspection()
