"""Tries a model's winners in the model: are its outputs right, and is it faster?"""

from evolve.models.verifying.outputs import require_checkable
from evolve.models.verifying.verifier import verify

__all__ = ["require_checkable", "verify"]
