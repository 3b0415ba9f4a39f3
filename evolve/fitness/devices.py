"""What can be told of a device, and of its compilers, with no PyTorch."""

import os
import re
import shutil

from evolve.errors import UsageError
from evolve.native import _cubin
from evolve.native._toolchain import BuildError, cpp_compiler
from evolve.records import Backend, DeviceKind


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
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if backend == "triton" and device == "cuda" and not any(map(shutil.which, compilers)):
        raise UsageError("no C compiler, which Triton needs for its launchers; install gcc, or set CC")
