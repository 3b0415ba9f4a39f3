"""Diverts the calls that a module makes of its plain Python functions, such as `apply_rotary_emb`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, update_wrapper
from typing import Any, Self
from weakref import WeakValueDictionary

from torch import nn

Namespace = dict[str, Any]
_diversions: "WeakValueDictionary[tuple[int, str, int], Diversion]" = WeakValueDictionary()


class Diversion:
    """Takes a function's place among its module's globals, and calls it unless there is a target."""

    def __init__(self, namespace: Namespace, name: str) -> None:
        self.original: Callable[..., Any] = namespace[name]
        self.target: Callable[..., Any] | None = None
        self.name = name
        self._namespace = namespace
        self._users = 0
        update_wrapper(self, self.original, updated=())

    @classmethod
    def at(cls, namespace: Namespace, name: str) -> "Diversion":
        """All who divert one function share one."""
        if isinstance(found := namespace[name], Diversion):
            return found
        return _diversions.setdefault((id(namespace), name, id(found)), cls(namespace, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["original"], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        target = self.target
        return self.original(*args, **kwargs) if target is None else target(*args, **kwargs)

    @contextmanager
    def to(self, target: Callable[..., Any] | None) -> Iterator[Self]:
        """Several may be inside at once, and leave in any order."""
        self._users += 1
        self._namespace[self.name], self.target = self, target
        try:
            yield self
        finally:
            self._users -= 1
            self.target = None
            if not self._users and self._namespace[self.name] is self:
                self._namespace[self.name] = self.original


def helpers_of(module: object) -> dict[str, Namespace]:
    """The functions that its methods name, and those that they name in turn, with where each is looked up."""
    kind: type = type(module)
    return _helpers(kind)


@cache
def _helpers(kind: type) -> dict[str, Namespace]:
    found: dict[str, Namespace] = {}
    waiting = [one for base in kind.__mro__ for name, one in vars(base).items() if name != "__init__"]
    while waiting:
        if function := _plain_function(waiting.pop()):
            namespace = function.__globals__
            for name in _names_in(function.__code__):
                if name not in found and _is_helper(namespace.get(name), function):
                    found[name] = namespace
                    waiting.append(namespace[name])
    return found


def _plain_function(value: Any) -> Any:
    if not (inspect.isfunction(value) or isinstance(value, Diversion | staticmethod)):
        return None
    function = inspect.unwrap(value)
    is_torchs = (getattr(function, "__module__", None) or "").partition(".")[0] == "torch"
    return function if inspect.isfunction(function) and not is_torchs else None


def _is_helper(value: Any, caller: Any) -> bool:
    """A package's helpers are its own. A script's may come from anywhere."""
    value = value.original if isinstance(value, Diversion) else value
    if isinstance(value, nn.Module):  # what Hugging Face's decorators make of a function
        return True
    function = _plain_function(value)
    package = caller.__globals__.get("__package__")
    return bool(function) and (not package or function.__module__.startswith(package.partition(".")[0]))


def _names_in(code: Any) -> list[str]:
    return [
        *code.co_names,
        *(name for one in code.co_consts if inspect.iscode(one) for name in _names_in(one)),
    ]
