"""Sends a call to the evolved kernel if such calls were judged, else to the seed or the reference."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from evolve.runtime import building, sharing, side_effects, state
from evolve.runtime.kit import OVERLAPPING, ExportBundle, InitialState
from evolve.runtime.layouts import describe, key_of
from evolve.tensors import trees, weights

_MOST_ROUTES = 16_384
_FREEZE = "if the model's tensors no longer change, call its freeze()"
_CAPTURING = f"nothing can be checked while a CUDA graph is captured; {_FREEZE}, and warm it up"
_HOOKED = "a hook is registered for all modules"


class RoutingDecision(NamedTuple):
    target: str  # kernel, seed or reference
    reason: str | None = None
    form: int = 0  # the one that the kernel or the seed is built for


class CallKey(NamedTuple):
    """Equal for calls that take the same route."""

    inputs: tuple[Any, ...]
    obstacle: str | None  # what keeps the call from the kernel, whatever its layout
    modes: tuple[bool, ...]


class _NeedsFreezing(Exception):
    """A kernel would go on with stale weights after a write that PyTorch does not count."""


class Router:
    """For one model. The kernel reads the model's own weights, or a copy if those are `frozen`."""

    def __init__(self, kit: ExportBundle, model: nn.Module, origin: InitialState, *, frozen: bool) -> None:
        self._kit = kit
        self._model = model
        self._origin = origin
        self._frozen = frozen
        self._reference = partial(kit.problem.module.Model.forward, model)
        self.refresh()

    def refresh(self) -> None:
        if self._frozen:
            state.count_loads(self._model)
        self._stamp: list[Any] | None = None
        self._routes: dict[CallKey, tuple[RoutingDecision, Callable[..., Any]]] = {}
        self._instances: dict[tuple[RoutingDecision, torch.device], nn.Module] = {}
        self._side_effects: dict[Any, str | None] = {}  # by the modes and the arguments that are no tensors
        # Any write may escape PyTorch's count, so these are compared with their values before each call.
        self._constants = [] if self._frozen else list(state.constants(self._model).values())
        self._checked_values: list[torch.Tensor] = []
        vars(self).pop("_alteration", None)

    def call(self, inputs: Sequence[Any]) -> Any:
        modes: list[bool] = []
        if (stamp := state.stamp(self._model, modes, count_writes=self._frozen)) != self._stamp:
            self.refresh()
            self._stamp = stamp
        key = CallKey(key_of(inputs), self._obstacle(inputs), tuple(modes))
        known = self._routes.get(key)
        if self._checked_values and not (known and known[0].target == "reference"):
            if self._is_capturing():
                return self._fall_back(_CAPTURING, inputs)
            if not all(map(torch.equal, self._constants, self._checked_values)):
                self.refresh()
                return self.call(inputs)
        if not known:
            return self._first_call(key, inputs)
        route, function = known
        self._kit.count(route.target, route.reason)
        return function(*inputs)

    def _first_call(self, key: CallKey, inputs: Sequence[Any]) -> Any:
        tensors = weights.named(self._model)
        needs_trial = self._kit.mentions_dropout or (tensors and not self._frozen)
        if needs_trial and self._is_capturing():
            return self._fall_back(_CAPTURING, inputs)
        everything = trees.tensor_list([inputs, tensors])
        devices = list(dict.fromkeys(tensor.device for tensor in everything)) or [torch.device("cpu")]
        line = self._line_up(inputs, devices, key.obstacle)
        situation = key_of(trees.map_tensors(lambda _: None, inputs)), key.modes
        if line[0].target != "reference" and situation not in self._side_effects:
            result, self._side_effects[situation] = self._watch_reference(inputs, devices[0])
            if effect := self._side_effects[situation]:
                self._kit.count("reference", effect)
                return result
        if effect := self._side_effects.get(situation):
            line = [RoutingDecision("reference", effect)]
        return self._try_in_turn(line, key, inputs, devices[0])

    def _line_up(
        self, inputs: Sequence[Any], devices: Sequence[torch.device], obstacle: str | None
    ) -> list[RoutingDecision]:
        """Return the routes that a call may take, the best first."""
        kit = self._kit
        if devices[0].type != kit.machine.device:
            return [RoutingDecision("reference", f"the tensors are not on {kit.machine.device}")]
        if building.modes(self._model, kit.problem.text) != self._origin.modes:
            return [
                RoutingDecision("reference", "the model is not in the mode (train or eval) that was judged")
            ]
        if obstacle in (OVERLAPPING, _HOOKED):  # the user's own kernel may be no more right there than ours
            return [RoutingDecision("reference", obstacle)]
        if reason := side_effects.of_layers(self._model, frozen=self._frozen) or self._alteration:
            return [RoutingDecision("reference", reason)]
        seen = describe(self._model, self._origin.construction, inputs)
        judged = [number for number, form in enumerate(kit.forms) if form.admits(seen)]
        unusual = obstacle or ("the tensors are on several devices" if len(devices) > 1 else None)
        reason = unusual or kit.machine.lack_of(devices[0])
        reason = reason or (None if judged else "these shapes, strides, dtypes or arguments were not judged")
        similar = [] if unusual else [number for number, form in enumerate(kit.forms) if form.resembles(seen)]
        for_seed = [0] if kit.seed_is_general else similar if kit.seed else []
        return [
            *([] if reason else [RoutingDecision("kernel", form=judged[0])]),
            *(RoutingDecision("seed", reason, form) for form in for_seed[:1]),
            RoutingDecision("reference", reason),
        ]

    def _watch_reference(self, inputs: Sequence[Any], device: torch.device) -> tuple[Any, str | None]:
        """Run the reference if it may have a side effect. With none, its call is undone."""
        has_state = self._constants or next(self._model.buffers(), None) is not None
        if not (self._kit.mentions_dropout or (has_state and not self._frozen)):
            return None, None
        restore, call = self._saved(inputs), partial(self._reference, *inputs)
        result, effect = side_effects.observe(call, self._model, device, frozen=self._frozen)
        if not effect:
            restore()
            self._stamp = state.stamp(self._model, [], count_writes=self._frozen)
        return result, effect

    def _try_in_turn(
        self, line: list[RoutingDecision], key: CallKey, inputs: Sequence[Any], device: torch.device
    ) -> Any:
        """Make the call. A route that cannot be built here, or refuses these inputs, is passed over."""
        failure = None
        for route in line:
            route = route._replace(reason=failure or route.reason)
            restore = self._saved(inputs)  # a call that fails half way may already have written to them
            try:
                function = _on(device, _on(device, self._function)(route, device, inputs))
                result = function(*inputs)
            except _NeedsFreezing:
                failure = failure or f"the {route.target} may keep its own copy of the weights; {_FREEZE}"
                continue
            except Exception as error:
                if route.target == "reference" or isinstance(error, torch.OutOfMemoryError):
                    raise
                failure = failure or f"the {route.target} fails with {type(error).__name__}: {error!s:.300}"
                restore()
                continue
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
                self._side_effects.clear()
            self._routes[key] = route, function
            self._kit.count(route.target, route.reason)
            return result
        raise AssertionError("the reference ends every line")

    def _function(
        self, route: RoutingDecision, device: torch.device, inputs: Sequence[Any]
    ) -> Callable[..., Any]:
        if route.target == "reference":
            return self._reference
        file = self._kit.kernel if route.target == "kernel" else self._kit.seed
        assert file
        slot, form = (route._replace(reason=None), device), self._kit.forms[route.form]
        arguments = self._origin.construction.args[: form.arity]
        build = partial(building.build, file.module.ModelNew, arguments, device, form.dtype)
        values, learned = weights.named(self._model), list(weights.learned(self._model))
        if shares := bool(learned) and not self._frozen:
            # Each new layout is tried, since a kernel may repack for some sizes only.
            run = sharing.trial_call(self._kit, file.text, inputs)
            probe = self._kit.serializer.wrap(sharing.follows_shared_weights, device)
            if not probe(build, run, values, learned):
                raise _NeedsFreezing
        if slot not in self._instances:
            instance = build()
            if not shares:
                weights.copy_into(instance, values, learned)
            elif not sharing.share_weights(instance, values, learned):
                raise _NeedsFreezing
            self._instances[slot] = instance
        if route.target == "seed" and self._kit.seed_is_general:  # the user's own function, as they ship it
            return self._instances[slot]
        return self._kit.serializer.wrap(building.without_dropout(self._instances[slot], file.text), device)

    @cached_property
    def _alteration(self) -> str | None:
        alteration = self._origin.alteration(self._model, self._kit.problem.module.Model)
        self._checked_values = [] if alteration else [tensor.clone() for tensor in self._constants]
        return alteration

    def _obstacle(self, inputs: Sequence[Any]) -> str | None:
        if self._kit.overwrites:
            own = list(self._model.parameters()) if self._model._parameters or self._model._modules else []
            if self._kit.overlaps(inputs, own):
                return OVERLAPPING
        if state.has_global_hooks(self._model):
            return _HOOKED
        return "autocast is on" if torch.is_autocast_enabled(self._kit.machine.device) else None

    def _is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def _fall_back(self, reason: str, inputs: Sequence[Any]) -> Any:
        self._kit.count("reference", reason)
        return self._reference(*inputs)

    def _saved(self, inputs: Sequence[Any]) -> Callable[[], object]:
        """Return a function that puts back the present values of the inputs that are overwritten."""
        saved = [(tensor, tensor.clone()) for tensor in self._kit.written(inputs)]
        return lambda: [tensor.copy_(values) for tensor, values in saved]


def _on(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    """Kernels are built for the current GPU and launched on it, wherever their tensors are."""
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return function

    def call(*arguments: Any) -> Any:
        with torch.cuda.device(device):
            return function(*arguments)

    return call
