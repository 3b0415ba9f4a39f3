"""Looks at a tensor that a model passed, and writes the code that draws others like it."""

from dataclasses import dataclass
from typing import Self

import torch

from evolve.models.manifest import Layout
from evolve.models.tracing.arguments import contiguous_strides, layout_of, span

IGNORED_LABEL = -100
_MOST_LOOKED_AT = 1 << 20
_SPREAD_OF_ZEROS = 0.1
_MASKED_SHARE = 0.25


@dataclass(frozen=True)
class Sample:
    name: str
    layout: Layout
    values: str  # code, with {} for the shape
    is_structured: bool  # so the judge must draw it as it is

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor, *, is_weight: bool, has_labels: bool) -> Self:
        if tensor.dtype == torch.bool:
            values, is_mask = f"(torch.rand({{}}) > {_MASKED_SHARE})", True
        elif tensor.is_floating_point() or tensor.is_complex():
            values, is_mask = _floats(tensor)
        else:
            values, is_mask = _integers(tensor, has_labels), True
        return cls(name, layout_of(tensor), values, is_weight or is_mask)

    def code(self) -> str:
        layout = self.layout
        is_plain = layout.strides == contiguous_strides(layout.shape) and not layout.lead
        values = self.values.replace("{}", str(layout.shape if is_plain else (layout.lead + span(layout),)))
        drawn = f"{values}.to(torch.{layout.dtype})"
        return drawn if is_plain else f"{drawn}.as_strided({layout.shape}, {layout.strides}, {layout.lead})"


def _floats(tensor: torch.Tensor) -> tuple[str, bool]:
    if tensor.is_complex():
        return "torch.randn({}, dtype=torch.complex64)", False
    some = tensor.detach().flatten()[:: 1 + tensor.numel() // _MOST_LOOKED_AT].double()
    low, high = float(some.min()), float(some.max())
    if some.numel() > 2 and low < high and bool(((some == low) | (some == high)).all()):
        values = f"{high!r}, {low!r}".replace("inf", "torch.inf")
        return f"torch.where(torch.rand({{}}) > {_MASKED_SHARE}, {values})", True
    some = some[some.abs() < torch.finfo(tensor.dtype).max / 2]  # a mask's fill is no measure of the rest
    mean, spread = (float(some.mean()), float(some.std(correction=0))) if some.numel() else (0.0, 0.0)
    if low >= 0 and mean > 0 and not isinstance(tensor, torch.nn.Parameter):  # such as a variance
        return f"(torch.rand({{}}) * {2 * mean:.2g})", False
    # A norm's weights start as ones, but a kernel must serve those that training leaves.
    spread = max(spread, abs(mean) / 2) or _SPREAD_OF_ZEROS
    offset = f" {'-+'[mean > 0]} {abs(mean):.2g}" if abs(mean) > spread / 10 else ""
    return f"(torch.randn({{}}) * {spread:.2g}{offset})", False


def _integers(tensor: torch.Tensor, has_labels: bool) -> str:
    low, high = min(0, int(tensor.min())), max(0, int(tensor.max()))
    if has_labels:
        return f"torch.randint({high + 1}, {{}}).where(torch.rand({{}}) > 0.1, {IGNORED_LABEL})"
    return f"torch.randint({low}, {high + 1}, {{}})"
