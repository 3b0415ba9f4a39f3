"""Computes the least time that some work could take on a device."""

import torch

from evolve.core.records import Bound, Precision
from evolve.fitness.judge import hardware

_TF32_MATMULS_FOR_FLOAT32 = 3
_GAIN_OF_8_BITS = 2  # over 16, as the makers of tensor cores and of CPUs give it


def floor(
    bytes_moved: int, counts: dict[str, int], dtype: torch.dtype, device: torch.device, precision: Precision
) -> tuple[float, Bound]:
    """Return the least time in µs, and what bounds it. `counts` are the FLOPs of each operator."""
    moving = bytes_moved / hardware.bandwidth(device)
    computing = sum(count / _flop_rate(op, dtype, device, precision) for op, count in counts.items())
    return 1e6 * max(moving, computing), "memory" if moving >= computing else "compute"


def _flop_rate(operator: str, dtype: torch.dtype, device: torch.device, precision: Precision) -> float:
    """Return the best rate that the precision setting allows. PyTorch's convolutions use TF32 by default."""
    if dtype.itemsize == 1:
        return _GAIN_OF_8_BITS * _flop_rate(operator, torch.bfloat16, device, precision)
    if device.type == "cpu":  # many have no 16-bit arithmetic, and a kernel there computes in float32
        usable = {dtype, torch.float32} if dtype.itemsize < 4 else {dtype}
        return max(hardware.flop_rate(device, each, tf32=False) for each in usable)
    if dtype != torch.float32:
        return hardware.flop_rate(device, dtype, tf32=False)
    if precision == "half":
        return hardware.flop_rate(device, torch.float16, tf32=False)
    tf32 = hardware.flop_rate(device, dtype, tf32=True)
    if precision == "tf32" or "convolution" in operator:
        return tf32
    return max(hardware.flop_rate(device, dtype, tf32=False), tf32 / _TF32_MATMULS_FOR_FLOAT32)
