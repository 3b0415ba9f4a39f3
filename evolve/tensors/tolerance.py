"""Decides whether an output is right: it must be about as close to the float64 answer as PyTorch's is."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from evolve.core.records import Precision
from evolve.tensors import trees
from evolve.tensors.spec import is_float8

Answer = dict[str, torch.Tensor]  # the outputs, and any input that the reference overwrites
_TIMES_EAGER = 4
_FULL_SLACK = (32, 256)  # of the rms and of the largest error, in units of eps
_HALF_SLACK = (1, 4)
_BYTE_SLACK = (1 / 8, 1)  # a few values may round the other way
_SMALL_OUTPUT_SLACK = 4  # small outputs may be few, with correlated errors, so eager's say less there
_BIAS_SLACK = 1 / 8  # in units of eps; a cast that truncates has about a third
_STANDARD_ERRORS = 6
_MANY_VALUES = 6
_WHOLLY_WRONG = 1e9  # times the limit; JSON has no NaN
_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 24}


class Errors(NamedTuple):
    """The root mean square and the maximum of an output's relative errors."""

    rms: float
    largest: float


class ToleranceResult(NamedTuple):
    """What is wrong with an output, if anything, and its error as a share of the limit."""

    fault: str | None
    tolerance_used: float = 0.0


