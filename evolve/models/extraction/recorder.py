"""Follows one pass of a model, as a tree of spans."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from evolve.models.extraction.calls import Span
from evolve.models.extraction.catalogue import Catalogue, Seen
from evolve.models.extraction.clock import OURS, Clock
from evolve.models.manifest import Place
from evolve.models.tracing import names
from evolve.models.tracing.helpers import Diversion, helpers_of
from evolve.models.tracing.state import (
    Snapshot,
    assignments_told,
    forward_set,
    has_fast_path,
    has_inner_hooks,
)
from evolve.models.tracing.tracer import Step, Tracer, is_transformed

_MOST_STEPS = 48  # that one kernel is asked to replace


class Recorder(Tracer):
    def __init__(self, model: nn.Module, clock: Clock, catalogue: Catalogue) -> None:
        super().__init__()
        self.root = Span(Place("", "forward"), "", 0)
        self._modules = dict(model.named_modules())
        self._clock = clock
        self._catalogue = catalogue
        self._open = [self.root]
        # `apply` reaches an operator through a function mode, which would close the fast path below it.
        self._closed = {path for path, one in self._modules.items() if any(map(has_fast_path, one.modules()))}

    def record(self, run: Callable[[], object]) -> None:
        with ExitStack() as stack:
            diversions = set()
            for path, module in self._modules.items():
                watch = self._call_sealed if has_fast_path(module) else self._call_module
                watched = wraps(module.forward)(partial(watch, path, module.forward))
                stack.enter_context(forward_set(module, watched))
                diversions |= {Diversion.at(space, name) for name, space in helpers_of(module).items()}
            for diversion in diversions:
                stack.enter_context(diversion.to(partial(self._call_helper, diversion)))
            with self._clock.running(), assignments_told(self._note_assignment), self:
                run()
        self.root.end = len(self.steps)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = len(self.steps)
        with self._clock.step(start):
            result = function(*args, **kwargs)
        if self.note(function, args, kwargs, result):
            name, path = names.name_of(function), self._open[-1].place.module
            title = names.short(name or getattr(function, "__name__", "other"))
            span = self._begin(Place(path, "operator", name or ""), title, start)
            is_reachable = len(self._open) > 1 and path not in self._closed
            self._end(span, Seen(function, args, kwargs, result), is_replaceable=is_reachable)
        return result

    def _call_module(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_paused:
            return forward(*args, **kwargs)
        module = self._modules[path]
        span, before = self._begin(Place(path, "forward"), type(module).__name__), Snapshot(module)
        with self._within(span):
            result = forward(*args, **kwargs)
        is_pure = not (before.has_changed() or has_inner_hooks(module))
        self._end(span, Seen(forward, args, kwargs, result), module, is_replaceable=is_pure)
        return result

    def _call_sealed(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As one step, so that it takes the path that it takes without us."""
        if self.is_paused:
            return forward(*args, **kwargs)
        span = self._begin(Place(path, "operator"), type(self._modules[path]).__name__)
        with self.paused(), torch._C.DisableTorchFunction(), self._clock.step(span.start):
            result = forward(*args, **kwargs)
        self.steps.append(Step(None))
        self._end(span, Seen(forward, args, kwargs, result), is_replaceable=False)
        return result

    def _call_helper(self, diversion: Diversion, /, *args: Any, **kwargs: Any) -> Any:
        path = self._open[-1].place.module
        if self.is_paused or len(self._open) == 1 or diversion.name not in helpers_of(self._modules[path]):
            return diversion.original(*args, **kwargs)
        span = self._begin(Place(path, "helper", diversion.name), diversion.name)
        with self._within(span):
            result = diversion.original(*args, **kwargs)
        self._end(span, Seen(diversion.original, args, kwargs, result), is_replaceable=True)
        return result

    def _note_assignment(self) -> None:
        if not self.is_paused:
            self.steps.append(Step(None))

    def _begin(self, place: Place, title: str, start: int | None = None) -> Span:
        self._open[-1].children.append(
            span := Span(place, title, len(self.steps) if start is None else start)
        )
        return span

    @contextmanager
    def _within(self, span: Span) -> Iterator[None]:
        self._open.append(span)
        try:
            yield
        finally:
            self._open.pop()

    def _end(self, span: Span, seen: Seen, module: nn.Module | None = None, *, is_replaceable: bool) -> None:
        span.end = len(self.steps)
        if is_transformed():
            return
        with self.paused(), self._clock.step(OURS):
            if is_replaceable and 0 < span.end - span.start <= _MOST_STEPS:
                span.call = self._catalogue.call_of(self, span.start, seen, module)
            if span.call:
                span.shapes, span.floor = (
                    ", ".join(str(one.layout) for one in span.call.inputs),
                    span.call.floor,
                )
            elif span.place.kind == "operator":
                writes = bool(self.steps[-1].written)
                span.shapes, span.floor = self._catalogue.cost_of(span.title, seen, writes=writes)
