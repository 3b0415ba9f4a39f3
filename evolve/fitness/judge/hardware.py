"""Finds out what the device is, and measures its peak rates."""

import platform
import re
import time
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from evolve.core.errors import UsageError
from evolve.fitness.arena import synchronize
from evolve.fitness.devices import unsupported_gpus

_VECTOR_EXTENSIONS = re.compile(r"avx|amx|fma|f16c|asimd|sve|sme(?!p)|bf16|i8mm")  # smep is a protection


def choose(requested: str | None) -> torch.device:
    """Return the requested device, or the first of several. By default that is a GPU, if there is one."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device((requested or ("cuda" if gpus else "cpu")).partition(",")[0])
    if device.type == "cpu":
        return device
    if unsupported := unsupported_gpus():
        raise UsageError(unsupported)
    if (device.index or 0) >= gpus:
        found = f"{gpus} GPU(s)" if torch.version.cuda else "no GPU, because it is a CPU build"
        raise UsageError(f"the device {requested} is missing: PyTorch finds {found}")
    return torch.device("cuda", device.index or 0)


def name(device: torch.device) -> str:
    """Return the model of the GPU, or of the CPU with its number of threads."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def facts(device: torch.device) -> dict[str, str]:
    """Return what someone who writes a kernel for the device needs to know."""
    found = {
        "PyTorch": str(torch.__version__),
        "measured copy bandwidth": f"{bandwidth(device) / 1e9:,.0f} GB/s",
    }
    if device.type == "cpu":
        return found | {"vector instructions": torch.backends.cpu.get_cpu_capability()} | _cpu_facts()
    gpu: Any = torch.cuda.get_device_properties(device)
    return found | {
        "Triton": next(
            (package.version for package in metadata.distributions(name="triton")), "not installed"
        ),
        "architecture": f"sm_{gpu.major}{gpu.minor}",
        "SMs": str(gpu.multi_processor_count),
        "highest SM clock": f"{gpu.clock_rate / 1e6:.2f} GHz",
        "threads per SM": str(gpu.max_threads_per_multi_processor),
        "shared memory per block": f"{gpu.shared_memory_per_block_optin >> 10} KiB",
        "L2 cache": f"{gpu.L2_cache_size >> 20} MiB",
    }


def _cpu_facts() -> dict[str, str]:
    """Return the CPU's vector extensions and its data caches, as far as Linux tells them."""
    flags = re.search(r"^(?:flags|Features)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    extensions = filter(_VECTOR_EXTENSIONS.match, flags[1].split() if flags else [])
    caches = []
    for size in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")):
        level, kind = (size.with_name(name).read_text().strip() for name in ("level", "type"))
        if kind != "Instruction":
            caches.append(f"L{level} {size.read_text().strip()}")
    found = {"instruction sets": " ".join(extensions), "caches": ", ".join(caches)}
    return {name: value for name, value in found.items() if value}


def free_bytes(device: torch.device) -> int:
    """Return how much of the device's memory is available."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available = re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    return int(available[1]) << 10 if available else 0


def forget_rates() -> None:
    """Make `bandwidth` and `flop_rate` measure again."""
    bandwidth.cache_clear()
    flop_rate.cache_clear()


@cache
def bandwidth(device: torch.device) -> float:
    """Measure the bytes read plus the bytes written per second, in a large copy."""
    source = torch.ones(1 << (27 if device.type == "cuda" else 24), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _fastest(lambda: target.copy_(source), device)


@cache
def flop_rate(device: torch.device, dtype: torch.dtype, *, tf32: bool) -> float:
    """Measure the FLOP/s of a large matmul. `tf32` says whether float32 operands may be rounded to it."""
    size = 4096 if device.type == "cuda" else 512
    matrix = torch.randn(size, size, device=device, generator=torch.Generator(device)).to(dtype)
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = tf32
    try:
        return 2 * size**3 / _fastest(lambda: matrix @ matrix, device)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _fastest(work: Callable[[], object], device: torch.device) -> float:
    """Return the least seconds for one call, timed in bursts so that launching hardly counts."""
    burst, seconds = 10 if device.type == "cuda" else 1, []
    for _ in range(5):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(burst):
            work()
        synchronize(device)
        seconds.append((time.perf_counter() - start) / burst)
    return min(seconds)
