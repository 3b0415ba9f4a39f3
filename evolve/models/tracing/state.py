"""What a module holds beside its tensors' values, which its program may depend on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def attributes_of(modules: Iterable[nn.Module]) -> list[Any]:
    found: list[Any] = []
    for module in modules:
        own = module.__dict__
        found += own.values()
        for table in ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"):
            found += own[table].values()
    return found


def identities(attributes: list[Any]) -> list[int]:
    """They tell of any assignment, as long as the attributes are kept alive."""
    return list(map(id, attributes))


def has_inner_hooks(module: nn.Module) -> bool:
    """A kernel that replaces the module would skip them."""
    return any(one._forward_hooks or one._forward_pre_hooks for one in module.modules() if one is not module)


@contextmanager
def restored(module: nn.Module) -> Iterator[None]:
    """Undoes the assignments that are made to it and its parts meanwhile."""
    tables: list[dict[str, Any]] = [
        table for one in module.modules() for table in (one.__dict__, one._parameters, one._buffers)
    ]
    copies = list(map(dict, tables))
    try:
        yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            for added in table.keys() - copy.keys():
                del table[added]
            table.update(copy)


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
