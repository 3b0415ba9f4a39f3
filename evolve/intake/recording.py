"""`evolve.record`: gathers the calls that a real program makes of a function."""

import functools
import inspect
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Generic, ParamSpec, TypeVar

from evolve.errors import UsageError
from evolve.intake import calls

Given = ParamSpec("Given")
Result = TypeVar("Result")
_MOST_KINDS = 20_000
_log = logging.getLogger("evolve")


class Recorder(Generic[Given, Result]):
    """Calls the function as it is. Nothing that it cannot record stops the program."""

    def __init__(self, function: Callable[Given, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._tally = calls.Tally()
        self._faults: dict[str, int] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Given.args, **kwargs: Given.kwargs) -> Result:
        with self._lock:  # before the call, which may overwrite its arguments
            try:
                self._tally.add(args, kwargs)
            except calls.Unrecordable as error:
                self._leave_out(error.explain(self._names()))
            if len(self._tally.calls) > _MOST_KINDS:
                self._tally.calls.popitem()
                self._leave_out(f"there are over {_MOST_KINDS:,} different calls")
        return self._function(*args, **kwargs)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the calls so far, for `evolve init --inputs`."""
        with self._lock:
            if not self._tally.calls:
                raise UsageError(
                    f"nothing to save: {next(iter(self._faults), 'the recorder was never called')}"
                )
            calls.save(list(self._tally.calls.values()), Path(path))
            for fault, count in self._faults.items():
                _log.warning(f"{path} lacks {count:,} of the calls, for {fault}")

    def _leave_out(self, fault: str) -> None:
        if fault not in self._faults:
            _log.warning(f"evolve.record leaves a call out: {fault}")
        self._faults[fault] = self._faults.get(fault, 0) + 1

    def _names(self) -> list[str]:
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(self._function).parameters.values()
            return [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
        return []


def record(function: Callable[Given, Result]) -> Recorder[Given, Result]:
    """Wrap a function, to gather the shapes, strides, dtypes, scalars and counts of its calls."""
    if not callable(function):
        raise UsageError(f"evolve.record takes a function, not {function!r:.60}")
    return Recorder(function)
