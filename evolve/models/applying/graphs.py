"""Routes a call while torch.compile traces it. A kernel is traced too, or is one opaque operator."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from evolve.models.applying.kernel import Kernel, Route, needs_gradients
from evolve.models.manifest import Layout
from evolve.models.tracing.arguments import Opaque, empty, layout_of, put_together, take_apart
from evolve.tensors.spec import WIDEST_LOAD
from evolve.tensors.strides import laid_out_like

Finder = Callable[[Any, Sequence[Layout], torch.device], Route | str]
# A graph holds only constants, so it knows our objects by name.
_numbers = count()
_sites: "WeakValueDictionary[str, GraphSite]" = WeakValueDictionary()
_kernels: "WeakValueDictionary[str, Kernel]" = WeakValueDictionary()


class GraphSite:
    def __init__(self, module: nn.Module | None, kernels: Sequence[Kernel], find: Finder) -> None:
        self.find = find
        self.layouts = [case.inputs for one in kernels if one.in_graphs for case in one.problem.cases]
        self.module = module
        self._device = kernels[0].machine.device
        self._cases = [
            [(getattr(torch, one.dtype), one.shape, one.strides) for one in case] for case in self.layouts
        ]
        self._name = f"site {next(_numbers)}"
        _sites[self._name] = self

    def call(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The compiler guards on all that this reads."""
        if not self._cases or torch.is_autocast_enabled(self._device):
            return original(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        try:
            outline = take_apart((args, kwargs), tensors)
        except Opaque:
            return original(*args, **kwargs)
        for number, case in enumerate(self._cases):
            if not (0 < len(tensors) <= len(case) and all(map(_is_laid_out, tensors, case))):
                continue
            route, settings = getattr(
                self, _route(self._name, outline, number, len(tensors), tensors[0].device)
            )
            # They are as the route has just found them. Reading them makes a later change compile anew.
            if all([_at(self.module, path) == value for path, value in settings]) and route:  # noqa: C419
                run, weights, result = route
                inputs = tensors + [_at(self.module, name) for name in weights]
                if not needs_gradients(inputs):
                    return put_together(result, iter(run(inputs)))
        return original(*args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _route(name: str, outline: Any, case: int, arity: int, device: torch.device) -> str:
    """It may return nothing nested, so it leaves the route in an attribute of the site, and names that."""
    site = _sites[name]
    route = site.find(outline, site.layouts[case][:arity], device)
    found = None
    if isinstance(route, Route) and route.kernel.in_graphs:
        found = _entry(route.kernel, route.case, device), route.weights, route.result
    setattr(site, attribute := f"route_{next(_numbers)}", (found, _settings(site.module)))
    return attribute


def _entry(kernel: Kernel, case: int, device: torch.device) -> Callable[..., list[torch.Tensor]]:
    if kernel.in_graphs == "traced":
        runner = kernel.runner(case, device)
        runner.calls += 1  # for a graph has no Python left in which to count
        return runner.traced
    known = (name for name, one in _kernels.items() if one is kernel)
    handle = next(known, None) or f"{kernel.problem.name} {next(_numbers)}"
    _kernels[handle] = kernel
    return partial(torch.ops.evolve.run.default, handle, case)


def _settings(module: nn.Module | None) -> tuple[tuple[str, Any], ...]:
    return tuple(
        (f"{path}.{name}".lstrip("."), value)
        for path, part in (() if module is None else module.named_modules())
        for name, value in vars(part).items()
        if type(value) in (bool, int, float, str) and not name.startswith("_")
    )


def _at(module: Any, path: str) -> Any:
    return reduce(getattr, path.split("."), module)


def _is_laid_out(tensor: torch.Tensor, layout: tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]) -> bool:
    dtype, shape, strides = layout
    if tensor.dtype != dtype or tensor.ndim != len(shape):
        return False
    for at, size in enumerate(shape):
        if tensor.size(at) != size or (size > 1 and tensor.stride(at) != strides[at]):
            return False
    return True


def _run(handle: str, case: int, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A compiled graph keeps the strides, but not always the alignment."""
    kernel = _kernels[handle]
    judged = zip(inputs, kernel.problem.cases[case].inputs, strict=True)
    return kernel.runner(case, inputs[0].device)([_as_judged(one, layout) for one, layout in judged])


def _as_judged(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    is_aligned = tensor.data_ptr() % WIDEST_LOAD == layout.lead * tensor.itemsize
    if is_aligned and (tensor.stride() == layout.strides or layout_of(tensor).strides == layout.strides):
        return tensor
    return laid_out_like(empty(layout, torch.device("meta")), tensor.clone())


def _run_on_fakes(handle: str, case: int, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [
        inputs[0].new_empty_strided(one.shape, one.strides, dtype=getattr(torch, one.dtype))
        for one in _kernels[handle].problem.cases[case].results
    ]


_library = torch.library.Library("evolve", "FRAGMENT")
_library.define(
    "run(str kernel, int shape, Tensor[] inputs) -> Tensor[]", tags=[torch.Tag.needs_exact_strides]
)
_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("evolve::run", _run_on_fakes, lib=_library)
