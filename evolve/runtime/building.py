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
    kind: Callable[..., nn.Module], arguments: Sequence[Any], device: torch.device, dtype: torch.dtype | None
) -> nn.Module:
    with _as_in_the_judge(device):
        model = kind(*arguments)
        weights.convert(model, device, dtype)
        weights.switch_off_dropout(model)
    return model


def modes(model: nn.Module, source: str) -> list[bool]:
    """Return train or eval, for the layers whose results depend on that in more than dropout."""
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


@contextmanager
def _as_in_the_judge(device: torch.device) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        seeded(weights.CONSTRUCTOR_SEED, device),
        torch.device("cpu"),
    ):
        yield
