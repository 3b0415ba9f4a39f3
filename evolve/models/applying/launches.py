"""Takes a Triton launch that has been made before straight to its compiled kernel.

Triton's dispatcher works out a launch's specialisation anew each time, which takes longer than a small kernel
runs. The call of the launcher here is the one that torch.compile makes.
"""

from types import ModuleType
from typing import Any

from evolve.runtime.guards import PLAIN_TENSORS
from evolve.tensors.spec import WIDEST_LOAD

_CONSTANTS = frozenset({int, float, bool, str, type(None)})
_MOST_KNOWN = 256  # an argument may be new at every call


def shorten_launches(module: ModuleType) -> None:
    from triton import JITFunction

    for function in vars(module).values():
        is_its_own = isinstance(function, JITFunction) and function.__module__ == module.__name__
        if is_its_own and "run" not in vars(function):
            function.run = _Shortcut(function).run


class _Shortcut:
    def __init__(self, function: Any) -> None:
        from triton.runtime import driver

        self._dispatch = function.run
        self._parameters = [(one.name, one.default) for one in function.params]
        self._device = driver.active.get_current_device
        self._stream = driver.active.get_current_stream
        self._known: dict[tuple[Any, ...], Any] = {}

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        key = [device := self._device(), *kwargs]  # holds all that Triton specialises on, and more
        for one in (*args, *kwargs.values()):
            if (kind := type(one)) in _CONSTANTS:
                key += kind, one
            elif kind in PLAIN_TENSORS:
                key += one.dtype, one.data_ptr() % WIDEST_LOAD
            else:
                return self._dispatch(*args, grid=grid, warmup=warmup, **kwargs)
        if warmup or (compiled := self._known.get(tuple(key))) is None:
            compiled = self._dispatch(*args, grid=grid, warmup=warmup, **kwargs)
            if not warmup and len(self._known) < _MOST_KNOWN:
                self._known[tuple(key)] = compiled
            return compiled
        if rest := self._parameters[len(args) :]:
            args += tuple(kwargs.get(name, default) for name, default in rest)
        if callable(grid):
            grid = grid({name: one for (name, _), one in zip(self._parameters, args, strict=True)})
        x, y, z = [*grid, 1, 1][:3]
        stream, unhooked = self._stream(device), (None, None, None)
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, *unhooked, *args)
        return compiled
