"""Checks a device's name and its compilers. Importing this does not import PyTorch."""

import re

from evolve.backends import BACKENDS
from evolve.core.errors import UsageError
from evolve.core.records import DeviceKind


def require_device_name(device: str | None) -> None:
    """Raise UsageError unless this is a valid value of --device."""
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d{1,4}(,\d{1,4})*)?", device):
        raise UsageError(f"unknown device '{device}'; choose cpu, cuda or cuda:N, or several as in cuda:0,1")


def is_other_kind(device: str | None, kind: DeviceKind) -> bool:
    """Return whether a name is of the other kind of device. `require_device_name` refuses unknown ones."""
    return (device or "").partition(":")[0] in {"cpu", "cuda"} - {kind}


def require_compiler(backend: str, device: DeviceKind) -> None:
    """Raise UsageError if this machine cannot build a language, so that no kernel is blamed for it."""
    if message := BACKENDS[backend].missing_tool(device):
        raise UsageError(message)


def unsupported_gpus() -> str | None:
    """Return why this build of PyTorch cannot be used on GPUs, if it is for another vendor's."""
    import torch

    if torch.version.hip:
        return "PyTorch is a ROCm build, and only NVIDIA's GPUs are supported; for the CPU, add --device cpu"
    return None
