"""`evolve.record`: gathers the calls that a real program makes of a function."""

import functools
import inspect
import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import torch

from evolve.core.errors import UsageError
from evolve.problems.recording import calls

Given = ParamSpec("Given")
Result = TypeVar("Result", covariant=True)
_MAX_DISTINCT_CALLS = 20_000
_log = logging.getLogger("evolve")


class CallRecorder(Protocol[Given, Result]):
    """A function that records its calls."""

    def __call__(self, *args: Given.args, **kwargs: Given.kwargs) -> Result: ...

    def save(self, path: str | PathLike[str]) -> None:
        """Write the calls so far, for `evolve init --inputs`."""


def record(function: Callable[Given, Result], *, samples: bool = True) -> CallRecorder[Given, Result]:
    """Wrap a function, to gather the shapes, strides, dtypes, scalars and counts of its calls.

    With `samples`, the real values of a few calls are kept too, for kernels to be judged on.
    The function is called as it is, and nothing that cannot be recorded stops the program.
    """
    if not callable(function):
        raise UsageError(f"evolve.record takes a function, not {function!r:.60}")
    if type(function).__module__.startswith("triton."):
        raise UsageError(
            "evolve.record takes the Python function that launches a Triton kernel, not the kernel"
        )
    log = _CallLog(function, samples=samples)

    @functools.wraps(function, updated=())
    def recorder(*args: Given.args, **kwargs: Given.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        reading = log.read(args, kwargs)  # before the arguments are overwritten
        result = function(*args, **kwargs)
        if reading:  # a call that raises is not recorded
            log.add(reading)
        return result

    vars(recorder)["save"] = log.save
    return cast(CallRecorder[Given, Result], recorder)


class _CallLog:
    """The calls of one function, and the reasons why some were left out. Threads may share it."""

    def __init__(self, function: Callable[..., Any], *, samples: bool) -> None:
        self._counter = calls.CallCounter(samples=samples)
        self._faults: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._names: list[str] = []
        with suppress(TypeError, ValueError):
            self._names = calls.positional_names(inspect.signature(function))

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> calls.Reading | None:
        """Read a call's arguments. If they cannot be recorded, warn and return None."""
        try:
            return self._counter.read(args, kwargs)
        except calls.Unrecordable as error:
            with self._lock:
                self._leave_out(error.explain(self._names))
            return None

    def add(self, reading: calls.Reading) -> None:
        """Count a call that has succeeded."""
        with self._lock:
            self._counter.add(reading)
            if len(self._counter.calls) > _MAX_DISTINCT_CALLS:
                self._counter.calls.popitem()
                self._leave_out(f"there are over {_MAX_DISTINCT_CALLS:,} different calls")

    def save(self, path: str | PathLike[str]) -> None:
        """Write the calls so far, and warn of those that were left out."""
        with self._lock:
            if not self._counter.calls:
                raise UsageError(f"nothing to save: {next(iter(self._faults), 'no call was made')}")
            calls.save(self._counter.recording(), Path(path))
            for fault, count in self._faults.items():
                _log.warning(f"{path} lacks {count:,} of the calls, because {fault}")

    def _leave_out(self, fault: str) -> None:
        if fault not in self._faults:
            _log.warning(f"evolve.record leaves a call out: {fault}")
        self._faults[fault] += 1
