"""Finds out what a call computes, without running it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode

from evolve.models.manifest import Layout
from evolve.models.tracing import program
from evolve.models.tracing.arguments import Opaque, empty, put_together, take_apart
from evolve.models.tracing.names import name_of
from evolve.models.tracing.state import restored
from evolve.models.tracing.tracer import Tracer, written_by


class Finding(NamedTuple):
    program: str  # its hash
    weights: tuple[str, ...]  # that it takes after the arguments
    result: Any  # its outline


class _Harmless(Tracer):
    """The weights are real, and fake mode lets some writes to them through."""

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not all(isinstance(one, FakeTensor) for one in written_by(name_of(function), args, kwargs)):
            raise Opaque
        return super().call(function, args, kwargs)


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
        """None if no program can hold the call."""
        tracer = _Harmless()
        with self._lock, restored(module) if module else nullcontext(), torch.no_grad():
            self.is_active = True
            try:
                with FakeTensorMode(allow_non_fake_inputs=True):
                    arguments = [empty(one, device) for one in layouts]
                    args, kwargs = put_together(outline, iter(arguments))
                    with tracer:
                        result = function(*args, **kwargs)
                results: list[torch.Tensor] = []
                outline = take_apart(result, results, (FakeTensor,))
                written, used = program.write(tracer, 0, arguments, weights, results)
                return Finding(written.digest, tuple(used), outline)
            except Exception:  # noqa: BLE001 - a user's module may raise anything at a fake tensor
                return None
            finally:
                self.is_active = False


prober = Prober()
