"""Lists every input distribution that kernels are checked on, by the stage that uses it.

To add one, put it in `stability` or `edges` if it is cheap enough for every kernel, and else in `hard`. An
entry is a list of variants, strongest first: the judge uses the first that the reference has an answer to.
`paths` are those of the float inputs that may take any value.
"""

from collections.abc import Collection

import torch

from evolve.fitness.judge.inputs.distributions import (
    InputDistribution,
    Tensors,
    Transform,
    Variants,
    each,
    is_variable,
    normal,
    perturbation,
    rms,
)
from evolve.fitness.judge.inputs.input_roles import InputRoles
from evolve.fitness.judge.inputs.quantised_values import quantised_values
from evolve.fitness.judge.inputs.special_values import special_values
from evolve.fitness.judge.inputs.uneven_scales import uneven_scales
from evolve.fitness.judge.inputs.unseen_values import unseen_values

_SPREAD = 0.1
_ULPS_IN_A_SPREAD = 8
_STRENGTHS = (1000.0, 100.0, 30.0, 10.0, 3.0)


def stability(paths: Collection[str], eps: float) -> list[Variants]:
    """Return the distributions of the `stability` stage. `eps` is that of the inputs' coarsest dtype."""
    means = [mean for mean in _STRENGTHS if mean * eps * _ULPS_IN_A_SPREAD <= _SPREAD] or [1.0]
    return [
        [InputDistribution("signed inputs", each(paths, lambda x, generator: normal(x, generator) * rms(x)))],
        [_scaled(paths, factor) for factor in _STRENGTHS],
        [_scaled(paths, 1 / factor) for factor in _STRENGTHS],
        [_shifted(paths, mean) for mean in means],
        [_spiked(paths, factor) for factor in _STRENGTHS],
    ]


def edges(paths: Collection[str]) -> list[Variants]:
    """Return the distributions of the `edges` stage."""
    transforms: dict[str, Transform] = {
        # Well below zero, so that padding or a start value of 0 outweighs them.
        "negative inputs": lambda x, _: -x.abs() - 8 * rms(x),
        "inputs full of ties": lambda x, _: ((x / _step(x)).floor_() + 0.5) * _step(x),
        "inputs that are mostly zero": _thinned,
    }
    return [
        [InputDistribution(label, each(paths, transform), stress=True)]
        for label, transform in transforms.items()
    ]


def hard(roles: InputRoles, tensors: Tensors) -> list[Variants]:
    """Return the distributions of the `values` stage. `tensors` holds a sample's inputs, and the weights."""
    weights = [name for name in roles.weights if is_variable(tensors[name]) and name not in roles.scales]
    return [
        *unseen_values(roles, weights, tensors),
        *special_values(roles, tensors),
        *uneven_scales(roles.continuous, weights, tensors),
        *quantised_values(roles, tensors),
    ]


def other_fixed_inputs(paths: Collection[str]) -> Variants:
    """Return a new draw of the fixed inputs. Those at `paths` are drawn as ones or zeros, and get others."""
    changes = (perturbation(paths, signed=True), perturbation(paths, signed=False), None)
    return [InputDistribution("other fixed inputs", change, renews_fixed=True) for change in changes]


def _step(x: torch.Tensor) -> torch.Tensor:
    """Return a power of two, at most half the values' size, whose multiples are exact in every dtype."""
    return (rms(x).log2().floor() - 1).exp2()


def _thinned(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    thinned = x.where(normal(x, generator) > 1, 0)
    if x.ndim > 1:
        thinned[0] = 0
    return thinned


def _scaled(paths: Collection[str], factor: float) -> InputDistribution:
    return InputDistribution(f"inputs ×{factor:.4g}", each(paths, lambda x, _: x * factor), stress=True)


def _shifted(paths: Collection[str], mean: float) -> InputDistribution:
    change = each(paths, lambda x, generator: normal(x, generator) * _SPREAD + mean)
    return InputDistribution(f"inputs of mean {mean:g} and spread {_SPREAD}", change, stress=True)


def _spiked(paths: Collection[str], factor: float) -> InputDistribution:
    change = each(paths, lambda x, generator: x.where(normal(x, generator) < 3, x * factor))
    return InputDistribution(f"inputs with rare spikes ×{factor:g}", change, stress=True)
