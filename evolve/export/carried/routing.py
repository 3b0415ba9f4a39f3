"""Sends a call to the evolved kernel if such calls were judged, else to the seed or the reference."""

import inspect
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from evolve.export.carried.embedding import Embedded
from evolve.export.carried.layouts import Form, Machine, describe, key_of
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
    form: int | None = None


class Router:
    """For one model. The kernel gets a copy of the weights, since it may repack them."""

    def __init__(
        self,
        kit: Kit,
        model: nn.Module,
        construction: inspect.BoundArguments,
        judged_modes: list[bool] | None,
    ) -> None:
        self._kit = kit
        self._model = model
        self._construction = construction
        self.judged_modes = _modes(model, kit) if judged_modes is None else judged_modes
        self.refresh()

    def refresh(self) -> None:
        self._stamp: list[Any] | None = None
        self._routes: dict[Any, tuple[Route, Any, torch.device]] = {}
        self._instances: dict[tuple[Route, torch.device], nn.Module] = {}

    def call(self, inputs: Sequence[Any]) -> Any:
        if (stamp := _stamp(self._model)) != self._stamp:
            self.refresh()
            self._stamp = stamp
        key = key_of(inputs), torch.is_autocast_enabled(self._kit.machine.device)
        if not (known := self._routes.get(key)):
            return self._first_call(key, inputs)
        route, function, device = known
        self._kit.count(route.target, route.reason)
        if _is_current(device):
            return function(*inputs)
        with torch.cuda.device(device):
            return function(*inputs)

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
                with nullcontext() if _is_current(device) else torch.cuda.device(device):
                    function = self._function(route, device)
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
            self._routes[key] = route, function, device
            self._kit.count(route.target, route.reason)
            return result
        raise AssertionError("the reference ends every line")

    def _line_up(self, inputs: Sequence[Any], devices: Sequence[torch.device]) -> list[Route]:
        kit, seen = self._kit, describe(self._model, self._construction, inputs)
        if _modes(self._model, kit) != self.judged_modes:
            return [Route("reference", "the model is not in the mode (train or eval) that was judged")]
        if devices[0].type != kit.machine.device:
            return [Route("reference", f"the tensors are not on {kit.machine.device}")]
        form = next((number for number, one in enumerate(kit.forms) if one.admits(seen)), None)
        unusual = "the tensors are on several devices" if len(devices) > 1 else None
        if torch.is_autocast_enabled(kit.machine.device):
            unusual = "autocast is on"
        reason = unusual or kit.machine.lack_of(devices[0])
        if form is None:
            reason = reason or "these shapes, strides, dtypes or arguments were not judged"
        suits_seed = kit.seed_is_general or (not unusual and any(one.resembles(seen) for one in kit.forms))
        return [
            *([] if reason else [Route("kernel", form=form)]),
            *([Route("seed", reason)] if kit.seed and suits_seed else []),
            Route("reference", reason),
        ]

    def _function(self, route: Route, device: torch.device) -> Any:
        if route.target == "reference":
            return partial(self._kit.problem.module.Model.forward, self._model)
        slot = route._replace(reason=None), device
        if slot not in self._instances:
            file = self._kit.kernel if route.target == "kernel" else self._kit.seed
            assert file
            self._instances[slot] = self._build(file, self._kit.forms[route.form or 0].arity, device)
        return self._instances[slot]

    def _build(self, file: Embedded, arity: int, device: torch.device) -> nn.Module:
        values = weights.named(self._model)
        dtypes = {one.dtype for one in values.values() if one.is_floating_point()}
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(_gpus(device)):
            instance: nn.Module = file.module.ModelNew(*self._construction.args[:arity])
            weights.convert(instance, device, dtypes.pop() if len(dtypes) == 1 else None)
            weights.switch_off_dropout(instance)
            weights.copy_into(instance, values, list(weights.learned(self._model)))
        return instance


def _stamp(module: nn.Module) -> list[Any]:
    """It changes with the weights, except for writes through `.data` and to plain attributes."""
    found: list[Any] = [module.training]
    for one in chain(module._parameters.values(), module._buffers.values()):
        if one is not None:
            found += (id(one), one.dtype, one.data_ptr(), one.is_inference() or one._version)
    for child in module._modules.values():
        found += _stamp(child) if child is not None else []
    return found


def _modes(model: nn.Module, kit: Kit) -> list[bool]:
    """Of the layers whose results depend on it."""
    everywhere = ".training" in kit.problem.text
    return [
        one.training for one in model.modules() if everywhere or getattr(one, "track_running_stats", False)
    ]


def _gpus(device: torch.device) -> list[torch.device]:
    return [device] if device.type == "cuda" else []


def _is_current(device: torch.device) -> bool:
    """Kernels are launched on the current GPU, wherever their tensors are."""
    return device.type != "cuda" or device.index == torch.cuda.current_device()
