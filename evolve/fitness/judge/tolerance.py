"""When an output counts as right: when it is about as close to the float64 answer as PyTorch's own."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from evolve.fitness import trees
from evolve.records import Precision

_TIMES_EAGER = 4
_FULL_SLACK = (32, 256)  # of the rms and of the largest error, in units of eps
_HALF_SLACK = (1, 4)
_BYTE_SLACK = (1 / 8, 1)  # a few values may round the other way
_WHOLLY_WRONG = 1e9  # times the limit; JSON has no NaN
_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 24}


class Errors(NamedTuple):
    rms: float
    largest: float


class Finding(NamedTuple):
    fault: str | None
    tolerance_used: float = 0.0


@dataclass(frozen=True)
class Exact:
    """The right answer for an output of integers or bools."""

    truth: torch.Tensor
    tied: Callable[[], torch.Tensor]  # the elements that a rounding of the inputs would change

    @property
    def dtype(self) -> torch.dtype:
        return self.truth.dtype

    def compare(self, output: torch.Tensor) -> Finding:
        if torch.equal(output, self.truth) or not (wrong := (output != self.truth) & ~self.tied()).any():
            return Finding(None)
        return Finding(_count(output, self.truth, wrong, "differ"))


@dataclass(frozen=True)
class Close:
    """The right answer for an output of floats, and how far from it a candidate may be.

    The error of y is |y − g| / (|g| + scale), for the truth g and its root mean square `scale`.
    """

    truth: torch.Tensor
    dtype: torch.dtype
    finite: bool
    scale: float
    limits: Errors

    @classmethod
    def around(cls, truth: torch.Tensor, eager: torch.Tensor) -> Self:
        """Still without limits."""
        dtype, truth, eager = eager.dtype, widened(truth), widened(eager)
        finite = is_finite(eager) and is_finite(truth)
        if not finite:
            truth = torch.where(eager.isfinite() & truth.isfinite(), truth, eager)
        scale = max(_rms(truth, finite), torch.finfo(dtype).tiny)
        return cls(truth.contiguous(), dtype, finite, scale, Errors(0, 0))

    @classmethod
    def like_kernelbench(cls, eager: torch.Tensor) -> Self:
        """With a scale of 1, the bound on the largest error is `allclose` with rtol = atol."""
        limits = Errors(math.inf, 1e-2 if eager.itemsize < 4 else 1e-4)
        return cls(widened(eager).contiguous(), eager.dtype, is_finite(eager), 1.0, limits)

    def limited_by(self, eager: torch.Tensor, nudged: torch.Tensor | None, precision: Precision) -> Self:
        """`nudged` is the truth for inputs that are one ulp away, which no kernel can tell from these."""
        lowered = precision != "strict" and self.dtype == torch.float32
        eps = torch.finfo(torch.float16 if lowered else self.dtype).eps
        slack = {1: _BYTE_SLACK, 2: _HALF_SLACK}.get(2 if lowered else eager.itemsize, _FULL_SLACK)
        pairs = zip(self._errors(widened(eager), nudged), slack, strict=True)
        return replace(self, limits=Errors(*(_TIMES_EAGER * error + units * eps for error, units in pairs)))

    def compare(self, output: torch.Tensor) -> Finding:
        errors = self._errors(output := widened(output))
        used = max(errors.largest / self.limits.largest, errors.rms / self.limits.rms)
        if errors.rms <= self.limits.rms and errors.largest <= self.limits.largest:
            return Finding(None, used)
        return Finding(self._explain(output, errors), used if used < _WHOLLY_WRONG else _WHOLLY_WRONG)

    def _explain(self, output: torch.Tensor, errors: Errors) -> str:
        if not math.isfinite(errors.largest):
            odd = ~(output.isfinite() & self.truth.isfinite()) & ~_same(output, self.truth)
            if odd.any():
                return _count(output, self.truth, odd, "disagree about being NaN or infinite") + (
                    " (memory that was never written reads as NaN)" if output.isnan().any() else ""
                )
        sizes = f"largest relative error {errors.largest:.2g} (limit {self.limits.largest:.2g})"
        if math.isfinite(self.limits.rms):
            sizes += f", rms {errors.rms:.2g} (limit {self.limits.rms:.2g})"
        if errors.largest <= self.limits.largest:
            return f"less accurate than PyTorch: {sizes}"
        wrong = torch.cat([self._error(*pair) > self.limits.largest for pair in chunks(output, self.truth)])
        return f"{_count(output, self.truth, wrong.view(output.shape), 'are wrong')}; {sizes}"

    def _error(self, output: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        """NaN or infinite wherever the two disagree about being finite."""
        truth = truth.float() if truth.itemsize < 4 else truth
        error = (output.to(truth.dtype) - truth).abs_().div_(truth.abs().add_(self.scale))
        return error if self.finite else error.masked_fill_(_same(output, truth), 0)

    def _errors(self, output: torch.Tensor, alternative: torch.Tensor | None = None) -> Errors:
        """Of the worse at each element, if there is an alternative."""
        if not self.truth.numel():
            return Errors(0, 0)
        figures = []
        for truth, chunk, *other in chunks(
            self.truth, output, *([] if alternative is None else [alternative])
        ):
            error = self._error(chunk, truth)
            if other:
                error = torch.maximum(error, self._error(other[0], truth).nan_to_num_(0, 0, 0))
            # Where the truth is all zeros, errors are too large to square in float32.
            figures += [torch.linalg.vector_norm(error.clamp(max=1e12)), error.max()]
        found = torch.stack(figures).cpu()
        count = self.truth.numel() if self.finite else max(1, int(self.truth.isfinite().count_nonzero()))
        return Errors(float(found[::2].norm()) / math.sqrt(count), float(found[1::2].max()))


Expected = Exact | Close


def blank(expected: Expected) -> torch.Tensor:
    """The output's shape and dtype."""
    return torch.empty(expected.truth.shape, dtype=expected.dtype, device="meta")


def fault_in(output: torch.Tensor, expected: Expected) -> str | None:
    if output.shape != expected.truth.shape:
        return f"is {trees.describe(output)}, but should be {trees.describe(blank(expected))}"
    return expected.compare(output).fault


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch has few operators for 8-bit floats."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def is_finite(tensor: torch.Tensor) -> bool:
    return (
        not tensor.is_floating_point()
        or not tensor.numel()
        or bool(torch.stack(widened(tensor).aminmax()).isfinite().all())
    )


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Outputs reach gigabytes, so they are compared piece by piece."""
    return zip(*(one.reshape(-1).split(_CHUNK[one.device.type]) for one in tensors), strict=True)


def _count(output: torch.Tensor, truth: torch.Tensor, wrong: torch.Tensor, how: str) -> str:
    first = int(wrong.flatten().byte().argmax())
    index = tuple(int(one) for one in np.unravel_index(first, wrong.shape))
    share = f"{sum(int(chunk.count_nonzero()) for [chunk] in chunks(wrong)):,} of {wrong.numel():,}"
    values = f"{output[index].item():.6g} instead of {truth[index].item():.6g}"
    return f"{share} outputs {how}, first at {list(index)}: {values}"


def _rms(truth: torch.Tensor, finite: bool) -> float:
    pieces = (chunk if finite else chunk[chunk.isfinite()] for [chunk] in chunks(truth))
    parts = [(float(torch.linalg.vector_norm(one, dtype=torch.float64)), one.numel()) for one in pieces]
    return math.hypot(*(norm for norm, _ in parts)) / math.sqrt(max(1, sum(count for _, count in parts)))


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())
