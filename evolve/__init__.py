"""Evolve GPU kernels with an LLM, judged by measured runtime and correctness.

The names in `__all__`, with `evolve.native`, are the public interface. Every other module is private.
"""

from typing import TYPE_CHECKING, Any

from evolve.core.errors import UsageError

if TYPE_CHECKING:
    from evolve.api import Campaign, check, run
    from evolve.models.applying import apply
    from evolve.problems.recording.recorder import record

__all__ = ["Campaign", "UsageError", "apply", "check", "record", "run"]


def __getattr__(name: str) -> Any:
    # Kernels import evolve.native, and should not load the whole framework for it.
    if name == "record":
        from evolve.problems.recording.recorder import record

        return record
    if name == "apply":
        from evolve.models.applying import apply

        return apply
    if name in __all__:
        from evolve import api

        return getattr(api, name)
    raise AttributeError(f"module 'evolve' has no attribute '{name}'")
