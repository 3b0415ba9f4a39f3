"""How PyTorch's functions are spelt in a program."""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import torch
from torch.nn import functional

_SPACES: dict[str, Any] = {
    "Tensor": torch.Tensor,
    "F": functional,
    "torch": torch,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.fft": torch.fft,
}


def name_of(function: Callable[..., Any]) -> str | None:
    """Such as `F.linear` or `Tensor.add`; for a property, `Tensor.T.__get__`. None if it is not PyTorch's."""
    if getattr(function, "__name__", "") == "__get__":
        owner = function.__self__  # type: ignore[attr-defined]
        return f"Tensor.{getattr(owner, 'fget', owner).__name__}.__get__"
    return _table().get(function)


def function_named(name: str) -> Any:
    first, *rest = name.split(".")
    return reduce(getattr, rest, _SPACES[first])


def short(name: str) -> str:
    return name.removesuffix(".__get__").rpartition(".")[2].strip("_")


@cache
def _table() -> dict[Any, str]:
    members = [
        (function, space, name)
        for space, holder in _SPACES.items()
        for name in dir(holder)
        if callable(function := getattr(holder, name) if holder is torch.Tensor else vars(holder).get(name))
        and hasattr(function, "__name__")
    ]
    table: dict[Any, str] = {}
    for function, space, name in sorted(members, key=lambda one: one[0].__name__ != one[2]):  # aliases last
        table.setdefault(function, f"{space}.{name}")
    return table
