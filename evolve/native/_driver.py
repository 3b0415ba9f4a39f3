"""Calls into the CUDA driver."""

from typing import Any


def driver() -> Any:
    """Return the driver's bindings, which are imported on first use."""
    from cuda.bindings import driver as bindings

    return bindings


def call(function: str, *arguments: object) -> Any:
    """Return a driver function's result, or raise its error."""
    status, *results = getattr(driver(), function)(*arguments)
    if status != driver().CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None
