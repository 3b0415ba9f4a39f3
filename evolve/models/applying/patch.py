"""Puts sites at a model's places, and takes them out again."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from evolve.models.applying.kernel import Kernel
from evolve.models.applying.site import Site
from evolve.models.manifest import Place
from evolve.models.tracing.helpers import Diversion, helpers_of
from evolve.models.tracing.names import function_named
from evolve.models.tracing.state import forward_set


class Patch:
    """It can be put on many times, and keeps what it has learnt of the calls."""

    def __init__(self, model: nn.Module, kernels: Sequence[Kernel]) -> None:
        self.kernels = kernels
        self.fallbacks = Counter[str]()
        self.missing: list[Place] = []  # from this model
        modules = dict(model.named_modules(remove_duplicate=False))
        found: dict[nn.Module, dict[Place, list[Kernel]]] = defaultdict(lambda: defaultdict(list))
        for kernel in kernels:
            for place in kernel.problem.places:
                module = modules.get(place.module)
                if module is None or (place.kind == "helper" and place.function not in helpers_of(module)):
                    self.missing.append(place)
                else:
                    found[module][place].append(kernel)
        self._forwards = {module: Forward(module, places, self) for module, places in found.items()}
        self._stack = ExitStack()

    def put_on(self) -> None:
        for module, forward in self._forwards.items():
            self._stack.enter_context(forward.installed(module))

    def take_off(self) -> None:
        self._stack.close()

    @contextmanager
    def on(self) -> Iterator[None]:
        self.put_on()
        try:
            yield
        finally:
            self.take_off()


class Forward:
    """Stands in for one module's `forward`."""

    def __init__(self, module: nn.Module, places: Mapping[Place, list[Kernel]], patch: Patch) -> None:
        fallbacks = patch.fallbacks
        self._patch = patch  # it would come off if it were collected
        self._original = module.forward
        self._plain = module.__dict__.get("forward") or partial(type(module).forward, module)
        self._is_on = False
        self._helpers: list[tuple[Diversion, Site]] = []
        self._operators: dict[Any, Site] = {}
        self._whole: Site | None = None
        self._has_graph_operators = any(
            one.in_graphs for place, kernels in places.items() if place.kind == "operator" for one in kernels
        )
        for place, kernels in places.items():
            if place.kind == "forward":
                self._whole = Site(self._call_parts, module, kernels, fallbacks)
            elif place.kind == "helper":
                diversion = Diversion.at(helpers_of(module)[place.function], place.function)
                self._helpers.append((diversion, Site(diversion.original, None, kernels, fallbacks)))
            else:
                function = function_named(place.function)
                self._operators[function] = Site(function, None, kernels, fallbacks)
        update_wrapper(self, self._original, updated=())  # `generate` reads the signature

    @contextmanager
    def installed(self, module: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for diversion, _ in self._helpers:
                stack.enter_context(diversion.to(None))
            stack.enter_context(forward_set(module, self))
            self._is_on = True
            try:
                yield
            finally:
                self._is_on = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on:
            return self._original(*args, **kwargs)
        if self._whole is not None:
            return self._whole(*args, **kwargs)
        return self._call_parts(*args, **kwargs)

    def _call_parts(self, /, *args: Any, **kwargs: Any) -> Any:
        before = [diversion.target for diversion, _ in self._helpers]
        for diversion, site in self._helpers:
            diversion.target = site
        try:
            if not (self._has_graph_operators if torch.compiler.is_compiling() else self._operators):
                return self._original(*args, **kwargs)
            with _Operators(self._operators):
                return self._original(*args, **kwargs)
        finally:
            for (diversion, _), target in zip(self._helpers, before, strict=True):
                diversion.target = target

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, or a pickle, is of the original."""
        return partial, (self._plain,)


class _Operators(TorchFunctionMode):
    def __init__(self, sites: Mapping[Any, Site]) -> None:
        super().__init__()
        self._sites = sites

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._sites.get(func, func)(*args, **(kwargs or {}))
