"""A model's tensors: parameters, buffers and plain attributes alike."""

from collections.abc import Iterator

import torch
from torch import nn

CONSTRUCTOR_SEED = 42


def named(model: nn.Module) -> dict[str, torch.Tensor]:
    attributes = {f"{prefix}.{name}".lstrip("."): tensor for prefix, _, name, tensor in _attributes(model)}
    return {**dict(model.named_parameters()), **dict(model.named_buffers()), **attributes}


def learned(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors that training would change. A kernel may rely on the others, such as a causal mask."""
    statistics = {name: one for name, one in model.named_buffers() if name.endswith(("_mean", "_var"))}
    return {**dict(model.named_parameters()), **statistics}


def convert(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Like `model.to`, which leaves plain attributes behind."""
    model.to(device=device, dtype=dtype)
    for _, module, name, tensor in list(_attributes(model)):
        setattr(module, name, tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None))


def switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0


def copy_into(model: nn.Module, values: dict[str, torch.Tensor], by_order: list[str]) -> list[str]:
    """Copy by name; those of `by_order` that are left, by order and shape. Returns those with no place."""
    free = named(model)
    for name, value in values.items():
        if name in free and free[name].shape == value.shape:
            free.pop(name).copy_(value)
            by_order = [other for other in by_order if other != name]
    homeless = []
    for name in by_order:
        if place := next((key for key, tensor in free.items() if tensor.shape == values[name].shape), None):
            free.pop(place).copy_(values[name])
        else:
            homeless.append(name)
    return homeless


def _attributes(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                yield prefix, module, name, value