@dataclass(frozen=True)
class Exact:
    """The right answer for an output of integers or bools."""

    truth: torch.Tensor
    # The flat indices of the elements that a rounding of the inputs changes, and their values under each.
    alternatives: Callable[[], tuple[torch.Tensor, torch.Tensor]] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.truth.dtype

    def compare(self, output: torch.Tensor) -> ToleranceResult:
        """Check that each element equals the truth, or one of its alternatives."""
        if torch.equal(output, self.truth):
            return ToleranceResult(None)
        wrong = (output != self.truth).contiguous()
        if self.alternatives:
            places, values = self.alternatives()
            wrong.view(-1)[places] &= ~_is_among(output.flatten()[places].long(), values.long())
        return ToleranceResult(_describe_wrong(output, self.truth, wrong, "differ") if wrong.any() else None)

    def excess(self, output: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        """Return each element's error over its limit, against another truth."""
        return (output != truth) * _WHOLLY_WRONG


@dataclass(frozen=True)
class KeepsNaN:
    """The right answer to inputs that hold a NaN: it must reach the outputs that depend on it."""

    truth: torch.Tensor
    dtype: torch.dtype
    required: torch.Tensor

    def compare(self, output: torch.Tensor) -> ToleranceResult:
        """Check that each required element is NaN."""
        lost = self.required & ~(output := widened(output)).isnan()
        return ToleranceResult(
            _describe_wrong(output, self.truth, lost, "should be NaN") if lost.any() else None
        )


@dataclass(frozen=True)
class Unbiased:
    """How much larger or smaller than the truth an output may be on the whole, beyond chance."""

    limit: float
    among: torch.Tensor | None = None  # the elements that count, if not all

    @classmethod
    def like(cls, truth: torch.Tensor, eager: torch.Tensor, eps: float, among: torch.Tensor | None) -> Self:
        """Return the limit for a reference that rounds to floats with this `eps`."""
        own, _ = cls(0, among)._measure(widened(eager), truth)
        return cls(_TIMES_EAGER * abs(own) + _BIAS_SLACK * eps, among)

    def fault(self, output: torch.Tensor, truth: torch.Tensor) -> str | None:
        """Return a description of an output's bias, if that is over the limit."""
        bias, standard_error = self._measure(output, truth)
        if not abs(bias) > self.limit + _STANDARD_ERRORS * standard_error:
            return None
        return (
            f"outputs are {abs(bias):.1%} too {'large' if bias > 0 else 'small'} on the whole "
            f"(limit {self.limit:.1%}), as from a wrong scale or a cast that truncates"
        )

    def _measure(self, output: torch.Tensor, truth: torch.Tensor) -> tuple[float, float]:
        """Return the slope of the errors against the truth, and its standard error."""
        if self.among is not None:
            output, truth = output[self.among], truth[self.among]

        def total(term: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> float:
            return sum(
                float(term(found.double(), right.double()).sum()) for found, right in chunks(output, truth)
            )

        if not (size := total(lambda _, right: right.square())):
            return 0.0, 0.0
        slope = total(lambda found, right: found * right) / size
        spread = total(lambda found, right: ((found - slope * right) * right).square())
        return slope - 1, math.sqrt(spread) / size


@dataclass(frozen=True)
class Close:
    """The right answer for an output of floats, and how far from it a candidate may be.

    The error of y is |y − g| / (|g| + scale), for the truth g and its root mean square `scale`. That would
    hide a wrong row that is far smaller than the rest, so `small` may hold such outputs to their own scales.
    """

    truth: torch.Tensor
    dtype: torch.dtype
    finite: bool
    scale: float
    limits: Errors
    scales: torch.Tensor | None = None  # in place of `scale`; an output with an infinite one is left out
    small: "Close | None" = None
    unbiased: Unbiased | None = None

    @classmethod
    def from_truth(cls, truth: torch.Tensor, eager: torch.Tensor) -> Self:
        """Return the answer for a float64 result and PyTorch's own. `limited_by` then sets its limits."""
        dtype, truth, eager = eager.dtype, widened(truth), widened(eager)
        finite = is_finite(eager) and is_finite(truth)
        if not finite:
            truth = torch.where(eager.isfinite() & truth.isfinite(), truth, eager)
        scale = max(rms(truth, finite), torch.finfo(dtype).tiny)
        return cls(truth.contiguous(), dtype, finite, scale, Errors(0, 0))

    @classmethod
    def like_kernelbench(cls, eager: torch.Tensor) -> Self:
        """Return KernelBench's check. With a scale of 1, it is `allclose` with rtol = atol."""
        limits = Errors(math.inf, 1e-2 if eager.itemsize < 4 else 1e-4)
        return cls(widened(eager).contiguous(), eager.dtype, is_finite(eager), 1.0, limits)

    def limited_by(self, eager: torch.Tensor, nudged: torch.Tensor | None, precision: Precision) -> Self:
        """Return a copy whose limits follow from the errors of eager PyTorch.

        `nudged` is the truth for inputs that are one ulp away, which no kernel can tell from these.
        """
        lowered = precision != "strict" and self.dtype == torch.float32
        eps = torch.finfo(torch.float16 if lowered else self.dtype).eps
        slack = {1: _BYTE_SLACK, 2: _HALF_SLACK}.get(2 if lowered else eager.itemsize, _FULL_SLACK)
        pairs = zip(self._errors(widened(eager), nudged), slack, strict=True)
        room = 1 if self.scales is None else _SMALL_OUTPUT_SLACK
        limits = (room * (_TIMES_EAGER * error + units * eps) for error, units in pairs)
        return replace(self, limits=Errors(*limits))

    def compare(self, output: torch.Tensor) -> ToleranceResult:
        """Check an output's errors against the limits, and then those of its small elements."""
        errors = self._errors(output := widened(output))
        used = max(errors.largest / self.limits.largest, errors.rms / self.limits.rms)
        if errors.rms <= self.limits.rms and errors.largest <= self.limits.largest:
            if self.unbiased and (biased := self.unbiased.fault(output, self.truth)):
                return ToleranceResult(biased, used)
            fault, used_by_small = (
                replace(self.small, truth=self.truth).compare(output) if self.small else ToleranceResult(None)
            )
            return ToleranceResult(fault and f"among the small outputs, {fault}", max(used, used_by_small))
        return ToleranceResult(self._explain(output, errors), used if used < _WHOLLY_WRONG else _WHOLLY_WRONG)

    def excess(self, output: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        """Return each element's error over its limit, against another truth."""
        excess = (self._error(output, truth, self.scale) / self.limits.largest).nan_to_num_(_WHOLLY_WRONG)
        if self.small and self.small.scales is not None:
            small = self._error(output, truth, self.small.scales) / self.small.limits.largest
            excess = torch.fmax(excess, small)
        return excess

    def _explain(self, output: torch.Tensor, errors: Errors) -> str:
        if not math.isfinite(errors.largest):
            odd = ~(output.isfinite() & self.truth.isfinite()) & ~_same(output, self.truth)
            if odd.any():
                return _describe_wrong(output, self.truth, odd, "disagree about being NaN or infinite") + (
                    " (memory that was never written reads as NaN)" if output.isnan().any() else ""
                )
        sizes = f"largest relative error {errors.largest:.2g} (limit {self.limits.largest:.2g})"
        if math.isfinite(self.limits.rms):
            sizes += f", rms {errors.rms:.2g} (limit {self.limits.rms:.2g})"
        if errors.largest <= self.limits.largest:
            return f"less accurate than PyTorch: {sizes}"
        wrong = torch.cat([error > self.limits.largest for error in self._errors_by_chunk(output)])
        return f"{_describe_wrong(output, self.truth, wrong.view(output.shape), 'are wrong')}; {sizes}"

    def _error(self, output: torch.Tensor, truth: torch.Tensor, scale: float | torch.Tensor) -> torch.Tensor:
        """Return the relative errors. They are NaN or infinite where the two disagree about being finite."""
        truth = truth.float() if truth.itemsize < 4 else truth
        error = (output.to(truth.dtype) - truth).abs_().div_(truth.abs().add_(scale))
        return error if self.finite else error.masked_fill_(_same(output, truth), 0)

    def _errors_by_chunk(self, output: torch.Tensor) -> Iterator[torch.Tensor]:
        for chunk, truth, *scales in chunks(
            output, self.truth, *([] if self.scales is None else [self.scales])
        ):
            yield self._error(chunk, truth, scales[0] if scales else self.scale)

    def _errors(self, output: torch.Tensor, alternative: torch.Tensor | None = None) -> Errors:
        """Return an output's errors. With an alternative, the worse of the two counts at each element."""
        if not self.truth.numel():
            return Errors(0, 0)
        figures, others = [], None if alternative is None else self._errors_by_chunk(alternative)
        for error in self._errors_by_chunk(output):
            if others:
                error = torch.maximum(error, next(others).nan_to_num_(0, 0, 0))
            # Where the truth is all zeros, errors are too large to square in float32.
            figures += [torch.linalg.vector_norm(error.clamp(max=1e12)), error.max()]
        found = torch.stack(figures).cpu()
        return Errors(float(found[::2].norm()) / math.sqrt(self._count_compared()), float(found[1::2].max()))

    def _count_compared(self) -> int:
        if self.finite and self.scales is None:
            return self.truth.numel()
        marks = self.truth if self.scales is None else self.scales
        return max(1, sum(int(chunk.isfinite().count_nonzero()) for [chunk] in chunks(marks)))


Expected = Exact | Close | KeepsNaN


def first_fault(expected: Mapping[str, Expected], outputs: Answer) -> tuple[str, ToleranceResult]:
    """Return the path and the result of the first wrong output; if none is, the most tolerance used."""
    used = 0.0
    for path, output in outputs.items():
        if (result := expected[path].compare(output)).fault:
            return path, result
        used = max(used, result.tolerance_used)
    return "", ToleranceResult(None, used)


def meta_like(expected: Expected) -> torch.Tensor:
    """Return a meta tensor with the expected shape and dtype."""
    return torch.empty(expected.truth.shape, dtype=expected.dtype, device="meta")


def fault_in(output: torch.Tensor, expected: Expected) -> str | None:
    """Return what is wrong with an output's shape or values, or None."""
    if output.shape != expected.truth.shape:
        return f"is {trees.describe(output)}, but should be {trees.describe(meta_like(expected))}"
    return expected.compare(output).fault


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return an 8-bit float tensor as float32, because PyTorch has few operators for it."""
    return tensor.float() if is_float8(tensor.dtype) else tensor


def is_finite(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has no NaN and no infinity."""
    return (
        not tensor.is_floating_point()
        or not tensor.numel()
        or bool(torch.stack(widened(tensor).aminmax()).isfinite().all())
    )


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yield matching flat pieces of some tensors. Outputs reach gigabytes, too much to compare at once."""
    return zip(*(tensor.reshape(-1).split(_CHUNK[tensor.device.type]) for tensor in tensors), strict=True)


def _is_among(output: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return whether each element is in its column of values, or within their span if they only sample it."""
    ordered = values.sort(0).values
    low, high, distinct = ordered[0], ordered[-1], 1 + (ordered.diff(dim=0) > 0).sum(0)
    is_a_sample = (distinct >= _MANY_VALUES) | (high - low + 1 < 2 * distinct)
    return (output == values).any(0) | (is_a_sample & (low <= output) & (output <= high))


def _describe_wrong(output: torch.Tensor, truth: torch.Tensor, wrong: torch.Tensor, how: str) -> str:
    """Describe how many elements are wrong, and the first of them."""
    first = int(wrong.flatten().byte().argmax())
    index = tuple(int(coordinate) for coordinate in np.unravel_index(first, wrong.shape))
    share = f"{sum(int(chunk.count_nonzero()) for [chunk] in chunks(wrong)):,} of {wrong.numel():,}"
    values = f"{output[index].item():.6g} instead of {truth[index].item():.6g}"
    return f"{share} outputs {how}, first at {list(index)}: {values}"


def rms(truth: torch.Tensor, finite: bool = False) -> float:
    """Return the root mean square of the finite elements. Set `finite` if all are known to be."""
    pieces = (chunk if finite else chunk[chunk.isfinite()] for [chunk] in chunks(truth))
    parts = [(float(torch.linalg.vector_norm(piece, dtype=torch.float64)), piece.numel()) for piece in pieces]
    return math.hypot(*(norm for norm, _ in parts)) / math.sqrt(max(1, sum(count for _, count in parts)))


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())
