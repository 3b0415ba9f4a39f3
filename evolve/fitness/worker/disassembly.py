"""Counts the instructions in a candidate's machine code. Like a profile, this is advice and ranks nothing."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable
from importlib import util
from pathlib import Path
from typing import Any

from evolve.backends import BACKENDS, LaunchedKernel
from evolve.core.diagnosis import describe_instructions
from evolve.native import _cubin

_CALLS = 3  # the first ones may autotune, or pack weights
_SASS_LINE = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?(?!NOP)([A-Z][\w.]*)", re.MULTILINE)
_RESOURCES = re.compile(r"Function (\w+):\s+REG:(\d+) STACK:(\d+)")
_SASS_KINDS = {
    "wide loads": r"LDG?\..*\b(128|256)\b",
    "narrow loads": r"LDG?\.(?!.*\b(128|256)\b)",
    "wide stores": r"STG?\..*\b(128|256)\b",
    "tensor cores": r"[A-Z]+MMA\b",
    "warpgroup products": r"([A-Z]GMMA|UTC[A-Z]+MMA)\b",
    "async copies": r"(LDGSTS|UTMA(LDG|STG|REDG)|UBLK(CP|RED))\b",
    "TMA copies": r"(UTMA(LDG|STG|REDG)|UBLK(CP|RED))\b",
    "shared memory": r"(LDSM?|STSM?|ATOMS)\b",
    "local memory": r"(LDL|STL)\b",
    "shuffles": r"(SHFL|REDUX)\b",
    "barriers": r"(BAR|SYNCS)\b",
    "atomics": r"(ATOM[GS]?|REDG?|UTMAREDG|UBLKRED)\b",
    "special functions": r"MUFU\b",
}
_CPU_LINE = re.compile(r"^\s*[0-9a-f]+:\t(?!nop|cs nop|data16|xchg +%ax)(.+)", re.MULTILINE)
_CPU_KINDS = {  # x86-64, then ARM64
    "wide loads": r"(?!v?p?broadcast)\w+\s.*\).*%[yz]mm|ld\w+\s+(q\d|\{)",
    "vector arithmetic": r"v?(add|sub|mul|div|max|min|sqrt|fn?m(add|sub)\d+)p[sd]\b|v?p(add|mul|madd)"
    r"|f?(add|sub|mul|div|ml[as]|max|min)\w*\s+[vz]\d",
    "fused multiply-adds": r"vfn?m(add|sub)|fml[as]|fn?m(add|sub)",
    "tensor cores": r"tdp|fmopa",
    "prefetches": r"prefetch|prfm",
}
INSTRUCTION_KINDS = {"in all", *_SASS_KINDS, *_CPU_KINDS}


def on_gpu(call: Callable[[], Any], folder: Path) -> dict[str, int]:
    """Count the instructions of the kernels that a warm call launches."""
    if kernels := launched(call):
        return in_cubins({kernel.name: kernel.cubin for kernel in kernels}, folder)
    # PyTorch's `load_inline` launches from C++. Triton's helpers are libraries too, with no GPU code.
    listings = [listing(cuda_tool("cuobjdump"), "-sass", path, may_fail=True) for path in _libraries(folder)]
    return _count(_SASS_LINE.findall("\n".join(listings)), _SASS_KINDS)


def in_cubins(images: dict[str, bytes], scratch: Path) -> dict[str, int]:
    """Count the instructions of kernels. `images` holds each one's name, with the cubin that it is in."""
    instructions = []
    for name, image in images.items():
        (path := scratch / "launched.cubin").write_bytes(image)
        instructions += _SASS_LINE.findall(listing(cuda_tool("cuobjdump"), "-sass", "-fun", name, str(path)))
    return _count(instructions, _SASS_KINDS)


def summarise(cubin: bytes, scratch: Path) -> list[str]:
    """Return a line for each kernel in a cubin, with its resources and its instructions."""
    (path := scratch / "built.cubin").write_bytes(cubin)
    lines, resources = [], listing(cuda_tool("cuobjdump"), "-res-usage", str(path))
    for name, registers, stack in _RESOURCES.findall(resources):
        mix = describe_instructions(in_cubins({name: cubin}, scratch))
        lines.append(f"`{name}`: {registers} registers, {stack} bytes of local memory; {mix}")
    return lines


def on_cpu(call: Callable[[], Any], folder: Path) -> dict[str, int]:
    """Count the instructions of every library that the candidate has built."""
    call()
    if not (tool := shutil.which("objdump")):
        raise FileNotFoundError("objdump is missing; install binutils")
    listings = [listing(tool, "-d", "--no-show-raw-insn", "-j", ".text", path) for path in _libraries(folder)]
    return _count(_CPU_LINE.findall("\n".join(listings)), _CPU_KINDS)


def launched(call: Callable[[], Any]) -> list[LaunchedKernel]:
    """Return each kernel that a warm call launches, or that its CUDA graph captured."""
    latest: list[LaunchedKernel] = []
    for backend in BACKENDS.values():
        backend.watch_launches(latest.append)
    found: list[LaunchedKernel] = []
    for _ in range(_CALLS):
        latest.clear()
        call()
        found = list(dict.fromkeys(latest)) or found
    return found


def _libraries(folder: Path) -> list[str]:
    mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    return sorted(path for path in mapped if path.endswith(".so") and Path(path).is_relative_to(folder))


def cuda_tool(name: str) -> str:
    """Return the path of one of the toolkit's programs, or else of the copy that comes with Triton."""
    triton = util.find_spec("triton")
    beside = Path(triton.origin).parent / "backends/nvidia/bin" if triton and triton.origin else ""
    if found := _cubin.find_tool(name) or shutil.which(name, path=beside):
        return found
    raise FileNotFoundError(f"{name} is missing; install Triton or the CUDA toolkit")


def listing(tool: str, *arguments: str, may_fail: bool = False) -> str:
    """Return what a disassembler prints."""
    variables = {**os.environ, "PATH": str(Path(tool).parent)}  # cuobjdump runs the nvdisasm beside it
    done = subprocess.run([tool, *arguments], capture_output=True, text=True, errors="replace", env=variables)
    if done.returncode and not may_fail:
        raise RuntimeError(f"{Path(tool).name} failed: {done.stderr.strip()}")
    return done.stdout


def _count(instructions: list[str], kinds: dict[str, str]) -> dict[str, int]:
    counts = {kind: sum(bool(re.match(form, line)) for line in instructions) for kind, form in kinds.items()}
    return {"in all": len(instructions), **counts}
