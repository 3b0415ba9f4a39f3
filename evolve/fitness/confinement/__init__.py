"""Takes from a process what a candidate must not have. It cannot be undone, and children inherit it."""

import ctypes
import os
import resource
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

from evolve.fitness.confinement import landlock, paths, renaming, seccomp
from evolve.fitness.confinement.libc import prctl, system

_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_CAP_DAC_OVERRIDE, _CAP_PERFMON = 1, 38
_LARGEST_FILE = 1 << 30
_CACHE_VARIABLES = (
    "HOME",
    "TMPDIR",
    "XDG_CACHE_HOME",
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


def protections() -> dict[str, bool]:
    """Return which kinds of confinement this machine's Linux kernel can enforce."""
    version = landlock.version()
    return {
        "files (Landlock)": version >= 1,
        "truncation of files (Landlock 3)": version >= 3,
        "signals (Landlock 6)": version >= 6,
        "network and child processes (seccomp)": seccomp.is_supported(),
    }


def move_into(folder: Path) -> None:
    """Make a folder this process's home, and the place of every cache."""
    os.chdir(folder)
    os.environ.update(dict.fromkeys(_CACHE_VARIABLES, str(folder)))
    tempfile.tempdir = None


def confine(folder: Path, readable: list[Path], *, gpu: bool, counters: bool = False) -> None:
    """Limit this process to writing in one folder and reading the given paths, with no network.

    Call it while the process has one thread, because Landlock binds only the caller and what it starts later.
    With `counters` it may still read the GPU's hardware counters, if it could before.
    """
    # That capability also opens other processes' files in /proc, and perf events. The other two close those.
    counters = counters and bool(landlock.version()) and seccomp.is_supported()
    readable = paths.without_other_processes(readable) if counters else readable
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _drop_capabilities(keep=1 << _CAP_DAC_OVERRIDE | counters << _CAP_PERFMON)
    # A limit on the address space would stop CUDA from starting. This one counts only writable memory.
    _limit(resource.RLIMIT_DATA, os.sysconf("SC_PHYS_PAGES") * resource.getpagesize() // 2 + (2 << 30))
    _limit(resource.RLIMIT_FSIZE, _LARGEST_FILE)
    _limit(resource.RLIMIT_CORE, 0)
    if landlock.version():
        landlock.restrict(readable, paths.devices(gpu=gpu), folder)
    if landlock.version() == 1:
        renaming.copy_where_renames_are_refused()
    if seccomp.is_supported():
        seccomp.restrict()


def _limit(kind: int, amount: int) -> None:
    hard = resource.getrlimit(kind)[1]
    amount = amount if hard == resource.RLIM_INFINITY else min(amount, hard)
    resource.setrlimit(kind, (amount, amount))


def _drop_capabilities(*, keep: int) -> None:
    """Drop all of root's capabilities but those in a mask.

    Containers rely on overriding file modes. Landlock still limits which files that reaches.
    """
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    system.capget(header, sets)
    low, high = sets[0] & keep, sets[3] & keep >> 32
    system.capset(header, (ctypes.c_uint32 * 6)(low, low, 0, high, high, 0))
