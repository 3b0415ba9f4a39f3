"""Candidates in none of the supported kernel languages. They are judged and can be parents on any island."""

import sys

from evolve.backends.base import Backend
from evolve.core.source import SourceUsage

_WITHOUT_KERNELS = {"einops", "evolve", "numpy", "torch", *sys.stdlib_module_names}


class OtherBackend(Backend):
    """A file that imports some other package: an unknown kernel language, or a vendor's kernels."""

    name = "other"

    def recognises(self, usage: SourceUsage) -> bool:
        return not usage.packages <= _WITHOUT_KERNELS


class PyTorchBackend(Backend):
    """A file of PyTorch's operators alone."""

    name = "torch"
    has_own_code = False

    def recognises(self, usage: SourceUsage) -> bool:
        return True
