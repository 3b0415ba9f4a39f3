"""Routes the calls at one place: to a kernel that was judged for them, or else to the original.

A model on a GPU often waits for its host, so each microsecond on the way to a kernel is lost from its gain.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_compiling

from evolve.models.applying.graphs import GraphSite
from evolve.models.applying.kernel import Kernel, Route, needs_gradients
from evolve.models.manifest import Layout
from evolve.models.tracing.arguments import TENSOR, Opaque, layout_of, put_together, take_apart
from evolve.models.tracing.probe import prober
from evolve.models.tracing.state import Snapshot, has_inner_hooks, holder_of
from evolve.models.tracing.tracer import is_transformed
from evolve.runtime.guards import PLAIN_TENSORS
from evolve.tensors import weights
from evolve.tensors.spec import WIDEST_LOAD

_MOST_ROUTES = 1024  # a growing cache brings a new shape with every token
_UNJUDGED = "the kernel was not judged at these shapes, strides or dtypes"
_OPAQUE = "an argument is no plain tensor or constant"


class _Plan(NamedTuple):
    run: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
    used: list[int]  # of the module's weights
    result: Any  # its outline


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
        self._graph = GraphSite(module, kernels, self._find)
        self._routes: dict[Any, _Plan | str] = {}
        self._weights: dict[str, torch.Tensor] = {}
        self._snapshot = Snapshot(module)
        self._refresh()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if prober.is_active:
            return self._original(*args, **kwargs)
        if is_compiling():
            return self._graph.call(self._original, args, kwargs)
        if self._module is not None and self._snapshot.has_changed():
            self._refresh()
        tensors: list[torch.Tensor] = []
        held = [table[name] for table, name in self._holders]
        if not isinstance(route := self._route(args, kwargs, tensors, held), str):
            run, used, result = route
            tensors += [held[at] for at in used]
            if not needs_gradients(tensors):
                return run(tensors)[0] if result is TENSOR else put_together(result, iter(run(tensors)))
            route = "the call needs gradients"
        self._fallbacks[route] += 1
        return self._original(*args, **kwargs)

    def _route(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        held: list[torch.Tensor],
    ) -> _Plan | str:
        """Or why there is none. It puts the arguments' tensors into `tensors`."""
        if torch.is_autocast_enabled(self._device):
            return "autocast is on"
        if is_transformed():
            return "the call is under vmap or another transform"
        try:
            tensors += [one for one in args if type(one) in PLAIN_TENSORS]
            if not kwargs and len(tensors) == len(args):
                key: list[Any] = [len(args)]
            else:
                tensors.clear()
                key = [repr(take_apart((args, kwargs), tensors))]  # as values, 2 and 2.0 are equal
            for one in tensors + held:
                key += one.shape, one.stride(), one.dtype, one.device, one.data_ptr() % WIDEST_LOAD
        except (Opaque, RuntimeError):  # a sparse or nested tensor has no strides
            return _OPAQUE
        if (route := self._routes.get(frozen := tuple(key))) is None:
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            route = self._routes[frozen] = self._plan((args, kwargs), held)
        return route

    def _plan(self, arguments: Any, held: list[torch.Tensor]) -> _Plan | str:
        tensors: list[torch.Tensor] = []
        try:
            outline = take_apart(arguments, tensors)
        except Opaque:
            return _OPAQUE
        if len(devices := {one.device for one in tensors or held}) != 1:
            return _UNJUDGED
        route = self._find(outline, list(map(_true_layout, tensors)), device := devices.pop())
        if isinstance(route, str):
            return route
        used = [list(self._weights).index(name) for name in route.weights]
        return _Plan(route.kernel.runner(route.case, device), used, route.result)

    def _refresh(self) -> None:
        """The module may now have other tensors, or compute something else."""
        module = self._module
        found = {} if module is None else weights.named(module)
        if list(found) != list(self._weights) or not self._snapshot.has_same_settings():
            self._routes.clear()
        self._weights = found
        self._holders = [] if module is None else [holder_of(module, name) for name in self._weights]
        self._snapshot = Snapshot(module)

    def _find(self, outline: Any, layouts: Sequence[Layout], device: torch.device) -> Route | str:
        options = [
            (kernel, number, case)
            for kernel in self._kernels
            for number, case in enumerate(kernel.problem.cases)
            if list(case.inputs[: len(layouts)]) == list(layouts)
        ]
        if not options or device.type != self._device:
            return _UNJUDGED
        self._refresh()
        if self._module is not None and has_inner_hooks(self._module):
            return "a part of the module has hooks"
        found = prober.probe(self._original, self._module, self._weights, outline, layouts, device)
        options = [one for one in options if found and one[0].problem.program == found.program]
        if not (found and options):
            return "the call computes something other than the kernel"
        held = [_true_layout(one) for name in found.weights if (one := self._weights[name]).device == device]
        for kernel, number, case in options:
            if list(case.inputs[len(layouts) :]) == held:
                return kernel.machine.why_unsupported(device) or Route(
                    kernel, number, found.weights, found.result
                )
        return _UNJUDGED


def _true_layout(tensor: torch.Tensor) -> Layout:
    """Memory that PyTorch did not allocate, such as a mapped file, may start anywhere."""
    if tensor.layout is not torch.strided:
        return Layout(str(tensor.layout), (), ())
    return layout_of(tensor)._replace(lead=tensor.data_ptr() % WIDEST_LOAD // tensor.itemsize)
