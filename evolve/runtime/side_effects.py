"""Detects what a reference may do and no kernel does: draw random numbers, or update the model's state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from evolve.runtime import state
from evolve.tensors import weights
from evolve.tensors.seeding import generator_states

RANDOM = "the reference draws random numbers, as for dropout, and the kernel was judged without"
STATEFUL = "the reference updates the model's state, as batch norm does in train mode"


def of_layers(model: nn.Module, *, frozen: bool) -> str | None:
    """Return the side effect that PyTorch's own layers have in their present modes, if any."""
    for layer in model.modules():
        rate = weights.dropout_attribute(layer)
        if layer.training and rate and getattr(layer, rate):
            return RANDOM
        if layer.training and not frozen and getattr(layer, "track_running_stats", False):
            return STATEFUL
    return None


def observe(
    call: Callable[[], Any], model: nn.Module, device: torch.device, *, frozen: bool
) -> tuple[Any, str | None]:
    """Run the reference, and return its result and its side effect. With none, the model is as it was."""
    attributes = [(layer, dict(vars(layer))) for layer in model.modules()]
    tensors = dict(model.named_buffers()) | state.constants(model)
    values, generators = {name: tensor.clone() for name, tensor in tensors.items()}, generator_states(device)
    result = call()
    if not all(map(torch.equal, generators, generator_states(device))):
        return result, RANDOM
    now = dict(model.named_buffers()) | state.constants(model)
    changed = [name for name in values if name not in now or not torch.equal(now[name], values[name])]
    if changed and not frozen:
        return result, STATEFUL
    for name in changed:
        tensors[name].copy_(values[name])
    for layer, saved in attributes:  # what it has cached there would count as a changed setting
        vars(layer).clear()
        vars(layer).update(saved)
    return result, None
