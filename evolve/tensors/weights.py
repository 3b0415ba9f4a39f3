"""Finds, converts and copies a model's tensors: parameters, buffers and plain attributes alike."""

from collections.abc import Iterator

import torch
from torch import nn

from evolve.tensors.spec import is_float8

CONSTRUCTOR_SEED = 42


def named(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return all of a model's tensors by name."""
    attributes = {f"{prefix}.{name}".lstrip("."): tensor for prefix, _, name, tensor in _attributes(model)}
    return {**dict(model.named_parameters()), **dict(model.named_buffers()), **attributes}


def learned(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors that training would change. A kernel may rely on the others, such as a mask."""
    statistics = {name: buffer for name, buffer in model.named_buffers() if name.endswith(("_mean", "_var"))}
    return {**dict(model.named_parameters()), **statistics}


def convert(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Do what `model.to` does, also to the plain attributes that it leaves behind. See `converted`."""
    if any(is_float8(tensor.dtype) for tensor in named(model).values()):
        model._apply(lambda tensor: converted(tensor, device, dtype))
    else:
        model.to(device=device, dtype=dtype)
    for _, module, name, tensor in list(_attributes(model)):
        setattr(module, name, converted(tensor, device, dtype))


def converted(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None) -> torch.Tensor:
    """Return a tensor on a device, and in a dtype if it has floats. 8-bit ones only ever become float64."""
    is_quantised = is_float8(tensor.dtype) and dtype != torch.float64
    return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() and not is_quantised else None)


def dropout_attribute(layer: nn.Module) -> str | None:
    """Return the name of the attribute that holds a layer's rate of dropout, if it has one."""
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return "p"
    return "dropout" if isinstance(layer, (nn.MultiheadAttention, nn.RNNBase)) else None


def switch_off_dropout(model: nn.Module) -> None:
    """Set the dropout rate of every layer to 0."""
    for layer in model.modules():
        if rate := dropout_attribute(layer):
            setattr(layer, rate, 0.0)


def match_tensors(
    model: nn.Module, values: dict[str, torch.Tensor], by_order: list[str]
) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Return the model's tensor for each value, and the names among `by_order` that have none.

    They are matched by name, and those of `by_order` that are left by order and shape.
    """
    free = named(model)
    found = {
        name: free.pop(name) for name in values if name in free and free[name].shape == values[name].shape
    }
    for name in (name for name in by_order if name not in found):
        if place := next((key for key, tensor in free.items() if tensor.shape == values[name].shape), None):
            found[name] = free.pop(place)
    return found, [name for name in by_order if name not in found]


def copy_into(model: nn.Module, values: dict[str, torch.Tensor], by_order: list[str]) -> list[str]:
    """Copy values into the tensors that `match_tensors` matches them to. Return the names left unmatched."""
    found, unmatched = match_tensors(model, values, by_order)
    for name, place in found.items():
        place.copy_(values[name])
    return unmatched


def _attributes(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                yield prefix, module, name, value
