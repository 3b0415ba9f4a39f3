"""Follows one pass of a model, as a tree of spans."""

import inspect
import keyword
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.overrides import get_testing_overrides

from evolve.fitness import trees, weights
from evolve.models.extraction.calls import Call, Span, floor_of
from evolve.models.extraction.clock import OURS, Clock
from evolve.models.extraction.samples import Sample
from evolve.models.manifest import Layout, Place
from evolve.models.tracing import names, program
from evolve.models.tracing.arguments import Opaque, layout_of, take_apart
from evolve.models.tracing.helpers import Diversion, helpers_of
from evolve.models.tracing.state import attributes_of, forward_set, has_inner_hooks, identities
from evolve.models.tracing.tracer import Tracer

Known = dict[tuple[str, tuple[Layout, ...]], Call | None]
_MOST_STEPS = 48  # that one kernel is asked to replace
_TAKEN_NAMES = re.compile(r"t\d+|torch|F|nn|self|shape")


class Recorder(Tracer):
    """`known` holds the calls that earlier passes have checked."""

    def __init__(self, model: nn.Module, clock: Clock, known: Known) -> None:
        super().__init__()
        self.root = Span(Place("", "forward"), "", 0)
        self._model = model
        self._clock = clock
        self._known = known
        self._open = [self.root]
        self._inside = 0  # modules
        self._weight_names = {id(one): name for name, one in weights.named(model).items()}

    def record(self, run: Callable[[], object]) -> None:
        with ExitStack() as stack:
            diversions = set()
            for path, module in self._model.named_modules():
                stack.enter_context(forward_set(module, self._watched(path, module)))
                diversions |= {
                    Diversion.at(namespace, name) for name, namespace in helpers_of(module).items()
                }
            for diversion in diversions:
                stack.enter_context(diversion.to(partial(self._call_helper, diversion)))
            with self._clock.running(), self:
                run()
        self.root.end = len(self.steps)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = len(self.steps)
        with self._clock.step(start):
            result = function(*args, **kwargs)
        if self.note(function, args, kwargs, result):
            name = names.name_of(function)
            title = names.short(name or getattr(function, "__name__", "other"))
            span = self._begin(Place(self._open[-1].place.module, "operator", name or ""), title, start)
            with self._bookkeeping():
                # With no module around it, there is nowhere to put a kernel.
                self._end(span, function if self._inside else None, args, kwargs, result)
        return result

    def _watched(self, path: str, module: nn.Module) -> Callable[..., Any]:
        forward = module.forward

        @wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            span = self._begin(Place(path, "forward"), type(module).__name__, len(self.steps))
            before = attributes_of(module.modules())
            with self._within(span):
                result = forward(*args, **kwargs)
            with self._bookkeeping():
                has_no_state = identities(before) == identities(attributes_of(module.modules()))
                is_pure = has_no_state and not has_inner_hooks(module)
                self._end(span, forward if is_pure else None, args, kwargs, result, module)
            return result

        return watched

    def _call_helper(self, diversion: Diversion, *args: Any, **kwargs: Any) -> Any:
        if not self._inside or diversion.name not in self._helpers_here():
            return diversion.original(*args, **kwargs)
        place = Place(self._open[-1].place.module, "helper", diversion.name)
        span = self._begin(place, diversion.name, len(self.steps))
        with self._within(span):
            result = diversion.original(*args, **kwargs)
        with self._bookkeeping():
            self._end(span, diversion.original, args, kwargs, result)
        return result

    def _helpers_here(self) -> Mapping[str, object]:
        return helpers_of(self._model.get_submodule(self._open[-1].place.module))

    def _begin(self, place: Place, title: str, start: int) -> Span:
        self._open[-1].children.append(span := Span(place, title, start))
        return span

    @contextmanager
    def _within(self, span: Span) -> Iterator[None]:
        self._open.append(span)
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1
            self._open.pop()

    @contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        with self.paused(), self._clock.step(OURS):
            yield

    def _end(
        self,
        span: Span,
        function: Callable[..., Any] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        module: nn.Module | None = None,
    ) -> None:
        span.end = len(self.steps)
        if function and 0 < span.end - span.start <= _MOST_STEPS:
            try:
                span.call = self._call_of(span, function, args, kwargs, result, module)
            except Opaque:
                span.call = None
        given = [one for one in trees.tensors([args, kwargs], "").values() if one.layout is torch.strided]
        if span.call:
            span.floor = span.call.floor_us, span.call.bound
            span.shapes = ", ".join(str(one.layout) for one in span.call.inputs)
        elif given and span.place.kind == "operator":
            made = (one for one in trees.tensors(result, "").values() if one.layout is torch.strided)
            span.floor = floor_of([*given, *made], {})
            span.shapes = ", ".join(map(trees.describe, given))

    def _call_of(
        self,
        span: Span,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        module: nn.Module | None,
    ) -> Call | None:
        arguments: list[torch.Tensor] = []
        results: list[torch.Tensor] = []
        take_apart((args, kwargs), arguments)
        take_apart(result, results)
        held = weights.named(module) if module else {}
        written, used = program.write(self, span.start, arguments, held, results)
        inputs = [*arguments, *(held[name] for name in used)]
        if len({one.device for one in inputs + results}) > 1 or torch.is_autocast_enabled(
            inputs[0].device.type
        ):
            return None
        key = written.digest, tuple(map(layout_of, inputs))
        if key not in self._known:
            spelt = _parameter_names(function, args, kwargs) + used
            self._known[key] = Call.checked(written, inputs, self._samples(written, inputs, spelt), results)
        return self._known[key]

    def _samples(
        self, written: program.Program, inputs: Sequence[torch.Tensor], spelt: list[str]
    ) -> list[Sample]:
        has_labels = bool(re.search(r"\b(cross_entropy|nll_loss)\(", "".join(written.lines)))
        samples: list[Sample] = []
        for tensor, name in zip(inputs, spelt, strict=True):
            weight = self._weight_names.get(id(tensor))
            name = _identifier(name or (weight or "x").rpartition(".")[2], [one.name for one in samples])
            samples.append(Sample.of(name, tensor, is_weight=weight is not None, has_labels=has_labels))
        return samples


def _parameter_names(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[str]:
    """One for each tensor among the arguments; empty where neither the function nor PyTorch's stub says."""
    function = function.forward if isinstance(function, nn.Module) else function
    try:
        parameters = inspect.signature(get_testing_overrides().get(function, function)).parameters.values()
    except (TypeError, ValueError):
        positional = []
    else:
        positional = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    named = [*zip([*positional, *[""] * len(args)], args, strict=False), *kwargs.items()]
    return [name for name, value in named for _ in trees.tensors(value, "")]


def _identifier(text: str, taken: Sequence[str]) -> str:
    stem = re.sub(r"\W+", "_", "x" if text in ("input", "self") else text)
    if not stem.isidentifier() or keyword.iskeyword(stem) or _TAKEN_NAMES.fullmatch(stem):
        stem = f"x_{stem}"
    return next(one for one in (f"{stem}{n if n > 1 else ''}" for n in count(1)) if one not in taken)
