"""Profiles one call: where its time goes, and what its kernels use. This is advice, and ranks nothing."""

import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from evolve.backends import BACKENDS
from evolve.core.records import KernelUse
from evolve.fitness.worker.building import BuildAnnouncer
from evolve.fitness.worker_protocol import ProfileResult

# A CUDA graph replays kernels with no PyTorch operator around them, so these are known by name too.
_LIBRARY_KERNEL = re.compile(r"\bat::|cublas|cudnn|nvjet|xmma|cutlass\w*::Kernel|pytorch_flash|^Mem(cpy|set)")
_NO_WORK = re.compile(
    r"aten::(empty|new_empty|view|reshape|as_strided|contiguous|detach|t$|transpose|permute)"
)


def on_gpu(call: Callable[[], Any], flush_l2: Callable[[], object], builds: BuildAnnouncer) -> ProfileResult:
    """Profile a call from a cold L2, and return each kernel's time and resources."""
    session = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA])
    with builds.announced(touches_gpu=True):  # the profiler is slow to start
        session.start()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    flush_l2()
    call()
    torch.cuda.synchronize()
    with builds.announced(touches_gpu=True):
        session.stop()
        events = _trace(session)
    operators = {
        event["args"].get("External id"): event["name"] for event in events if event["cat"] == "cpu_op"
    }
    spills: dict[str, int] = {}
    warnings: dict[str, str] = {}
    for backend in BACKENDS.values():
        spills |= backend.spilled_bytes()
        warnings |= backend.compiler_warnings()
    launches = sorted(
        (event for event in events if event["cat"] in ("kernel", "gpu_memcpy", "gpu_memset")),
        key=lambda event: event["ts"],
    )
    uses = []
    for event in launches[1:]:  # the first one flushes L2
        name, facts = event["name"], event["args"]
        operator = operators.get(facts.get("External id"), "")
        use = KernelUse(
            name,
            time_us=event["dur"],
            launches=1,
            own=not (operator.startswith("aten::") or _LIBRARY_KERNEL.search(name)),
            registers=facts.get("registers per thread"),
            spilled_bytes=spills.get(name),
            shared_bytes=facts.get("shared memory"),
            warning=warnings.get(name),
        )
        uses.append(use)
    return ProfileResult(_summed_by_name(uses), torch.cuda.max_memory_allocated() - before)


def on_cpu(call: Callable[[], Any], *, has_own_code: bool) -> ProfileResult:
    """Profile a call. The profiler sees only PyTorch's operators, so the rest is the candidate's own code."""
    with profile(activities=[ProfilerActivity.CPU]) as session:
        for name in ("warm-up", "call"):  # the first that it records takes it milliseconds
            with record_function(name):
                call()
    [whole] = [event for event in session.events() if event.name == "call"]
    operators = [event for event in whole.cpu_children if not _NO_WORK.match(event.name)]
    uses = [KernelUse(event.name, event.cpu_time_total, 1, own=False) for event in operators]
    if has_own_code:
        uses.append(KernelUse("own code", whole.self_cpu_time_total, 1, own=True))
    return ProfileResult(_summed_by_name(uses))


def _summed_by_name(uses: list[KernelUse]) -> list[KernelUse]:
    """Add up the launches of each kernel. The first says whose kernel it is, and the last what it uses."""
    totals: dict[str, KernelUse] = {}
    for use in uses:
        if total := totals.get(use.name):
            use = replace(
                use, time_us=total.time_us + use.time_us, launches=total.launches + 1, own=total.own
            )
        totals[use.name] = use
    return list(totals.values())


def _trace(session: profile) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        session.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text(errors="replace"))["traceEvents"]
    return [event for event in events if "cat" in event and "args" in event]
