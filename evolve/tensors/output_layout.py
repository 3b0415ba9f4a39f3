"""Compares how a call's outputs lie in memory: their strides, and the tensors that they alias."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from evolve.tensors.spec import TensorSpec


class OutputLayout(NamedTuple):
    """An output's strides, and what it shares memory with."""

    strides: list[int]
    shares: list[str]  # the inputs, weights and earlier outputs that its memory overlaps


def output_layouts(
    outputs: Mapping[str, torch.Tensor],
    inputs: Mapping[str, torch.Tensor],
    weights: Mapping[str, torch.Tensor],
) -> dict[str, OutputLayout]:
    """Return the layout of each output. All weights share one name, because a kernel may rename them."""
    others = [(path, _addresses(tensor)) for path, tensor in inputs.items()]
    others += [("a weight", _addresses(tensor)) for tensor in weights.values()]
    layouts = {}
    for path, output in sorted(outputs.items()):
        ours = _addresses(output)
        shares = {
            name for name, theirs in others if max(ours.start, theirs.start) < min(ours.stop, theirs.stop)
        }
        layouts[path] = OutputLayout(list(output.stride()), sorted(shares))
        others.append((path, ours))
    return layouts


def layout_fault(shape: Sequence[int], found: OutputLayout, expected: OutputLayout) -> str | None:
    """Return what a caller would notice in an output's layout, apart from gaps."""
    if shared := [name for name in found.shares if name not in expected.shares]:
        return f"shares memory with {shared[0]}, and PyTorch's does not; return a new tensor"
    if _is_interchangeable(shape, found.strides, expected.strides):
        return None
    if _axis_order(shape, found.strides) == _axis_order(shape, expected.strides):
        return None
    return f"has strides {tuple(found.strides)}, but PyTorch's has {tuple(expected.strides)}"


def gaps_in(shape: Sequence[int], found: OutputLayout, expected: OutputLayout) -> str | None:
    """Describe an output that has no other fault, but is a slice of a wider tensor."""
    if _is_interchangeable(shape, found.strides, expected.strides):
        return None
    return f"has gaps, with strides {tuple(found.strides)} where PyTorch's has {tuple(expected.strides)}"


def _is_interchangeable(shape: Sequence[int], found: Sequence[int], expected: Sequence[int]) -> bool:
    """Return whether the strides are equal, or a dense tensor replaces a slice or a broadcast."""
    if 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, found, expected, strict=True)):
        return True
    order = _axis_order(shape, found)
    is_in_order = order in (sorted(order), _axis_order(shape, expected))
    return is_in_order and _is_dense(shape, found) and not _is_dense(shape, expected)


def _axis_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Return the axes that reach other elements, outermost first."""
    axes = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    return sorted(axes, key=lambda axis: -strides[axis])


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    extent = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != extent:
            return False
        extent *= size
    return True


def _addresses(tensor: torch.Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + TensorSpec.of(tensor).span_bytes)
