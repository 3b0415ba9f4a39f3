"""Input distributions for quantised data: 8-bit floats over all their range, and scales of every size."""

from collections.abc import Iterator, Sequence

import torch

from evolve.fitness.judge.inputs.distributions import (
    Change,
    InputDistribution,
    Tensors,
    Transform,
    Variants,
    each,
    normal,
)
from evolve.fitness.judge.inputs.input_roles import InputRoles
from evolve.fitness.judge.inputs.special_values import nan_in, zero_slices

_MOST_TENSORS = 4  # that get distributions of their own
_SHARES = (1, 1 / 8, 1 / 64)  # of the dtype's range, in ever milder variants
_STRENGTHS = (1000.0, 30.0, 3.0)
_EXPONENTS = (8, 4, 2)


def quantised_values(roles: InputRoles, tensors: Tensors) -> Iterator[Variants]:
    """Yield the distributions that apply to these 8-bit floats and scales, be they inputs or weights."""
    if roles.float8:
        yield from _filling_the_range(roles.float8, roles.scales, tensors)
        zeros = each(roles.float8, lambda x, generator: zero_slices(x, generator, [0, -1]))
        yield [
            InputDistribution("8-bit floats with rows and columns of zeros", zeros, stress=True, rule="zero")
        ]
    for path in roles.float8[:_MOST_TENSORS]:
        yield [_subnormal(path, tensors[path].dtype)]
        if path not in roles.weights:  # no checkpoint holds a NaN, and fast ways to decode one drop it
            yield [nan_in(path)]
    for path in roles.scales[:_MOST_TENSORS]:
        yield [_scaled(path, factor) for factor in _STRENGTHS]
        yield [_scaled(path, 1 / factor) for factor in _STRENGTHS]
        yield [_uneven(path, exponent) for exponent in _EXPONENTS]
        if tensors[path].numel() > 1:  # an empty block has a scale of 0, unless its quantiser clamps that
            zeros = each([path], lambda x, generator: zero_slices(x, generator, range(x.ndim)))
            yield [InputDistribution(f"the scales {path} with some zeros", zeros, stress=True, rule="zero")]


def _filling_the_range(paths: Sequence[str], scales: Sequence[str], tensors: Tensors) -> Iterator[Variants]:
    """Yield 8-bit floats as large as a quantiser makes them, with scales that keep the results in range."""
    limits = {path: torch.finfo(tensors[path].dtype).max for path in paths}
    peaks = {path: float(tensors[path].float().abs_().nan_to_num_(0, 0).max()) for path in paths}
    growth = max(limits[path] / (peaks[path] or 1) for path in paths)

    def filling(transform: Transform, share: float) -> Change:
        def of_one(path: str) -> Change:
            top = limits[path] * share
            return each([path], lambda x, generator: top * transform(x, generator))

        changes = [each(scales, lambda x, _: x / (growth * share)), *map(of_one, paths)]
        return lambda given, generator: {
            path: new for change in changes for path, new in change(given, generator).items()
        }

    transforms: dict[str, Transform] = {
        "over their range": lambda x, generator: normal(x, generator) / 3,
        "all large and positive": lambda x, generator: 1 - normal(x, generator).abs_() / 8,
    }
    for words, transform in transforms.items():
        yield [
            InputDistribution(
                f"8-bit floats {words}, up to {share:.0%} of the largest",
                filling(transform, share),
                stress=True,
            )
            for share in _SHARES
        ]


def _subnormal(path: str, dtype: torch.dtype) -> InputDistribution:
    change = each([path], lambda x, generator: normal(x, generator) * torch.finfo(dtype).tiny / 2)
    return InputDistribution(f"{path} so small that it is mostly subnormal", change, stress=True)


def _scaled(path: str, factor: float) -> InputDistribution:
    return InputDistribution(
        f"the scales {path} ×{factor:.4g}", each([path], lambda x, _: x * factor), stress=True
    )


def _uneven(path: str, exponent: int) -> InputDistribution:
    def transform(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        return x * torch.empty_like(x).uniform_(-exponent, exponent, generator=generator).exp2_()

    return InputDistribution(
        f"the scales {path} up to 2^±{exponent} apart", each([path], transform), stress=True
    )
