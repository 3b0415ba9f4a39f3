"""The families of inputs that a kernel must get right, each made from the problem's own."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

from evolve.fitness.judge.tolerance import chunks
from evolve.fitness.strides import laid_out_like

Transform = Callable[[torch.Tensor, torch.Generator], torch.Tensor]
_STRUCTURAL_ZEROS = 0.25
_SPREAD = 0.1
_ULPS_IN_A_SPREAD = 8
_STRENGTHS = (1000.0, 100.0, 30.0, 10.0, 3.0)


@dataclass(frozen=True)
class Family:
    label: str
    transform: Transform | None = None
    stress: bool = False

    def apply(self, tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        if self.transform is None or not is_continuous(tensor):
            return tensor
        free = tensor.isfinite()  # an additive mask keeps its infinities
        if _count_zeros(tensor) > _STRUCTURAL_ZEROS * tensor.numel():  # and a triangular matrix its zeros
            free &= tensor != 0
        wide = torch.promote_types(tensor.dtype, torch.float32)
        values = self.transform(tensor.where(free, 0).to(wide), generator).where(free, tensor)
        return laid_out_like(tensor, values.to(tensor.dtype))


OWN = Family("the problem's inputs")
SIGNED = Family("signed inputs", lambda x, generator: _normal(x, generator) * _rms(x))


def is_variable(tensor: torch.Tensor) -> bool:
    """8-bit floats are quantised values, which PyTorch can hardly compute with."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def is_continuous(tensor: torch.Tensor) -> bool:
    """Floats that are all whole numbers are masks or labels, and other values would mean nothing."""
    return is_variable(tensor) and not torch.equal(tensor, tensor.round())


def stresses(eps: float) -> list[list[Family]]:
    """Each stress in its strongest form first, then ever softer ones. `eps` is the inputs' coarsest."""
    means = [mean for mean in _STRENGTHS if mean * eps * _ULPS_IN_A_SPREAD <= _SPREAD] or [1.0]
    return [
        [_scaled(factor) for factor in _STRENGTHS],
        [_scaled(1 / factor) for factor in _STRENGTHS],
        [_shifted(mean) for mean in means],
        [_spiked(factor) for factor in _STRENGTHS],
    ]


EDGES = (
    # Well below zero, so that padding or a start value of 0 outweighs them.
    Family("negative inputs", lambda x, _: -x.abs() - 8 * _rms(x), stress=True),
    Family("inputs full of ties", lambda x, _: ((x / _step(x)).floor_() + 0.5) * _step(x), stress=True),
    Family("inputs that are mostly zero", lambda x, generator: _thinned(x, generator), stress=True),
)


def timing_forms(rng: random.Random) -> list[Family]:
    """Inputs for one timed call, then forms for narrower domains. A stale answer must fail on them."""
    scale, offset = 2 ** rng.uniform(-1, 1), rng.uniform(-0.5, 0.5)
    return [
        Family("a timed call", lambda x, _: x * scale + offset * _rms(x)),
        Family("a timed call", lambda x, _: x * scale),
        Family("a timed call"),
    ]


def nudge(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Each value moved by one ulp, up or down."""
    if not is_variable(tensor):
        return tensor
    away = _normal(tensor, generator).sign_().mul_(torch.inf).nan_to_num_(0, torch.inf, -torch.inf)
    moved = torch.nextafter(tensor, away)
    return moved.where(tensor.isfinite() & moved.isfinite(), tensor)


def jitter(tensor: torch.Tensor, generator: torch.Generator, sign: int) -> torch.Tensor:
    """In float64, each value moved by about an ulp, so that no two are equal."""
    if not is_variable(tensor):
        return tensor
    info, wide = torch.finfo(tensor.dtype), tensor.double()
    ulps = wide.abs().clamp_(info.tiny, info.max).mul_(sign * info.eps)
    return wide + _normal(wide, generator).mul_(ulps)


def _count_zeros(tensor: torch.Tensor) -> int:
    return sum(int((chunk == 0).sum()) for [chunk] in chunks(tensor))


def _rms(x: torch.Tensor) -> torch.Tensor:
    return x.norm() / x.numel() ** 0.5  # type: ignore[no-any-return]


def _step(x: torch.Tensor) -> torch.Tensor:
    """A power of two, at most half the values' size, so that its multiples are exact in every dtype."""
    return (_rms(x).log2().floor() - 1).exp2()


def _thinned(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    thinned = x.where(_normal(x, generator) > 1, 0)
    if x.ndim > 1:
        thinned[0] = 0
    return thinned


def _scaled(factor: float) -> Family:
    return Family(f"inputs ×{factor:.4g}", lambda x, _: x * factor, stress=True)


def _shifted(mean: float) -> Family:
    label = f"inputs of mean {mean:g} and spread {_SPREAD}"
    return Family(label, lambda x, generator: _normal(x, generator) * _SPREAD + mean, stress=True)


def _spiked(factor: float) -> Family:
    def transform(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        return x.where(_normal(x, generator) < 3, x * factor)

    return Family(f"inputs with rare spikes ×{factor:g}", transform, stress=True)


def _normal(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.empty_like(like, memory_format=torch.contiguous_format).normal_(generator=generator)
