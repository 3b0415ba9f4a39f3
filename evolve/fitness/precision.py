"""Sets how PyTorch runs under each precision setting."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from evolve.core.records import Precision
from evolve.tensors import trees


def configure(precision: Precision, device: torch.device) -> None:
    """Set up this process. Under `strict`, PyTorch keeps its default flags."""
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if precision in ("tf32", "half"):
            torch.backends.cuda.matmul.allow_tf32 = True


@contextmanager
def set_aside() -> Iterator[None]:
    """Restore PyTorch's default flags inside, so that `configure` can apply another setting."""
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def run_eager(model: nn.Module, inputs: list[Any], precision: Precision, device: torch.device) -> Any:
    """Call the reference as the baseline does. Under `half` it computes in 16 bits, and returns 32."""
    if precision != "half" or all(
        tensor.dtype != torch.float32 for tensor in trees.tensors(inputs, "").values()
    ):
        return model(*inputs)
    with torch.autocast(device.type, torch.float16):
        result = model(*inputs)
    return trees.map_tensors(
        lambda tensor: tensor.float() if tensor.dtype == torch.float16 else tensor, result
    )
