"""Routes the calls at one place: to a kernel that was judged for them, or else to the original."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import nn

from evolve.export.carried.layouts import key_of
from evolve.fitness import weights
from evolve.fitness.strides import WIDEST_LOAD
from evolve.models.applying.kernel import Kernel, run_in_graph
from evolve.models.applying.probe import prober
from evolve.models.manifest import Layout
from evolve.models.tracing.arguments import Opaque, layout_of, put_together, take_apart
from evolve.models.tracing.state import attributes_of, has_inner_hooks, identities

_MOST_ROUTES = 1024  # a growing cache brings a new shape with every token
_UNJUDGED = "the kernel was not judged at these shapes, strides or dtypes"
_numbers = count()
_sites: "WeakValueDictionary[str, Site]" = WeakValueDictionary()


class Route(NamedTuple):
    kernel: Kernel
    case: int
    weights: tuple[str, ...]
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
        self._graph_cases = [
            [(getattr(torch, one.dtype), one.shape, one.strides) for one in case.inputs]
            for kernel in kernels
            if kernel.in_graphs
            for case in kernel.problem.cases
        ]
        self._layouts = [case.inputs for one in kernels if one.in_graphs for case in one.problem.cases]
        self._handle = f"site {next(_numbers)}"
        _sites[self._handle] = self
        self._forget()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if prober.is_active:
            return self._original(*args, **kwargs)
        if torch.compiler.is_compiling():
            return self._call_in_graph(args, kwargs)
        tensors: list[torch.Tensor] = []
        if isinstance(route := self._route(args, kwargs, tensors), Route):
            tensors += [self._weights[name] for name in route.weights]
            if not _needs_gradients(tensors):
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
        try:
            outline = take_apart((args, kwargs), tensors)
        except Opaque:
            return "an argument is no plain tensor or constant"
        if identities(attributes_of(self._modules)) != self._identities or len(self._routes) > _MOST_ROUTES:
            self._forget()
        key = outline, key_of(tensors), key_of(self._weights.values())
        if (route := self._routes.get(key)) is None:
            devices = {one.device for one in tensors or self._weights.values()}
            route = (
                self._find(outline, list(map(_true_layout, tensors)), *devices)
                if len(devices) == 1
                else _UNJUDGED
            )
            self._routes[key] = route
        return route

    def _forget(self) -> None:
        """The module may now compute something else, or with other tensors."""
        self._modules = list(self._module.modules()) if self._module else []
        self._weights = weights.named(self._module) if self._module else {}
        self._attributes = attributes_of(self._modules)
        self._identities = identities(self._attributes)
        self._routes: dict[Any, Route | str] = {}

    def _find(self, outline: Any, layouts: Sequence[Layout], device: torch.device) -> Route | str:
        options = [
            (kernel, number, case)
            for kernel in self._kernels
            for number, case in enumerate(kernel.problem.cases)
            if list(case.inputs[: len(layouts)]) == list(layouts)
        ]
        if not options or device.type != self._device:
            return _UNJUDGED
        if self._module and has_inner_hooks(self._module):
            return "a part of the module has hooks"
        found = prober.probe(self._original, self._module, self._weights, outline, layouts, device)
        options = [one for one in options if found and one[0].problem.program == found.program]
        if not (found and options):
            return "the call computes something other than the kernel"
        held = [self._weights[name] for name in found.weights]
        for kernel, number, case in options:
            if list(case.inputs[len(layouts) :]) == [
                _true_layout(one) for one in held if one.device == device
            ]:
                return kernel.machine.lack_of(device) or Route(kernel, number, found.weights, found.result)
        return _UNJUDGED

    def _call_in_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch.compile traces this, and so guards on the layouts that it compares."""
        if self._graph_cases and not torch.is_autocast_enabled(self._device) and _is_plain((args, kwargs)):
            tensors: list[torch.Tensor] = []
            outline = take_apart((args, kwargs), tensors)
            is_training = self._module is not None and self._module.training
            for number, case in enumerate(self._graph_cases):
                if tensors and len(tensors) <= len(case) and all(map(_is_laid_out, tensors, case)):
                    route = _graph_route(
                        self._handle, outline, number, len(tensors), tensors[0].device, is_training
                    )
                    if route:
                        handle, shape, names, result = route
                        inputs = tensors + [reduce(getattr, name.split("."), self._module) for name in names]
                        if not _needs_gradients(inputs):
                            return put_together(result, iter(run_in_graph(handle, shape, inputs)))
        return self._original(*args, **kwargs)


@torch.compiler.assume_constant_result
def _graph_route(handle: str, outline: Any, case: int, arity: int, device: torch.device, _: bool) -> Any:
    site = _sites[handle]
    site._forget()
    route = site._find(outline, site._layouts[case][:arity], device)
    if isinstance(route, str) or not route.kernel.in_graphs:
        return ()
    return route.kernel.handle, route.case, route.weights, route.result


def _is_plain(value: Any) -> bool:
    try:
        take_apart(value, [])
    except Opaque:
        return False
    return True


def _is_laid_out(tensor: torch.Tensor, layout: tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]) -> bool:
    dtype, shape, strides = layout
    if tensor.dtype != dtype or tensor.ndim != len(shape):
        return False
    for at, size in enumerate(shape):
        if tensor.size(at) != size or (size > 1 and tensor.stride(at) != strides[at]):
            return False
    return True


def _true_layout(tensor: torch.Tensor) -> Layout:
    """Memory that PyTorch did not allocate, such as a mapped file, may start anywhere."""
    if tensor.layout is not torch.strided:
        return Layout(str(tensor.layout), (), ())
    return layout_of(tensor)._replace(lead=tensor.data_ptr() % WIDEST_LOAD // tensor.itemsize)


def _needs_gradients(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any([one.requires_grad for one in tensors])  # noqa: C419
