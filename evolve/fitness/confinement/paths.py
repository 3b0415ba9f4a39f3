"""Lists the files that Python, the compilers and CUDA need, which are all that a candidate may open."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SYSTEM = "/usr /bin /sbin /lib /lib32 /lib64 /opt /nix/store /proc /sys /dev/urandom /dev/random"
_IN_ETC = "ld.so.cache ld.so.conf ld.so.conf.d localtime passwd group nsswitch.conf os-release"
_IN_A_PREFIX = ("bin", "lib*", "include", "targets", "nvvm", "extras", "pyvenv.cfg", "*-linux-gnu")
_TOOLS = ("g++", "gcc", "c++", "clang", "clang++", "as", "ld", "nvcc", "ninja")


def readable() -> list[Path]:
    """Return what may be read. The home and working folders are left out, even inside a system folder."""
    wanted = {*map(Path, _SYSTEM.split()), *(Path("/etc", name) for name in _IN_ETC.split())}
    wanted |= {*_python(), *_toolchain()}
    private = {Path.home().resolve(), Path.cwd()} - {Path("/")}
    return sorted(
        {part for path in wanted if path.is_absolute() for part in _without(private, path.resolve())}
    )


def without_other_processes(readable: list[Path]) -> list[Path]:
    """Return these paths, with only this process's own folder and the machine's files of /proc."""
    kept = [path for path in Path("/proc").iterdir() if not path.name.isdigit()]
    return [*(path for path in readable if path != Path("/proc")), *kept]


def devices(*, gpu: bool) -> list[Path]:
    """Return what may be written, beside the scratch folder. /dev/shm could keep answers, so it is not."""
    found = [Path("/dev/null"), Path("/dev/zero")]
    if gpu:
        # CUDA does not start unless it can name its threads.
        found += [*Path("/dev").glob("nvidia*"), Path("/dev/dxg"), Path("/proc/self/task")]
    return found


def _python() -> Iterator[Path]:
    yield from _prefixes(sys.prefix, sys.base_prefix)
    # A folder of installed packages is needed whole. Of a project's folder, only what is in use.
    yield from (Path(entry) for entry in sys.path if any(Path(entry).glob("*.dist-info")))
    for name, module in list(sys.modules.items()):
        if "." not in name:
            yield from map(Path, vars(module).get("__path__") or [])


def _toolchain() -> Iterator[Path]:
    chosen = [word for name in ("CC", "CXX") for word in shlex.split(os.environ.get(name, ""))]
    for tool in filter(None, map(shutil.which, [*_TOOLS, *chosen])):
        yield from _prefixes(Path(tool).parent.parent, Path(tool).resolve().parent.parent)
    yield from _prefixes(*filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))))
    for name, value in os.environ.items():
        if name in ("LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH") or name.startswith("TRITON_"):
            yield from map(Path, value.split(os.pathsep))


def _prefixes(*prefixes: str | Path) -> Iterator[Path]:
    return (path for prefix in prefixes for pattern in _IN_A_PREFIX for path in Path(prefix).glob(pattern))


def _without(private: set[Path], path: Path) -> Iterator[Path]:
    """Yield a path, or its parts around the private folders in it, since Landlock has no rule to deny."""
    if not any(folder.is_relative_to(path) for folder in private):
        yield path
    elif path not in private:
        with suppress(OSError):
            for child in path.iterdir():
                if not child.is_symlink():
                    yield from _without(private, child)
