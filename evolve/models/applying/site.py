"""Routes the calls at one place: to a kernel that was judged for them, or else to the original."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from evolve.export.carried.layouts import key_of
from evolve.fitness import weights
from evolve.fitness.strides import WIDEST_LOAD
from evolve.models.applying.graphs import GraphSite
from evolve.models.applying.kernel import Kernel, Route, needs_gradients
from evolve.models.manifest import Layout
from evolve.models.tracing.arguments import Opaque, layout_of, put_together, take_apart
from evolve.models.tracing.probe import prober
from evolve.models.tracing.state import Snapshot, has_inner_hooks
from evolve.models.tracing.tracer import is_transformed

_MOST_ROUTES = 1024  # a growing cache brings a new shape with every token
_UNJUDGED = "the kernel was not judged at these shapes, strides or dtypes"


class Site:
    """`module` is given where `original` is its `forward`."""

    def __init__(
        self,
        original: Callable[..., Any],
        module: nn.Module | None,
        kernels: Sequence[Kernel],
        fallbacks: Counter[str],
    ) -> None:
        self._original = original
        self._module = module
        self._kernels = kernels
        self._fallbacks = fallbacks
        self._device = kernels[0].machine.device
        self._graph = GraphSite(module, kernels, self._find_afresh)
        self._routes: dict[Any, Route | str] = {}
        self._snapshot = Snapshot(module)
        self._refresh()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if prober.is_active:
            return self._original(*args, **kwargs)
        if torch.compiler.is_compiling():
            return self._graph.call(self._original, args, kwargs)
        tensors: list[torch.Tensor] = []
        if isinstance(route := self._route(args, kwargs, tensors), Route):
            tensors += [self._weights[name] for name in route.weights]
            if not needs_gradients(tensors):
                return put_together(route.result, iter(route.kernel.run(route.case, tensors)))
            route = "the call needs gradients"
        self._fallbacks[route] += 1
        return self._original(*args, **kwargs)

    def _route(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> Route | str:
        """Or why there is none."""
        if torch.is_autocast_enabled(self._device):
            return "autocast is on"
        if is_transformed():
            return "the call is under vmap or another transform"
        try:
            outline = take_apart((args, kwargs), tensors)
        except Opaque:
            return "an argument is no plain tensor or constant"
        if self._snapshot.has_changed() or len(self._routes) > _MOST_ROUTES:
            self._refresh()
        key = outline, key_of(tensors), key_of(self._weights.values())
        if (route := self._routes.get(key)) is None:
            devices = {one.device for one in tensors or self._weights.values()}
            layouts = list(map(_true_layout, tensors))
            route = self._find(outline, layouts, devices.pop()) if len(devices) == 1 else _UNJUDGED
            self._routes[key] = route
        return route

    def _refresh(self) -> None:
        """The module may now have other tensors, or compute something else."""
        if len(self._routes) > _MOST_ROUTES or not self._snapshot.has_same_settings():
            self._routes = {}
        self._weights = {} if self._module is None else weights.named(self._module)
        self._snapshot = Snapshot(self._module)

    def _find_afresh(self, outline: Any, layouts: Sequence[Layout], device: torch.device) -> Route | str:
        self._refresh()
        return self._find(outline, layouts, device)

    def _find(self, outline: Any, layouts: Sequence[Layout], device: torch.device) -> Route | str:
        options = [
            (kernel, number, case)
            for kernel in self._kernels
            for number, case in enumerate(kernel.problem.cases)
            if list(case.inputs[: len(layouts)]) == list(layouts)
        ]
        if not options or device.type != self._device:
            return _UNJUDGED
        if self._module is not None and has_inner_hooks(self._module):
            return "a part of the module has hooks"
        found = prober.probe(self._original, self._module, self._weights, outline, layouts, device)
        options = [one for one in options if found and one[0].problem.program == found.program]
        if not (found and options):
            return "the call computes something other than the kernel"
        held = [_true_layout(one) for name in found.weights if (one := self._weights[name]).device == device]
        for kernel, number, case in options:
            if list(case.inputs[len(layouts) :]) == held:
                return kernel.machine.lack_of(device) or Route(kernel, number, found.weights, found.result)
        return _UNJUDGED


def _true_layout(tensor: torch.Tensor) -> Layout:
    """Memory that PyTorch did not allocate, such as a mapped file, may start anywhere."""
    if tensor.layout is not torch.strided:
        return Layout(str(tensor.layout), (), ())
    return layout_of(tensor)._replace(lead=tensor.data_ptr() % WIDEST_LOAD // tensor.itemsize)
