"""Keeps a kernel from computing with stale weights, be they the model's own or fixed inputs."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from evolve.runtime import building
from evolve.runtime.bundle import ExportBundle
from evolve.runtime.guards import plain_tensors
from evolve.tensors import trees, weights
from evolve.tensors.spec import TensorSpec, is_float8
from evolve.tensors.strides import clone_with_layout, laid_out_like
from evolve.tensors.tolerance import widened

Tensors = dict[str, torch.Tensor]
_TIMES_NOISE = 4  # how far two runs may differ, over what two runs of one instance do, as with float atomics


class _Instance(NamedTuple):
    """A kernel's model, for one set of fixed inputs."""

    model: nn.Module
    versions: list[int]
    storages: list[object]  # weak references, which forget it when one of the tensors is freed


class PerFixedInputs:
    """Gives each set of fixed inputs a model of its own, which may keep what it has computed from them."""

    def __init__(self, build: Callable[[], nn.Module], positions: Collection[int]) -> None:
        self._build = build
        self._positions = positions
        self._instances: dict[object, _Instance] = {}

    def __call__(self, *inputs: Any) -> Any:
        """Make a call. A write to a fixed input that PyTorch counts gives it a new model."""
        tensors = plain_tensors([inputs[at] for at in self._positions])
        key = tuple((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors)
        versions = [0 if tensor.is_inference() else tensor._version for tensor in tensors]
        instance = self._instances.get(key)
        if instance is None or instance.versions != versions:
            storages: list[object] = [
                weakref.ref(tensor.untyped_storage(), lambda _: self._instances.pop(key, None))
                for tensor in tensors
            ]
            instance = self._instances[key] = _Instance(self._build(), versions, storages)
        return instance.model(*inputs)


def share_weights(instance: nn.Module, values: Tensors, learned: Collection[str]) -> bool:
    """Point a kernel's learned weights at the memory of `values`. Return False if a layout differs."""
    places, _ = weights.match_tensors(instance, values, list(learned))
    with torch.inference_mode(False), torch.no_grad():
        for name, place in places.items():
            value = values[name]
            if name not in learned:
                place.copy_(value)
            elif _layout(place) == _layout(value):
                place.set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())
            else:
                return False
    return True


def follows_shared_weights(
    build: Callable[[], nn.Module],
    run: Callable[[nn.Module], Tensors],
    values: Tensors,
    learned: Collection[str],
) -> bool:
    """Return whether a kernel sees a write that PyTorch does not count, tried on scratch weights.

    A kernel that has repacked its weights gives other results than a new instance does.
    """
    scratch = {name: value.detach().clone() for name, value in values.items()}
    if not share_weights(shared := build(), scratch, learned):
        return False
    run(shared)  # a kernel may capture a graph on its second call
    before = run(shared)
    if not all(torch.equal(scratch[name], values[name]) for name in learned):
        return False
    for name in learned:
        scratch[name].copy_(_perturbed(scratch[name]))
    weights.copy_into(fresh := build(), scratch, list(learned))
    after, expected, again = run(shared), run(fresh), run(fresh)
    limits = {path: _TIMES_NOISE * _distance(expected[path], again[path]) for path in expected}
    has_moved = any(_distance(before[path], after[path]) > limits[path] for path in expected)
    return has_moved and all(_distance(after[path], expected[path]) <= limits[path] for path in expected)


def trial_call(bundle: ExportBundle, source: str, inputs: Sequence[Any]) -> Callable[[nn.Module], Tensors]:
    """Return a function that runs an instance on inputs like these, and returns all that it wrote.

    Floats are drawn anew where the problem allows, since a warm-up's zeros would hide the weights.
    """

    def drawn(tensor: torch.Tensor) -> torch.Tensor:
        return laid_out_like(tensor, _uniform(tensor)) if tensor.is_floating_point() else tensor

    kept = bundle.declared_inputs()
    trial = [value if at in kept else trees.map_tensors(drawn, value) for at, value in enumerate(inputs)]

    def run(instance: nn.Module) -> Tensors:
        given = [
            trees.map_tensors(clone_with_layout, value) if at in bundle.overwrites else value
            for at, value in enumerate(trial)
        ]
        result = building.without_dropout(instance, source)(*given)
        outputs = trees.outputs([result, bundle.written(given)], torch.device("cpu"))
        return {path: tensor.clone() for path, tensor in outputs.items()}

    return run


def _layout(tensor: torch.Tensor) -> object:
    return type(tensor.data), tensor.device, TensorSpec.of(tensor, by_address=True)


def _perturbed(tensor: torch.Tensor) -> torch.Tensor:
    """Return other values of about the same size. Those that were positive, as variances are, stay so."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.flatten().roll(1).view_as(tensor)
    values = widened(tensor)
    new = values * (0.5 + _uniform(values)) + _uniform(values) / 64
    return (new / 2 if is_float8(tensor.dtype) else new).to(tensor.dtype)  # those may be at their limit


def _uniform(like: torch.Tensor) -> torch.Tensor:
    generator = torch.Generator(like.device).manual_seed(like.numel())
    return torch.rand(like.shape, generator=generator, device=like.device).to(like.dtype)


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    if torch.equal(first, second):
        return 0.0
    difference = first.float().nan_to_num() - second.float().nan_to_num()
    return float(difference.abs_().max())
