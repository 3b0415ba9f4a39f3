"""Compiles CUDA C++ with NVRTC, which comes with PyTorch and is ten times faster, or else with nvcc."""

import os
import shutil
import subprocess
import tempfile
from functools import cache
from importlib import util
from pathlib import Path

from evolve.native._toolchain import BuildError

_FLAGS = ("-std=c++17", "-lineinfo")
# NVRTC has no C library. These definitions replace the headers that kernels include out of habit.
_PRELUDE = """
typedef signed char int8_t; typedef unsigned char uint8_t; typedef short int16_t;
typedef unsigned short uint16_t; typedef int int32_t; typedef unsigned uint32_t;
typedef long long int64_t; typedef unsigned long long uint64_t; typedef uint64_t uintptr_t;
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define FLT_MAX 3.402823466e+38F
#define FLT_MIN 1.175494351e-38F
#define FLT_EPSILON 1.192092896e-07F
#line 1 "kernel.cu"
"""
_REPLACED_HEADERS = b"stdint.h cstdint math.h cmath float.h cfloat stdlib.h stdio.h".split()


@cache
def nvrtc_version() -> str | None:
    """Return NVRTC's version, or None if it is not installed."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        return None
    return f"{major}.{minor}"


def nvcc() -> str | None:
    """Return nvcc's path, or None if it is not installed."""
    return find_tool("nvcc")


def find_tool(name: str) -> str | None:
    """Return the path of a CUDA tool, from the PATH or from the toolkit."""
    return shutil.which(name) or shutil.which(name, path=_toolkit() / "bin")


def _toolkit() -> Path:
    return Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")


def require_compiler() -> None:
    """Raise BuildError if neither NVRTC nor nvcc is installed."""
    if not nvcc() and not nvrtc_version():
        raise BuildError("no CUDA compiler: install a CUDA build of PyTorch, which brings NVRTC, or nvcc")


def compile_cubin(source: str, architecture: str, options: list[str]) -> tuple[bytes, str]:
    """Return the machine code and the compiler's log."""
    require_compiler()
    if nvrtc_version():
        try:
            return _with_nvrtc(source, architecture, options)
        except BuildError as error:
            # NVRTC lacks the host's standard library, so only errors about that are worth trying nvcc.
            if not nvcc() or not any(sign in str(error) for sign in ("open source file", "std::", '"std"')):
                raise
    return _with_nvcc(source, architecture, options)


def _with_nvrtc(source: str, architecture: str, options: list[str]) -> tuple[bytes, str]:
    from cuda.bindings import nvrtc

    text = (_PRELUDE + source).encode()
    _, program = nvrtc.nvrtcCreateProgram(
        text, b"kernel.cu", len(_REPLACED_HEADERS), [b"\n"] * len(_REPLACED_HEADERS), _REPLACED_HEADERS
    )
    try:
        flags = [f"-arch=sm_{architecture}", *_FLAGS, "-default-device", *options, *_includes()]
        [status] = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        buffer = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, buffer)
        log = buffer.decode(errors="replace").strip("\0\n")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BuildError(log)
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _includes() -> list[str]:
    """Return the flags for the headers of NVIDIA's wheels and the toolkit's, those beside NVRTC first."""
    wheels = util.find_spec("nvidia")
    roots = [Path(path) for path in wheels.submodule_search_locations or []] if wheels else []
    folders = [folder for root in roots for folder in sorted(root.glob("cu*/include"))]
    has_nvrtc = any((folder / "nvrtc.h").exists() for folder in folders)
    folders.insert(len(folders) if has_nvrtc else 0, _toolkit() / "include")
    return [f"-I{path}" for folder in folders for path in (folder, folder / "cccl") if path.is_dir()]


def _with_nvcc(source: str, architecture: str, options: list[str]) -> tuple[bytes, str]:
    target = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    command = [str(nvcc()), "-cubin", *_FLAGS, "-include", "cstdint", target, *options, "kernel.cu"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source)
        build = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        log = (build.stderr + build.stdout).strip()
        if build.returncode:
            raise BuildError(log)
        return Path(folder, "kernel.cubin").read_bytes(), log
