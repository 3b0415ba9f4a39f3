"""Builds a kernel's model as the judge built it, and tells whether a user's model still is what it judged."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from evolve.fitness import weights
from evolve.fitness.seeding import seeded

_CALLS_DROPOUT = re.compile(r"(?<!self\.)\b\w*dropout\w*\s*\(")


def build(
    kind: Callable[..., nn.Module], arguments: Sequence[Any], device: torch.device, dtype: torch.dtype | None
) -> nn.Module:
    with _as_in_the_judge(device):
        model = kind(*arguments)
        weights.convert(model, device, dtype)
        weights.switch_off_dropout(model)
    return model


def structure(model: nn.Module) -> list[Any]:
    """Its layers with their settings and hooks, and its weights' names and shapes. A tied one is missing."""
    layers = [
        (
            name,
            type(layer).__name__ if name else "",
            bool(name and (layer._forward_hooks or layer._forward_pre_hooks)),
            {key: one for key, one in vars(layer).items() if _is_setting(key, one)},
        )
        for name, layer in model.named_modules()
    ]
    return [*layers, *((name, tuple(one.shape)) for name, one in weights.named(model).items())]


def changed_constant(model: nn.Module, original: Callable[[], nn.Module]) -> str | None:
    """The judge varies only what is learned, so a kernel may have any other tensor built in."""
    ours, learned = weights.named(model), weights.learned(model)
    names = [name for name in ours.keys() - learned.keys() if not name.endswith("num_batches_tracked")]
    theirs = weights.named(original()) if names else {}
    return next((name for name in names if not torch.equal(ours[name], theirs[name].to(ours[name]))), None)


def modes(model: nn.Module, source: str) -> list[bool]:
    """Train or eval, for the layers whose results depend on that. Dropout is off in both."""
    everywhere = any(".training" in line and not _CALLS_DROPOUT.search(line) for line in source.split("\n"))
    return [
        one.training for one in model.modules() if everywhere or getattr(one, "track_running_stats", False)
    ]


def without_dropout(function: Callable[..., Any], source: str) -> Callable[..., Any]:
    """Layers are switched off one by one. This is for the calls of `nn.functional`."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        with _NoDropout():
            return function(*arguments, **keywords)

    return call if _CALLS_DROPOUT.search(source) else function


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_dropout = getattr(func, "__module__", "") == "torch.nn.functional" and "dropout" in func.__name__
        return args[0] if is_dropout else func(*args, **(kwargs or {}))


def _is_setting(name: str, value: object) -> bool:
    return name != "training" and name[:1] != "_" and isinstance(value, bool | int | float | str | None)


@contextmanager
def _as_in_the_judge(device: torch.device) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        seeded(weights.CONSTRUCTOR_SEED, device),
        torch.device("cpu"),
    ):
        yield
