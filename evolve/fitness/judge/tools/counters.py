"""Reads a handful of hardware counters with Nsight Compute. Like a profile, they are advice."""

import csv
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path

from evolve.core.records import KernelCounters
from evolve.fitness.judge.failures import NoResult, without_paths
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.fitness.judge.tools import hot_lines
from evolve.fitness.judge.tools.watching import watch
from evolve.fitness.worker_protocol import SourceLine, WatchedJob
from evolve.native._cubin import find_tool

_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
_UNITS = {
    "DRAM": f"gpu__dram_throughput{_OF_PEAK}",
    "L2": f"lts__throughput{_OF_PEAK}",
    "L1 and shared memory": f"l1tex__throughput{_OF_PEAK}",
    "tensor cores": f"sm__pipe_tensor_cycles_active{_OF_PEAK}",
    "instruction issue": f"sm__issue_active{_OF_PEAK}",
}
_STALLS = {
    reason: f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio"
    for reason in (
        *("long_scoreboard", "short_scoreboard", "barrier", "membar", "wait", "no_instruction", "sleeping"),
        *("math_pipe_throttle", "mio_throttle", "lg_throttle", "not_selected", "selected"),
    )
}
_LIMITS = {
    "registers": "launch__occupancy_limit_registers",
    "shared memory": "launch__occupancy_limit_shared_mem",
    "threads": "launch__occupancy_limit_warps",
}
_OTHERS = {
    "time": "gpu__time_duration.sum",
    "read": "dram__bytes_read.sum",
    "active": f"sm__cycles_active{_OF_PEAK}",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "blocks": "launch__grid_size",
    "conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "latency": "smsp__average_warp_latency_per_inst_issued.ratio",
}
_AS_TABLE = ("--csv", "--page=raw", "--print-units=base", "--print-metric-instances=details")
_MOST_LAUNCHES = 12
_KERNELS_KEPT = 3
_SECONDS = 60
_FORBIDDEN = "ERR_NVGPUCTRPERM"
KernelLines = Mapping[str, list[SourceLine]]  # by the kernel's name


class CounterReader:
    """Profiles kernels on one GPU. Once the machine has refused that, it is not tried again."""

    def __init__(self, lock: DeviceLock) -> None:
        self._lock = lock
        self._tool = find_tool("ncu")
        self._obstacle = None if self._tool else "Nsight Compute is not installed"

    @property
    def is_available(self) -> bool:
        """Whether nothing is known to stop it."""
        return self._obstacle is None

    def read(self, job: WatchedJob, lines: KernelLines) -> tuple[KernelCounters, ...]:
        """Return the counters of a call's longest kernels, or raise NoResult with the reason."""
        if self._obstacle or not self._tool:
            raise NoResult(self._obstacle)
        metrics = [*_UNITS.values(), *_STALLS.values(), *_LIMITS.values(), *_OTHERS.values()]
        with tempfile.TemporaryDirectory(dir=Path(job.folder).parent) as folder:
            report = Path(folder, "report.ncu-rep")
            options = {
                "--metrics": ",".join([*metrics, *hot_lines.METRICS]),
                "--clock-control": "none",  # by default it would lock the clocks, for every user of the GPU
                "--profile-from-start": "off",
                "--launch-count": str(1 + _MOST_LAUNCHES),
                "--export": str(report),
            }
            status, log = watch([self._tool, *chain(*options.items())], job, self._lock, seconds=_SECONDS)
            command = [self._tool, "--import", str(report), *_AS_TABLE]
            table = subprocess.run(
                command, capture_output=True, text=True, env=os.environ | {"HOME": folder}
            ).stdout
        if kernels := parse(table, job.source, lines):
            return kernels
        if _FORBIDDEN in log:
            self._obstacle = "this machine forbids reading the GPU's counters"
        error = re.search(r"==ERROR== (.*)", log)
        why = without_paths(error[1])[:200] if error else f"exit status {status}"
        raise NoResult(self._obstacle or f"Nsight Compute could not run it: {why}")


def parse(table: str, source: str, lines: KernelLines) -> tuple[KernelCounters, ...]:
    """Return the longest kernels in the tool's table, after its line of units and our own first kernel."""
    csv.field_size_limit(max(len(table), csv.field_size_limit()))  # one cell lists every instruction
    rows = list(csv.DictReader(line for line in table.splitlines() if line.startswith('"')))[2:]
    kernels = []
    for row in rows:
        with suppress(KeyError, ValueError):  # a launch that could not be profiled has no numbers
            kernels.append(_counters(row, source, lines))
    return tuple(sorted(kernels, key=lambda kernel: -kernel.time_us)[:_KERNELS_KEPT])


def _counters(row: dict[str, str], source: str, lines: KernelLines) -> KernelCounters:
    def numbers(metrics: dict[str, str]) -> dict[str, float]:
        """Return the values of those metrics that this GPU has."""
        texts = {name: (row.get(metric) or "").replace(",", "") for name, metric in metrics.items()}
        return {name: float(text.split()[0]) for name, text in texts.items() if text[:1].isdigit()}

    limits, others, name = numbers(_LIMITS), numbers(_OTHERS), row["Kernel Name"].partition("(")[0]
    stalls = sorted(numbers(_STALLS).items(), key=lambda stall: -stall[1])
    limit = min(limits, key=limits.__getitem__)
    return KernelCounters(
        name=name[:100] if name in source else "a library's kernel",
        time_us=others["time"] / 1e3,
        utilisation={unit: round(share / 100, 3) for unit, share in numbers(_UNITS).items()},
        dram_read_bytes=int(others["read"]),
        active_share=others["active"] / 100,
        blocks=int(others["blocks"]),
        occupancy=others["occupancy"] / 100,
        blocks_per_sm=int(limits[limit]),
        limited_by=limit,
        stalls={reason: round(cycles / (others["latency"] or 1), 3) for reason, cycles in stalls[:3]},
        bank_conflicts=others.get("conflicts", 0) / (others.get("wavefronts") or 1),
        hot_lines=hot_lines.find(row, lines.get(name, []), source),
    )
