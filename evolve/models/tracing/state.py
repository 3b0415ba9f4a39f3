"""What a module holds beside its tensors' values, which its program may depend on or change."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

_GLOBAL_HOOKS = (_global_forward_hooks, _global_forward_pre_hooks)
_WATCHED = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_UNWATCHED = vars(nn.Module()).keys() - _WATCHED
_LONGEST = 256  # of a container whose items are watched; a vocabulary is no setting


class Snapshot:
    """Of a module and its parts: their attributes, and what their containers and plain objects hold."""

    def __init__(self, module: nn.Module | None) -> None:
        self._tables: list[Any] = []
        for part in () if module is None else module.modules():
            held = (_table(value) for name, value in vars(part).items() if name not in _UNWATCHED)
            self._tables += [vars(part), *(one for one in held if one is not None)]
        self._tables += [] if module is None else _GLOBAL_HOOKS
        self._copies = [one.copy() for one in self._tables]

    def has_changed(self) -> bool:
        """Asked at every call, so it compares by equality, which is quick where nothing was replaced."""
        try:
            return self._tables != self._copies
        except Exception:  # noqa: BLE001 - two tensors, say, were compared, so one has been replaced
            return True

    def has_same_settings(self) -> bool:
        """Whether only tensors have been replaced, if anything."""
        now, before = _items(self._tables), _items(self._copies)
        return len(now) == len(before) and all(
            a is b or (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor))
            for a, b in zip(now, before, strict=True)
        )

    def restore(self) -> None:
        for table, copy in zip(self._tables, self._copies, strict=True):
            if isinstance(table, list):
                table[:] = copy
            elif isinstance(table, set):
                table &= copy
                table |= copy
            else:
                for added in table.keys() - copy.keys():
                    del table[added]
                table.update(copy)


def _items(tables: list[Any]) -> list[Any]:
    return [item for one in tables for item in (one.values() if isinstance(one, dict) else one)]


def _table(value: Any) -> Any:
    if isinstance(value, dict | list | set):
        return value if len(value) <= _LONGEST else None
    if isinstance(value, torch.Tensor | ModuleType) or callable(value):
        return None
    return vars(value) if hasattr(value, "__dict__") else None


def holder_of(module: nn.Module, weight: str) -> tuple[dict[str, Any], str]:
    """The table that holds a tensor, and its key there."""
    path, _, name = weight.rpartition(".")
    part = module.get_submodule(path)
    return next(one for one in (part._parameters, part._buffers, vars(part)) if name in one), name


def has_inner_hooks(module: nn.Module) -> bool:
    """A kernel that replaces the module would skip them."""
    parts = (one for one in module.modules() if one is not module)
    return any(one._forward_hooks or one._forward_pre_hooks or any(_GLOBAL_HOOKS) for one in parts)


def has_fast_path(module: nn.Module) -> bool:
    """PyTorch's own transformer layers leave it under any function mode, and then answer otherwise."""
    kinds = nn.MultiheadAttention | nn.TransformerEncoderLayer | nn.TransformerEncoder
    return isinstance(module, kinds) and any(getattr(one, "batch_first", False) for one in module.modules())


@contextmanager
def assignments_told(tell: Callable[[], None]) -> Iterator[None]:
    """Before each that this thread makes to any module. One that repeats a value shows in no snapshot."""
    assign, thread = nn.Module.__setattr__, threading.get_ident()

    def told(module: nn.Module, name: str, value: Any) -> None:
        if threading.get_ident() == thread:
            tell()
        assign(module, name, value)

    nn.Module.__setattr__ = told  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        nn.Module.__setattr__ = assign  # type: ignore[method-assign]


@contextmanager
def forward_set(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """On this module alone, and not on its class."""
    before = module.__dict__.get("forward")
    module.__dict__["forward"] = forward
    try:
        yield
    finally:
        if module.__dict__.get("forward") is forward:  # or else someone has wrapped it, and still calls it
            del module.__dict__["forward"]
            module.__dict__.update({"forward": before} if before else {})
