"""Describes all that a model's results can depend on beside its inputs, so that a change is noticed."""

import re
from typing import Any

import torch
from torch import nn

from evolve.tensors import weights

_NOT_SETTINGS = {
    *vars(nn.Module()),
    "_compiled_call_impl",
    "_as_constructed",
    "_router",
    "_graph_id",
    "_frozen",
    "_loads",
}
_SCALARS = {bool, int, float, str, type(None)}
_MAX_DEPTH = 5


def stamp(module: nn.Module, modes: list[bool], *, count_writes: bool) -> list[Any]:
    """Return a value that changes with the model's attributes and its tensors' addresses. Also fill `modes`.

    It is computed for every call, so it is kept cheap.
    """
    modes.append(module.training)
    tensors = {**module._parameters, **module._buffers}
    found = [
        id(module),
        len(module._forward_hooks),
        len(module._forward_pre_hooks),
        vars(module).get("_loads"),
    ]
    described: list[Any] = [*found, _attributes(module, tensors)]
    for tensor in tensors.values():
        if tensor is not None:
            described += (id(tensor), tensor.dtype, tensor.data_ptr(), tensor.shape, tensor.stride())
            described.append(count_writes and not tensor.is_inference() and tensor._version)
    for child in module._modules.values():
        described += stamp(child, modes, count_writes=count_writes) if child is not None else []
    return described


def count_loads(model: nn.Module) -> None:
    """Make `load_state_dict` on any layer change the stamp. Weights from inference mode count no writes."""
    for layer in model.modules():
        if "_loads" not in vars(layer):
            vars(layer)["_loads"] = 0
            layer.register_load_state_dict_post_hook(_count_load)


def _count_load(layer: nn.Module, _keys: object) -> None:
    vars(layer)["_loads"] += 1


def has_global_hooks(model: nn.Module) -> bool:
    """Return whether hooks for all modules would run inside the reference, where a kernel has no layers."""
    registry = nn.modules.module
    return bool((registry._global_forward_hooks or registry._global_forward_pre_hooks) and model._modules)


def structure(model: nn.Module) -> list[Any]:
    """Return a model's layers, whether they are hooked, and its weights' shapes. A tied one is omitted."""
    layers = [
        (
            name,
            type(layer).__name__,
            bool(layer._forward_hooks or layer._forward_pre_hooks),
            "forward" in vars(layer),
        )
        for name, layer in model.named_modules()
        if name
    ]
    return [*layers, *((name, tuple(weight.shape)) for name, weight in weights.named(model).items())]


def settings(model: nn.Module) -> dict[str, Any]:
    """Return the plain attributes of all its layers. Rates of dropout are left out, as no kernel has any."""
    return {
        f"{prefix}.{name}": value
        for prefix, layer in model.named_modules()
        for name, value in _attributes(layer, {}).items()
        if name != weights.dropout_attribute(layer)
    }


def constants(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors that are not learned. The judge never varies them, so a kernel may build them in."""
    learned = {id(tensor) for tensor in weights.learned(model).values()}
    found: dict[str, Any] = {}
    for prefix, layer in model.named_modules():
        tensors: dict[str, Any] = dict(layer._buffers)
        _attributes(layer, tensors)
        found |= {f"{prefix}.{name}".lstrip("."): tensor for name, tensor in tensors.items()}
    return {
        name: tensor
        for name, tensor in found.items()
        if tensor is not None and id(tensor) not in learned and not name.endswith("num_batches_tracked")
    }


def _attributes(module: nn.Module, tensors: dict[str, Any]) -> dict[str, Any]:
    """Return a module's plain attributes as comparable values, and add the tensors in them to `tensors`."""
    return {
        name: value if type(value) in _SCALARS else _comparable(value, name, tensors, _MAX_DEPTH)
        for name, value in vars(module).items()
        if name not in _NOT_SETTINGS
    }


def _comparable(value: Any, path: str, tensors: dict[str, Any], depth: int) -> Any:
    """Return a copy that is equal for equal values, also after the model has been copied or pickled."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        tensors[path] = value
        return "a tensor"
    if isinstance(value, list | tuple):
        items = list(enumerate(value))
    elif isinstance(value, dict):
        items = list(value.items())
    elif name := getattr(value, "__qualname__", None):
        return name
    elif hasattr(value, "tobytes"):
        return value.tobytes()
    elif not (items := list(getattr(value, "__dict__", {}).items())):
        return re.sub(r"0x[0-9a-f]+", "", repr(value))
    return [(key, _comparable(item, f"{path}[{key!r}]", tensors, depth - 1)) for key, item in items if depth]
