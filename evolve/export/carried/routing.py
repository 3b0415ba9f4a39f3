"""Sends a call to the evolved kernel if such calls were judged, else to the seed or the reference."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from evolve.export.carried import building
from evolve.export.carried.embedding import Embedded
from evolve.export.carried.layouts import PLAIN_TENSORS, Form, Machine, describe, key_of
from evolve.fitness import trees, weights

_MOST_ROUTES = 16_384


@dataclass
class Kit:
    problem: Embedded
    kernel: Embedded
    seed: Embedded | None  # the user's own
    seed_is_general: bool  # a function that they ship, and not a file that was written for this problem
    forms: Sequence[Form]
    machine: Machine
    overwrites: Sequence[int]  # the positions of inputs
    calls: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)

    def count(self, target: str, reason: str | None) -> None:
        self.calls[target] += 1
        if reason:
            if reason not in self.fallbacks:
                logging.getLogger(__name__).warning("Falling back to the %s: %s.", target, reason)
            self.fallbacks[reason] += 1


class Route(NamedTuple):
    target: str  # kernel, seed or reference
    reason: str | None = None
    form: int = 0  # the one that the kernel or the seed is built for


class Origin(NamedTuple):
    """A model as its constructor left it."""

    construction: inspect.BoundArguments
    structure: list[Any]
    modes: list[bool]


class Router:
    """For one model. The kernel gets a copy of the weights, since it may repack them."""

    def __init__(self, kit: Kit, model: nn.Module, origin: Origin) -> None:
        self._kit = kit
        self._model = model
        self._origin = origin
        self.refresh()

    def refresh(self) -> None:
        self._stamp: list[Any] | None = None
        self._routes: dict[Any, tuple[Route, Any]] = {}
        self._instances: dict[tuple[Route, torch.device], nn.Module] = {}
        vars(self).pop("_alteration", None)

    def call(self, inputs: Sequence[Any]) -> Any:
        circumstances = [torch.is_autocast_enabled(self._kit.machine.device), self._has_aliases(inputs)]
        if (stamp := _stamp(self._model, circumstances)) != self._stamp:
            self.refresh()
            self._stamp = stamp
        key = key_of(inputs), *circumstances
        if not (known := self._routes.get(key)):
            return self._first_call(key, inputs)
        route, function = known
        self._kit.count(route.target, route.reason)
        return function(*inputs)

    def reference(self) -> Callable[..., Any]:
        problem = self._kit.problem
        return building.without_dropout(partial(problem.module.Model.forward, self._model), problem.text)

    def _first_call(self, key: Any, inputs: Sequence[Any]) -> Any:
        """What cannot be built here, or refuses these inputs, gives way to the next in line."""
        tensors = [*trees.tensors(inputs, "").values(), *weights.named(self._model).values()]
        devices = list(dict.fromkeys(one.device for one in tensors)) or [torch.device("cpu")]
        device, failure = devices[0], None
        for route in self._line_up(inputs, devices):
            route = route._replace(reason=failure or route.reason)
            # A call that fails half way may already have overwritten some of its inputs.
            written = trees.tensors([inputs[at] for at in self._kit.overwrites if at < len(inputs)], "")
            saved = [(one, one.clone()) for one in written.values()]
            try:
                function = _on(device, _on(device, self._function)(route, device))
                result = function(*inputs)
            except Exception as error:
                if route.target == "reference" or isinstance(error, torch.OutOfMemoryError):
                    raise
                failure = failure or f"the {route.target} fails with {type(error).__name__}: {error!s:.300}"
                for tensor, values in saved:
                    tensor.copy_(values)
                continue
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            self._routes[key] = route, function
            self._kit.count(route.target, route.reason)
            return result
        raise AssertionError("the reference ends every line")

    def _line_up(self, inputs: Sequence[Any], devices: Sequence[torch.device]) -> list[Route]:
        kit = self._kit
        if devices[0].type != kit.machine.device:
            return [Route("reference", f"the tensors are not on {kit.machine.device}")]
        if building.modes(self._model, kit.problem.text) != self._origin.modes:
            return [Route("reference", "the model is not in the mode (train or eval) that was judged")]
        if self._alteration:
            return [Route("reference", self._alteration)]
        seen = describe(self._model, self._origin.construction, inputs)
        judged = [number for number, one in enumerate(kit.forms) if one.admits(seen)]
        unusual = self._unusual(inputs, devices)
        reason = unusual or kit.machine.lack_of(devices[0])
        reason = reason or (None if judged else "these shapes, strides, dtypes or arguments were not judged")
        similar = [] if unusual else [number for number, one in enumerate(kit.forms) if one.resembles(seen)]
        for_seed = [0] if kit.seed_is_general else similar if kit.seed else []
        return [
            *([] if reason else [Route("kernel", form=judged[0])]),
            *(Route("seed", reason, form) for form in for_seed[:1]),
            Route("reference", reason),
        ]

    def _unusual(self, inputs: Sequence[Any], devices: Sequence[torch.device]) -> str | None:
        if torch.is_autocast_enabled(self._kit.machine.device):
            return "autocast is on"
        if self._has_aliases(inputs):
            return "an argument that is overwritten is passed twice"
        return "the tensors are on several devices" if len(devices) > 1 else None

    def _has_aliases(self, inputs: Sequence[Any]) -> bool:
        if not self._kit.overwrites:
            return False
        starts = [type(one) in PLAIN_TENSORS and one.data_ptr() for one in inputs]
        return any(
            starts[at] and starts.count(starts[at]) > 1 for at in self._kit.overwrites if at < len(starts)
        )

    @cached_property
    def _alteration(self) -> str | None:
        if building.structure(self._model) != self._origin.structure:
            return "the model's layers or settings have changed since it was constructed"
        kind, bound = self._kit.problem.module.Model, self._origin.construction
        original = partial(
            building.build, partial(kind, **bound.kwargs), bound.args, torch.device("cpu"), None
        )
        name = building.changed_constant(self._model, original)
        return name and f"the kernel was judged with other values in {name}"

    def _function(self, route: Route, device: torch.device) -> Callable[..., Any]:
        if route.target == "reference":
            return self.reference()
        file = self._kit.kernel if route.target == "kernel" else self._kit.seed
        assert file
        slot, form = (route._replace(reason=None), device), self._kit.forms[route.form]
        if slot not in self._instances:
            arguments = self._origin.construction.args[: form.arity]
            instance = building.build(file.module.ModelNew, arguments, device, form.dtype)
            weights.copy_into(instance, weights.named(self._model), list(weights.learned(self._model)))
            self._instances[slot] = instance
        is_users_function = route.target == "seed" and self._kit.seed_is_general
        return building.without_dropout(self._instances[slot], "" if is_users_function else file.text)


def _stamp(module: nn.Module, modes: list[bool]) -> list[Any]:
    """It changes with the weights, save for writes that PyTorch does not count. This also fills `modes`."""
    modes.append(module.training)
    found: list[Any] = [id(module)]
    for one in (*module._parameters.values(), *module._buffers.values()):
        if one is not None:
            found += (id(one), one.dtype, one.data_ptr(), one.is_inference() or one._version)
    for child in module._modules.values():
        found += _stamp(child, modes) if child is not None else []
    return found


def _on(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    """Kernels are built for the current GPU and launched on it, wherever their tensors are."""
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return function

    def call(*arguments: Any) -> Any:
        with torch.cuda.device(device):
            return function(*arguments)

    return call
