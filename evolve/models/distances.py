"""Measures how far apart two tensors are."""

import torch


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """Return the norm of `a - b` relative to that of `b`. Values that are not finite count as 0."""
    a, b = (tensor.float().nan_to_num(0, 0, 0) for tensor in (a, b))
    error = (a - b).norm(dtype=torch.float64)
    return float(error / b.norm(dtype=torch.float64)) if error else 0.0
