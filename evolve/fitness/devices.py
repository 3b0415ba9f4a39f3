"""Checks a device's name and its compilers. Importing this does not import PyTorch."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from evolve.core.errors import UsageError
from evolve.core.records import Backend, DeviceKind
from evolve.native import _cubin
from evolve.native._toolchain import BuildError, cpp_compiler


def require_device_name(device: str | None) -> None:
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d{1,4}(,\d{1,4})*)?", device):
        raise UsageError(f"unknown device '{device}'; choose cpu, cuda or cuda:N, or several as in cuda:0,1")


def is_other_kind(device: str | None, kind: DeviceKind) -> bool:
    """A name that is no device at all is left to `require_device_name`."""
    return (device or "").partition(":")[0] in {"cpu", "cuda"} - {kind}


def require_compiler(backend: Backend, device: DeviceKind) -> None:
    """A missing compiler is the machine's fault, and must not be held against a kernel."""
    try:
        if backend == "cpp":
            cpp_compiler()
        elif backend == "cuda":
            _cubin.require_compiler()
    except BuildError as error:
        raise UsageError(str(error)) from None
    if backend == "triton" and device == "cuda" and (lack := lack_for_triton()):
        raise UsageError(lack)


def lack_for_triton() -> str | None:
    """Return what is missing for Triton to build its launchers, if anything is."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "no C compiler, which Triton needs for its launchers; install gcc, or set CC"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        package = f"python3.{sys.version_info.minor}-dev"
        return f"no Python.h, which Triton needs for its launchers; install it (on Ubuntu, {package})"
    return None


def unsupported_gpus() -> str | None:
    """Return why this build of PyTorch cannot be used on GPUs, if it is for another vendor's."""
    import torch

    if torch.version.hip:
        return "PyTorch is a ROCm build, and only NVIDIA's GPUs are supported; for the CPU, add --device cpu"
    return None
