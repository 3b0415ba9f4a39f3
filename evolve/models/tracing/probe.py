"""Finds out what a call computes, without running it."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode

from evolve.models.manifest import Layout
from evolve.models.tracing import program
from evolve.models.tracing.arguments import Opaque, empty, put_together, take_apart
from evolve.models.tracing.names import name_of
from evolve.models.tracing.state import Snapshot, assignments_told
from evolve.models.tracing.tracer import Tracer, written_by
from evolve.tensors import trees


class Finding(NamedTuple):
    program: str  # its hash
    weights: tuple[str, ...]  # that it takes after the arguments
    result: Any  # its outline


class Prober:
    def __init__(self) -> None:
        self.is_active = False  # meanwhile, every call must take its original path
        self._lock = threading.Lock()

    def probe(
        self,
        function: Callable[..., Any],
        module: nn.Module | None,
        weights: Mapping[str, torch.Tensor],
        outline: Any,
        layouts: Sequence[Layout],
        device: torch.device,
    ) -> Finding | None:
        """None if no program can hold the call. It leaves the module as it was."""
        tracer, results = _Harmless(), list[torch.Tensor]()
        with self._active():
            before = Snapshot(module)
            try:
                with FakeTensorMode(allow_non_fake_inputs=True):
                    arguments = [empty(one, device) for one in layouts]
                    args, kwargs = put_together(outline, iter(arguments))
                    with assignments_told(_refuse), tracer:
                        result = take_apart(function(*args, **kwargs), results, (FakeTensor,))
                written, used = program.write(tracer, 0, arguments, weights, results)
                return None if before.has_changed() else Finding(written.digest, tuple(used), result)
            except Exception:  # noqa: BLE001 - a user's module may raise anything at a fake tensor
                return None
            finally:
                if before.has_changed():
                    before.restore()

    @contextmanager
    def _active(self) -> Iterator[None]:
        complaints = logging.getLogger("torch._subclasses.fake_tensor")
        with self._lock, torch.no_grad():
            self.is_active, complaints.disabled = True, True
            try:
                yield
            finally:
                self.is_active, complaints.disabled = False, False


class _Harmless(Tracer):
    """The weights are real, and fake mode lets some writes to them through."""

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(function)
        touched = written_by(name, args, kwargs) if name else trees.tensors([args, kwargs], "").values()
        if not all(isinstance(one, FakeTensor) for one in touched):
            _refuse()
        return super().call(function, args, kwargs)


def _refuse() -> NoReturn:
    raise Opaque


prober = Prober()
