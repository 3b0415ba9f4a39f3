"""Takes a call's arguments or results apart, into tensors and all the rest."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch

from evolve.models.manifest import Layout
from evolve.runtime.guards import PLAIN_TENSORS
from evolve.tensors.spec import misalignment

TENSOR = "<tensor>"
_LIST, _DICT = "<list>", "<dict>"
_CONSTANTS = (bool, int, float, str, torch.dtype, torch.device)


class Opaque(Exception):
    """A call holds or does something that a program cannot, such as a cache or a branch on values."""


def take_apart(value: Any, tensors: list[torch.Tensor], plain: tuple[type, ...] = PLAIN_TENSORS) -> Any:
    """Adds its tensors to the list, and returns the rest as a hashable outline."""
    kind = type(value)
    if kind in plain and value.layout is torch.strided and not value.is_nested:
        tensors.append(value)
        return TENSOR
    if value is None or kind in _CONSTANTS:
        return value
    if kind is tuple or kind is torch.Size:
        return tuple([take_apart(one, tensors, plain) for one in value])
    if kind is list:
        return (_LIST, *[take_apart(one, tensors, plain) for one in value])
    if kind is dict:
        return (_DICT, *[(key, take_apart(one, tensors, plain)) for key, one in value.items()])
    raise Opaque


def put_together(outline: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if type(outline) is not tuple:
        return next(tensors) if outline == TENSOR else outline
    if outline[:1] == (_DICT,):
        return {key: put_together(one, tensors) for key, one in outline[1:]}
    if outline[:1] == (_LIST,):
        return [put_together(one, tensors) for one in outline[1:]]
    return tuple([put_together(one, tensors) for one in outline])


def layout_of(tensor: torch.Tensor) -> Layout:
    """The stride of a dimension of size 1 means nothing, so it is given a usual one."""
    shape = tuple(tensor.shape)
    usual = contiguous_strides(shape)
    strides = tuple(usual[at] if shape[at] == 1 else one for at, one in enumerate(tensor.stride()))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Layout(dtype, shape, strides, misalignment(tensor) // tensor.itemsize)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[at + 1 :]) for at in range(len(shape)))


def span(layout: Layout) -> int:
    """The elements from its first to its last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))


def empty(layout: Layout, device: torch.device) -> torch.Tensor:
    memory = torch.empty(layout.lead + span(layout), dtype=getattr(torch, layout.dtype), device=device)
    return memory.as_strided(layout.shape, layout.strides, layout.lead)
