"""Sends a call to the evolved kernel if such calls were judged, else to the seed or the reference."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from evolve.runtime import building, side_effects, state, weight_sharing
from evolve.runtime.bundle import OVERLAPPING, ExportBundle, InitialState
from evolve.runtime.guards import call_key, describe
from evolve.tensors import trees, weights

_MAX_ROUTES = 16_384
_FREEZE = "if the model's tensors no longer change, call its freeze()"
_CAPTURING = f"nothing can be checked while a CUDA graph is captured; {_FREEZE}, and warm it up"
_HOOKED = "a hook is registered for all modules"


class RoutingDecision(NamedTuple):
    """Where a call goes, and why if that is not the kernel."""

    target: str  # kernel, seed or reference
    reason: str | None = None
    pattern: int = 0  # the index of the call pattern that the kernel or the seed is built for


class CallKey(NamedTuple):
    """A key that is equal for calls that take the same route."""

    inputs: tuple[Any, ...]
    obstacle: str | None  # what keeps the call from the kernel, whatever its layout
    modes: tuple[bool, ...]


class _NeedsFreezing(Exception):
    """A kernel would go on with stale weights after a write that PyTorch does not count."""


class Router:
    """Routes one model's calls. The kernel reads the model's own weights, or a copy if they are `frozen`."""

    def __init__(
        self, bundle: ExportBundle, model: nn.Module, initial: InitialState, *, frozen: bool
    ) -> None:
        self._bundle = bundle
        self._model = model
        self._initial = initial
        self._frozen = frozen
        self._reference = partial(bundle.problem.module.Model.forward, model)
        self.refresh()

    def refresh(self) -> None:
        """Forget all routes and kernel instances, so that the next call checks the model again."""
        if self._frozen:
            state.count_loads(self._model)
        self._stamp: list[Any] | None = None
        self._routes: dict[CallKey, tuple[RoutingDecision, Callable[..., Any]]] = {}
        self._instances: dict[tuple[RoutingDecision, torch.device], Callable[..., Any]] = {}
        self._side_effects: dict[Any, str | None] = {}  # by the modes and the arguments that are no tensors
        # Any write may escape PyTorch's count, so these are compared with their values before each call.
        self._constants = [] if self._frozen else list(state.constants(self._model).values())
        self._checked_values: list[torch.Tensor] = []
        vars(self).pop("_alteration", None)

    def call(self, inputs: Sequence[Any]) -> Any:
        """Make a call by its cached route, or find one. This is the hot path."""
        modes: list[bool] = []
        if (stamp := state.stamp(self._model, modes, count_writes=self._frozen)) != self._stamp:
            self.refresh()
            self._stamp = stamp
        key = CallKey(call_key(inputs), self._obstacle(inputs), tuple(modes))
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
        self._bundle.count(route.target, route.reason)
        return function(*inputs)

    def _first_call(self, key: CallKey, inputs: Sequence[Any]) -> Any:
        """Find the route for a new kind of call, and make the call."""
        tensors = weights.named(self._model)
        needs_trial = self._bundle.mentions_dropout or (tensors and not self._frozen)
        if needs_trial and self._is_capturing():
            return self._fall_back(_CAPTURING, inputs)
        everything = trees.tensor_list([inputs, tensors])
        devices = list(dict.fromkeys(tensor.device for tensor in everything)) or [torch.device("cpu")]
        routes = self._possible_routes(inputs, devices, key.obstacle)
        context = call_key(trees.map_tensors(lambda _: None, inputs)), key.modes
        if routes[0].target != "reference" and context not in self._side_effects:
            result, self._side_effects[context] = self._watch_reference(inputs, devices[0])
            if effect := self._side_effects[context]:
                self._bundle.count("reference", effect)
                return result
        if effect := self._side_effects.get(context):
            routes = [RoutingDecision("reference", effect)]
        return self._call_first_working(routes, key, inputs, devices[0])

    def _possible_routes(
        self, inputs: Sequence[Any], devices: Sequence[torch.device], obstacle: str | None
    ) -> list[RoutingDecision]:
        """Return the routes that a call may take, the best first."""
        bundle = self._bundle
        if devices[0].type != bundle.machine.device:
            return [RoutingDecision("reference", f"the tensors are not on {bundle.machine.device}")]
        if building.modes(self._model, bundle.problem.text) != self._initial.modes:
            return [
                RoutingDecision("reference", "the model is not in the mode (train or eval) that was judged")
            ]
        if obstacle in (OVERLAPPING, _HOOKED):  # the user's own kernel may be no more right there than ours
            return [RoutingDecision("reference", obstacle)]
        if reason := side_effects.of_layers(self._model, frozen=self._frozen) or self._alteration:
            return [RoutingDecision("reference", reason)]
        seen = describe(self._model, self._initial.construction, inputs)
        patterns = list(enumerate(bundle.patterns))
        judged = [number for number, pattern in patterns if pattern.admits(seen)]
        unusual = obstacle or ("the tensors are on several devices" if len(devices) > 1 else None)
        reason = unusual or bundle.machine.why_unsupported(devices[0])
        reason = reason or (
            None if judged else "these shapes, strides, alignments, dtypes or arguments were not judged"
        )
        similar = [number for number, pattern in patterns if not unusual and pattern.resembles(seen)]
        for_seed = [0] if bundle.seed_is_general else similar if bundle.seed else []
        return [
            *([] if reason else [RoutingDecision("kernel", pattern=judged[0])]),
            *(RoutingDecision("seed", reason, pattern) for pattern in for_seed[:1]),
            RoutingDecision("reference", reason),
        ]

    def _watch_reference(self, inputs: Sequence[Any], device: torch.device) -> tuple[Any, str | None]:
        """Run the reference if it may have a side effect. If it has none, undo the call."""
        has_state = self._constants or next(self._model.buffers(), None) is not None
        if not (self._bundle.mentions_dropout or (has_state and not self._frozen)):
            return None, None
        restore, call = self._save_overwritten(inputs), partial(self._reference, *inputs)
        result, effect = side_effects.observe(call, self._model, device, frozen=self._frozen)
        if not effect:
            restore()
            self._stamp = state.stamp(self._model, [], count_writes=self._frozen)
        return result, effect

    def _call_first_working(
        self, routes: list[RoutingDecision], key: CallKey, inputs: Sequence[Any], device: torch.device
    ) -> Any:
        """Make the call. A route that cannot be built here, or refuses these inputs, is skipped."""
        failure = None
        for route in routes:
            route = route._replace(reason=failure or route.reason)
            restore = self._save_overwritten(inputs)  # a call may write to them before it fails
            try:
                function = _on_device(device, _on_device(device, self._function)(route, device, inputs))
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
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
                self._side_effects.clear()
            self._routes[key] = route, function
            self._bundle.count(route.target, route.reason)
            return result
        raise AssertionError("the reference is always the last route")

    def _function(
        self, route: RoutingDecision, device: torch.device, inputs: Sequence[Any]
    ) -> Callable[..., Any]:
        """Return the callable for a route, and build its model on first use."""
        if route.target == "reference":
            return self._reference
        file = self._bundle.kernel if route.target == "kernel" else self._bundle.seed
        assert file
        slot, pattern = (route._replace(reason=None), device), self._bundle.patterns[route.pattern]
        arguments = self._initial.construction.args[: pattern.arity]
        build = partial(building.build, file.module.ModelNew, arguments, device, pattern.dtype)
        values, learned = weights.named(self._model), list(weights.learned(self._model))
        if shares := bool(learned) and not self._frozen:
            # Each new layout is tried, since a kernel may repack for some sizes only.
            run = weight_sharing.trial_call(self._bundle, file.text, inputs)
            probe = self._bundle.serializer.wrap(weight_sharing.follows_shared_weights, device)
            if not probe(build, run, values, learned):
                raise _NeedsFreezing

        def with_weights() -> nn.Module:
            instance = build()
            if not shares:
                weights.copy_into(instance, values, learned)
            elif not weight_sharing.share_weights(instance, values, learned):
                raise _NeedsFreezing
            return instance

        if slot not in self._instances:
            fixed = self._bundle.fixed_inputs
            self._instances[slot] = (
                weight_sharing.PerFixedInputs(with_weights, fixed) if fixed else with_weights()
            )
        if route.target == "seed" and self._bundle.seed_is_general:  # it runs as the user ships it
            return self._instances[slot]
        return self._bundle.serializer.wrap(
            building.without_dropout(self._instances[slot], file.text), device
        )

    @cached_property
    def _alteration(self) -> str | None:
        alteration = self._initial.alteration(self._model, self._bundle.problem.module.Model)
        self._checked_values = [] if alteration else [tensor.clone() for tensor in self._constants]
        return alteration

    def _obstacle(self, inputs: Sequence[Any]) -> str | None:
        """Return what keeps a call from the kernel, whatever its layouts are."""
        if self._bundle.overwrites:
            own = list(self._model.parameters()) if self._model._parameters or self._model._modules else []
            if self._bundle.overlaps(inputs, own):
                return OVERLAPPING
        if state.has_global_hooks(self._model):
            return _HOOKED
        return "autocast is on" if torch.is_autocast_enabled(self._bundle.machine.device) else None

    def _is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def _fall_back(self, reason: str, inputs: Sequence[Any]) -> Any:
        self._bundle.count("reference", reason)
        return self._reference(*inputs)

    def _save_overwritten(self, inputs: Sequence[Any]) -> Callable[[], object]:
        """Return a function that puts back the present values of the inputs that are overwritten."""
        saved = [(tensor, tensor.clone()) for tensor in self._bundle.written(inputs)]
        return lambda: [tensor.copy_(values) for tensor, values in saved]


def _on_device(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function to run with `device` current, because kernels build and launch on the current GPU."""
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return function

    def call(*arguments: Any) -> Any:
        with torch.cuda.device(device):
            return function(*arguments)

    return call
