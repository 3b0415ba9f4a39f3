"""Puts evolved kernels into a model, where it computes what they were judged for."""

from evolve.models.applying.applied import Applied, apply
from evolve.models.applying.kernel import Kernel
from evolve.models.applying.patch import Patch

__all__ = ["Applied", "Kernel", "Patch", "apply"]
