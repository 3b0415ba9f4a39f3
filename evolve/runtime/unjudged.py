"""Handles a call of an exported function whose arguments the problem never had, such as another `eps`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from evolve.runtime.bundle import OVERLAPPING
from evolve.runtime.guards import plain_tensors
from evolve.runtime.model import GuardedModel, is_transformed
from evolve.tensors import trees

_REASON = "these arguments were not judged"


def non_default_arguments(**values: tuple[Any, Any]) -> dict[str, Any]:
    """Return the arguments that are not at their defaults. Each is given as its value and its default."""
    return {
        name: value
        for name, (value, default) in values.items()
        if not (value is default or (type(value) is type(default) and value == default))
    }


def call_unjudged(
    model: GuardedModel,
    inputs: Sequence[Any],
    extras: dict[str, Any],
    seed: Callable[[], Any],
    reference: Callable[..., Any] | None,
) -> Any:
    """Call the user's own function; or the reference, if gradients are needed or arguments overlap.

    `inputs` are the arguments that the problem has, and `extras` the others. `reference` is bound to the
    inputs. If it is needed but does not take the extras, this raises rather than return a wrong result.
    """
    bundle = model._bundle
    if bundle.overwrites and torch.compiler.is_compiling():  # a traced tensor has no address to compare
        return torch.compiler.disable(call_unjudged)(model, inputs, extras, seed, reference)
    written = bundle.written(inputs)
    needs_gradients = model._needs_gradients([inputs, extras])
    obstacle = "the call is traced or transformed" if is_transformed() else None
    if written and bundle.overlaps(inputs, plain_tensors(extras)):
        obstacle = OVERLAPPING
    if obstacle or needs_gradients:
        if reference and extras.keys() <= inspect.signature(reference).parameters.keys():
            bundle.count("reference", _REASON)
            return reference(**extras)
        if obstacle:
            raise RuntimeError(f"{obstacle}, and the reference does not take these arguments")
    bundle.count("seed", _REASON)
    result = seed()
    torch.autograd.graph.increment_version(written)  # or autograd would trust values that it has saved
    floats = [tensor for tensor in trees.tensor_list([result, written]) if tensor.is_floating_point()]
    if needs_gradients and floats and not any(tensor.requires_grad for tensor in floats):
        raise RuntimeError(
            "gradients are needed, but your function has no backward pass, and the reference does not take "
            "these arguments; use torch.no_grad()"
        )
    return result
