"""When an output counts as right: when it is about as close to the float64 answer as PyTorch's own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch

from evolve.fitness import trees
from evolve.records import Precision

_TIMES_EAGER = 4
_FULL_SLACK = (32, 256)  # of the rms and of the largest error, in units of eps
_HALF_SLACK = (1, 4)
_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 24}


@dataclass(frozen=True)
class Expected:
    """The right answer for one output, and how far from it a candidate may be.

    The error of y is |y − g| / (|g| + scale), for the truth g and its root mean square `scale`.
    """

    truth: torch.Tensor
    dtype: torch.dtype
    finite: bool = True
    scale: float = 1.0
    rms_limit: float = 0.0
    max_limit: float = 0.0

    @classmethod
    def of(
        cls, truth: torch.Tensor, eager: torch.Tensor, nudged: torch.Tensor | None, precision: Precision
    ) -> Self:
        """`nudged` is the truth for inputs that are one ulp away, which no kernel can tell from these."""
        if not eager.is_floating_point():
            return cls(eager.contiguous(), eager.dtype)
        finite = is_finite(eager) and is_finite(truth)
        if precision == "kernelbench":
            # With a scale of 1, the bound on the error is allclose with rtol = atol.
            return cls(
                eager.contiguous(), eager.dtype, finite, 1.0, math.inf, 1e-2 if eager.itemsize < 4 else 1e-4
            )
        if not finite:
            truth = torch.where(eager.isfinite() & truth.isfinite(), truth, eager)
        truth = truth.to(torch.float32 if eager.itemsize < 4 else torch.float64).contiguous()
        scale = max(_rms(truth, finite), torch.finfo(eager.dtype).tiny)
        exact = cls(truth, eager.dtype, finite, scale)
        rms, largest = exact._errors(eager, nudged)
        lowered = precision != "strict" and eager.dtype == torch.float32
        eps = torch.finfo(torch.float16 if lowered else eager.dtype).eps
        a, b = _HALF_SLACK if lowered or eager.itemsize < 4 else _FULL_SLACK
        return replace(
            exact, rms_limit=_TIMES_EAGER * rms + a * eps, max_limit=_TIMES_EAGER * largest + b * eps
        )

    def blank(self) -> torch.Tensor:
        return torch.empty(self.truth.shape, dtype=self.dtype, device="meta")

    def fault(self, output: torch.Tensor) -> str | None:
        """What is wrong with an output, if anything."""
        if output.shape != self.truth.shape:
            return f"is {trees.describe(output)}, but PyTorch gives {trees.describe(self.blank())}"
        if not self.dtype.is_floating_point:
            return (
                None
                if torch.equal(output, self.truth)
                else self._count(output, output != self.truth, "differ")
            )
        rms, largest = self._errors(output)
        if rms <= self.rms_limit and largest <= self.max_limit:
            return None
        if not math.isfinite(largest):
            odd = ~(output.isfinite() & self.truth.isfinite()) & ~_same(output, self.truth)
            if odd.any():
                return self._count(output, odd, "are NaN or infinite where PyTorch's are not, or the reverse")
        sizes = f"largest relative error {largest:.2g} (limit {self.max_limit:.2g})"
        if math.isfinite(self.rms_limit):
            sizes += f", rms {rms:.2g} (limit {self.rms_limit:.2g})"
        if largest <= self.max_limit:
            return f"less accurate than PyTorch: {sizes}"
        wrong = torch.cat([self._error(*pair) > self.max_limit for pair in _chunks(output, self.truth)])
        return f"{self._count(output, wrong.view(output.shape), 'are wrong')}; {sizes}"

    def _count(self, output: torch.Tensor, wrong: torch.Tensor, how: str) -> str:
        first = wrong.flatten().byte().argmax().cpu()
        index = tuple(int(one) for one in torch.unravel_index(first, wrong.shape)) if wrong.ndim else ()
        values = f"{output[index].item():.6g} instead of {self.truth[index].item():.6g}"
        share = f"{int(wrong.count_nonzero()):,} of {wrong.numel():,}"
        return f"{share} outputs {how}, first at {list(index)}: {values}"

    def _error(self, output: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        """NaN or infinite wherever the two disagree about being finite."""
        if truth.itemsize < 4:
            truth = truth.float()
        error = (output.to(truth.dtype) - truth).abs_().div_(truth.abs().add_(self.scale))
        return error if self.finite else error.masked_fill_(_same(output, truth), 0)

    def _errors(self, output: torch.Tensor, alternative: torch.Tensor | None = None) -> tuple[float, float]:
        """The rms and the largest error; of the worse at each element, if there is an alternative."""
        if not self.truth.numel():
            return 0.0, 0.0
        norms, peaks = [], []
        for truth, chunk, *other in _chunks(
            self.truth, output, *([] if alternative is None else [alternative])
        ):
            error = self._error(chunk, truth)
            if other:
                error = torch.maximum(error, self._error(other[0], truth).nan_to_num_(0, 0, 0))
            norms.append(torch.linalg.vector_norm(error))
            peaks.append(error.max())
        norm, peak = torch.stack([torch.stack(norms).norm(), torch.stack(peaks).max()]).tolist()
        count = self.truth.numel() if self.finite else max(1, int(self.truth.isfinite().count_nonzero()))
        return norm / math.sqrt(count), peak


def is_finite(tensor: torch.Tensor) -> bool:
    return all(bool(chunk.isfinite().all()) for [chunk] in _chunks(tensor))


def _rms(truth: torch.Tensor, finite: bool) -> float:
    chunks = (chunk if finite else chunk[chunk.isfinite()] for [chunk] in _chunks(truth))
    parts = [(float(torch.linalg.vector_norm(one, dtype=torch.float64)), one.numel()) for one in chunks]
    return math.hypot(*(norm for norm, _ in parts)) / math.sqrt(max(1, sum(count for _, count in parts)))


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Outputs reach gigabytes, so they are compared piece by piece."""
    return zip(*(one.reshape(-1).split(_CHUNK[one.device.type]) for one in tensors), strict=True)
