"""How far apart two results are."""

import torch


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """Relative to the size of `b`, over their finite values."""
    a, b = (one.float().nan_to_num(0, 0, 0) for one in (a, b))
    apart = (a - b).norm(dtype=torch.float64)
    return float(apart / b.norm(dtype=torch.float64)) if apart else 0.0
