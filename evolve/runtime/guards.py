"""Checks what a kernel may rely on: the layout of each tensor, the other arguments, and the machine."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch

from evolve.tensors import trees, weights
from evolve.tensors.spec import WIDEST_LOAD, TensorSpec

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SCALAR_TYPES = (bool, int, float, str, torch.dtype, type(None))


class CallPattern(NamedTuple):
    """The calls that were judged around one shape. `call` takes a size from each range."""

    ranges: Sequence[range]
    call: Callable[..., dict[str, Any]]  # as `describe` gives it; a type stands for any of its values
    arity: int  # of the constructor, as the judge called it
    dtype: torch.dtype | None = None  # that the judge converted the model to

    def admits(self, seen: dict[str, Any]) -> bool:
        """Return whether a call, as `describe` gives it, is one of the judged calls."""
        groups = (leaf.shape if type(leaf) is TensorSpec else [leaf] for leaf in seen.values())
        integers = {value for group in groups for value in group if type(value) is int}
        choices = ([size for size in integers if size in sizes] for sizes in self.ranges)
        return any(_agree(self.call(*sizes), seen, _matches) for sizes in product(*choices))

    def resembles(self, seen: dict[str, Any]) -> bool:
        """Return whether a call differs from the judged calls in its sizes at most."""
        return _agree(self.call(*(sizes[-1] for sizes in self.ranges)), seen, _resembles)


class Machine(NamedTuple):
    """The kind of device that a kernel was judged on."""

    device: str
    architecture: str
    processors: int = 0  # a kernel whose blocks wait for each other would hang on a GPU with fewer

    def why_unsupported(self, device: torch.device) -> str | None:
        """Return why a device cannot run the kernel, or None if it can."""
        if device.type == "cpu":
            architecture, processors = torch.backends.cpu.get_cpu_capability(), 0
        else:
            gpu = torch.cuda.get_device_properties(device)
            architecture, processors = f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count
        if architecture != self.architecture:
            return f"the architecture is {architecture}, not {self.architecture}"
        return f"the GPU has fewer than {self.processors} SMs" if processors < self.processors else None


def describe(model: torch.nn.Module, construction: inspect.BoundArguments, inputs: Sequence[Any]) -> Any:
    """Return a call's leaves by path. The weights' shapes follow from the constructor's arguments."""
    leaves = trees.leaves([*construction.args, construction.kwargs], "init") | trees.leaves(inputs, "input")
    dtypes = {str(weight.dtype) for weight in weights.named(model).values()}
    return {path: _leaf(leaf) for path, leaf in leaves.items()} | {"weights": ", ".join(sorted(dtypes))}


def bind(constructor: Callable[..., None], *arguments: Any, **keywords: Any) -> inspect.BoundArguments:
    """Bind a constructor's arguments with the defaults filled in, so that their spelling does not matter."""
    signature = inspect.signature(constructor)
    bound = signature.replace(parameters=list(signature.parameters.values())[1:]).bind(*arguments, **keywords)
    bound.apply_defaults()
    return bound


def call_key(values: Iterable[Any]) -> tuple[Any, ...]:
    """Return a key that is equal for calls that take the same route.

    This runs for every call, so it is one hand-written loop that builds no paths and no `TensorSpec`.
    """
    return tuple(
        [
            (value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % WIDEST_LOAD)
            if type(value) in PLAIN_TENSORS and value.layout is torch.strided
            else call_key(value.items() if isinstance(value, Mapping) else value)
            if isinstance(value, trees.CONTAINERS)
            else (type(value), _leaf(value))
            for value in values
        ]
    )


def plain_tensors(tree: Any) -> list[torch.Tensor]:
    """Return the ordinary dense tensors among some arguments. No other kind ever reaches a kernel."""
    tensors = trees.tensor_list(tree)
    return [tensor for tensor in tensors if type(tensor) in PLAIN_TENSORS and tensor.layout is torch.strided]


def _leaf(value: Any) -> Any:
    """Return a comparable description of one argument."""
    if type(value) in PLAIN_TENSORS and value.layout is torch.strided:
        return TensorSpec.of(value, by_address=True)
    if isinstance(value, _SCALAR_TYPES):
        return value
    if isinstance(value, torch.Tensor):
        return "an unusual tensor"
    return getattr(value, "__qualname__", None) or repr(value)


def _agree(judged: dict[str, Any], seen: dict[str, Any], test: Callable[[Any, Any], bool]) -> bool:
    return judged.keys() == seen.keys() and all(test(judged[path], seen[path]) for path in seen)


def _matches(judged: Any, seen: Any) -> bool:
    if type(judged) is type(seen) is TensorSpec:
        return bool(judged.matches(seen))
    return judged is type(seen) or (type(judged) is type(seen) and bool(judged == seen))


def _resembles(judged: Any, seen: Any) -> bool:
    if type(judged) is type(seen) is TensorSpec:
        return bool(judged.resembles(seen))
    return type(judged) is type(seen) is int or _matches(judged, seen)
