"""Builds a kernel's model as the judge built it, with dropout off."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from evolve.tensors import weights
from evolve.tensors.seeding import seeded

_CALLS_DROPOUT = re.compile(r"(?<!self\.)\b\w*dropout\w*\s*\(")


def build(
    model_class: Callable[..., nn.Module],
    arguments: Sequence[Any],
    device: torch.device,
    dtype: torch.dtype | None,
) -> nn.Module:
    """Construct a model with the judge's seed, and move it to a device and a dtype."""
    with _as_in_the_judge(device):
        model = model_class(*arguments)
        weights.convert(model, device, dtype)
        weights.switch_off_dropout(model)
    return model


def modes(model: nn.Module, source: str) -> list[bool]:
    """Return the `training` flag of each layer that depends on it for more than dropout."""
    everywhere = any(".training" in line and not _CALLS_DROPOUT.search(line) for line in source.split("\n"))
    return [
        layer.training
        for layer in model.modules()
        if everywhere or getattr(layer, "track_running_stats", False)
    ]


def without_dropout(function: Callable[..., Any], source: str) -> Callable[..., Any]:
    """Wrap a function to skip the dropouts of `nn.functional`, if its source calls any."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        with _NoDropout():
            return function(*arguments, **keywords)

    return call if _CALLS_DROPOUT.search(source) else function


class _NoDropout(TorchFunctionMode):
    """Makes each dropout of `nn.functional` return its input."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_dropout = getattr(func, "__module__", "") == "torch.nn.functional" and "dropout" in func.__name__
        return args[0] if is_dropout else func(*args, **(kwargs or {}))


@contextmanager
def _as_in_the_judge(device: torch.device) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        seeded(weights.CONSTRUCTOR_SEED, device),
        torch.device("cpu"),
    ):
        yield
