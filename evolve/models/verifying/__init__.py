"""Tries a model's winners in the model, to check that its outputs stay right and that it gets faster."""

from evolve.models.verifying.outputs import require_checkable
from evolve.models.verifying.verifier import verify

__all__ = ["require_checkable", "verify"]
