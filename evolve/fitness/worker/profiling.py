"""Where one call spends its time, and what its kernels use. This is advice, and never a time to rank by."""

import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from evolve.backends import BACKENDS
from evolve.fitness.wire import Message
from evolve.fitness.worker.building import Builds

# A CUDA graph replays kernels with no PyTorch operator around them, so these are known by name too.
_LIBRARY_KERNEL = re.compile(r"\bat::|cublas|cudnn|nvjet|xmma|cutlass\w*::Kernel|pytorch_flash|^Mem(cpy|set)")
_NO_WORK = re.compile(
    r"aten::(empty|new_empty|view|reshape|as_strided|contiguous|detach|t$|transpose|permute)"
)


def on_gpu(call: Callable[[], Any], flush_l2: Callable[[], object], builds: Builds) -> Message:
    session = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA])
    with builds.announced(stirs=True):  # the profiler is slow to start
        session.start()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    flush_l2()
    call()
    torch.cuda.synchronize()
    with builds.announced(stirs=True):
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
        (one for one in events if one["cat"] in ("kernel", "gpu_memcpy", "gpu_memset")),
        key=lambda one: one["ts"],
    )
    kernels: dict[str, Message] = {}
    for event in launches[1:]:  # the first one flushes L2
        name, facts = event["name"], event["args"]
        from_library = operators.get(facts.get("External id"), "").startswith(
            "aten::"
        ) or _LIBRARY_KERNEL.search(name)
        kernel = kernels.setdefault(
            name, {"name": name, "time_us": 0.0, "launches": 0, "own": not from_library}
        )
        kernel["time_us"] += event["dur"]
        kernel["launches"] += 1
        kernel |= {"registers": facts.get("registers per thread"), "shared_bytes": facts.get("shared memory")}
        kernel |= {"spilled_bytes": spills.get(name), "warning": warnings.get(name)}
    return {"kernels": list(kernels.values()), "peak_bytes": torch.cuda.max_memory_allocated() - before}


def on_cpu(call: Callable[[], Any], *, has_own_code: bool) -> Message:
    """The profiler sees PyTorch's operators, so a candidate's own code is what they leave of the call."""
    with profile(activities=[ProfilerActivity.CPU]) as session:
        for name in ("warm-up", "call"):  # the first that it records takes it milliseconds
            with record_function(name):
                call()
    [whole] = [event for event in session.events() if event.name == "call"]
    kernels: dict[str, Message] = {}
    for event in whole.cpu_children:
        if not _NO_WORK.match(event.name):
            kernel = kernels.setdefault(
                event.name, {"name": event.name, "time_us": 0.0, "launches": 0, "own": False}
            )
            kernel["time_us"] += event.cpu_time_total
            kernel["launches"] += 1
    own = [{"name": "own code", "time_us": whole.self_cpu_time_total, "launches": 1, "own": True}]
    return {"kernels": [*kernels.values(), *(own if has_own_code else [])]}


def _trace(session: profile) -> list[Message]:
    with tempfile.TemporaryDirectory() as folder:
        session.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text(errors="replace"))["traceEvents"]
    return [event for event in events if "cat" in event and "args" in event]
