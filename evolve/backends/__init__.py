"""The kernel languages, one file each.

To add one, subclass `Backend` in a new file, list it in `_LANGUAGES`, and write its part of the prompt as
`mutators/prompts/parts/NAME.md`.
"""

from evolve.backends.base import Backend, LaunchedKernel, WithoutDevice
from evolve.backends.cpp import CppBackend
from evolve.backends.cuda import CudaBackend
from evolve.backends.pytorch import OtherBackend, PyTorchBackend
from evolve.backends.triton import TritonBackend
from evolve.core.records import DeviceKind
from evolve.core.source import usage_of

__all__ = [
    "BACKENDS",
    "DEVICE_BACKENDS",
    "Backend",
    "LaunchedKernel",
    "WithoutDevice",
    "backend_of",
    "is_usable_on_island",
]

# A file that mixes languages belongs to the first one here that recognises it.
_LANGUAGES = (CudaBackend(), TritonBackend(), CppBackend())
BACKENDS: dict[str, Backend] = {  # the last two take whatever no language has recognised
    backend.name: backend for backend in (*_LANGUAGES, OtherBackend(), PyTorchBackend())
}

# The names of the languages that can be asked for on each device, with the default first.
DEVICE_BACKENDS: dict[DeviceKind, list[str]] = {"cuda": [], "cpu": []}
for _backend in sorted(BACKENDS.values(), key=lambda backend: not backend.is_default):
    if _backend.device:
        DEVICE_BACKENDS[_backend.device].append(_backend.name)


def backend_of(source: str) -> Backend:
    """Return the language that a candidate's kernels are written in."""
    usage = usage_of(source)
    return next(backend for backend in BACKENDS.values() if backend.recognises(usage))


def is_usable_on_island(written_in: str, island_backend: str | None) -> bool:
    """Return whether an island takes a seed or migrant. One that names a language takes no rival language."""
    return island_backend in (None, written_in) or BACKENDS[written_in].device is None
