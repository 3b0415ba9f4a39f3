"""Input distributions with values that the sample lacks: other signs of weights, masks and integers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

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
from evolve.fitness.judge.inputs.input_roles import InputRoles, extremes
from evolve.fitness.judge.inputs.special_values import zero_slices
from evolve.tensors.tolerance import Answer

_MOST_LEFT_OUT = 8
_BEYOND_THE_SAMPLE = 4  # times its largest magnitude
_FLIPPED = 0.25


def unseen_values(roles: InputRoles, weights: Collection[str], tensors: Tensors) -> Iterator[Variants]:
    """Yield the distributions of other weights, masks and integers that apply to these inputs."""
    learned = [*weights, *(path for path in roles.placeholders if path not in roles.scales)]
    signed = [name for name in learned if not name.endswith("_var")]
    yield _of_weights(
        "weights of either sign", signed, tensors, lambda x, generator: x * normal(x, generator).sign()
    )
    yield _of_weights("weights of the opposite sign", signed, tensors, lambda x, _: -x)
    yield _of_weights(
        "weights with rows and columns of zeros", learned, tensors, partial(zero_slices, axes=[0, -1])
    )
    for path in roles.masks:
        if tensors[path].ndim:
            yield [InputDistribution(f"{path} in another pattern", _replacing(path, _shuffled), stress=True)]
    for path in roles.constants:
        variants = (_replacing(path, partial(_loosened, least=least)) for least in (1, 0))
        yield [
            InputDistribution(f"{path} with more than one value", change, stress=True) for change in variants
        ]
    for path in roles.numbers:
        yield [_other_integers(path, low, high) for low, high in _wider_bounds(tensors[path])]


def _of_weights(label: str, names: Sequence[str], tensors: Tensors, transform: Transform) -> Variants:
    """Return a change of the weights. Some may have to stay positive, so later variants leave some out.

    They leave out each small weight in turn, and then all vectors.
    """
    smallest = sorted(names, key=lambda name: tensors[name].numel())[:_MOST_LEFT_OUT]
    groups = [names, *([name for name in names if name != kept] for kept in smallest)]
    groups = [group for group in (*groups, [name for name in names if tensors[name].ndim > 1]) if group]
    return [InputDistribution(label, each(group, transform), stress=True, rule="zero") for group in groups]


def _shuffled(mask: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Shuffle the columns, so that no row is left wholly masked."""
    return mask[..., torch.randperm(mask.shape[-1], generator=generator, device=mask.device)]


def _loosened(constant: torch.Tensor, generator: torch.Generator, least: int) -> torch.Tensor:
    """Change some elements: flip a 0 or a 1, and lower any other number, but not below `least`."""
    draws = torch.rand(constant.shape, generator=generator, device=constant.device)
    draws.view(-1)[-1] = _FLIPPED / 2
    value = int(constant.flatten()[0])
    others = least + (draws / _FLIPPED * (value - least)).long() if value > 1 else int(value == 0)
    return torch.where(draws < _FLIPPED, others, constant.long()).to(constant.dtype)


def _wider_bounds(sample: torch.Tensor) -> list[tuple[int, int]]:
    """Return ever narrower bounds: a byte's whole range, or well beyond the values that were seen."""
    limits = torch.iinfo(sample.dtype)
    low, high = map(int, extremes(sample))
    reach = max(255, _BEYOND_THE_SAMPLE * max(-low, high))
    wanted = [(-reach, reach), (min(low, 0), reach), (min(low, 1), reach), (min(low, 1), 2 * abs(high) + 2)]
    return list(dict.fromkeys((max(low, limits.min), min(high, limits.max) + 1) for low, high in wanted))


def _other_integers(path: str, low: int, end: int) -> InputDistribution:
    def draw(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        values = torch.empty(like.shape, dtype=torch.int64, device=like.device)
        values.random_(low, end if end < 1 << 63 else None, generator=generator)
        values.view(-1)[0], values.view(-1)[-1] = low, end - 1
        return values.to(like.dtype)

    label = f"{path} from {low} to {end - 1}"
    return InputDistribution(label, _replacing(path, draw), stress=True, applies=_stays_in_range)


def _stays_in_range(changed: Tensors, eager: Callable[[Tensors], Answer]) -> bool:
    """Return whether the reference stays finite, and its own integer arithmetic does not overflow."""
    answer = eager(changed)
    floats = {path: output.float() for path, output in answer.items() if output.is_floating_point()}
    if not all(output.isfinite().all() for output in floats.values()):
        return False
    [tensor] = changed.values()
    if extremes(tensor)[1] == torch.iinfo(tensor.dtype).max and tensor.itemsize > 1:
        return True  # these are packed bits, which mean something else in a wider type
    try:
        wide = eager({path: tensor.long() for path, tensor in changed.items()})
    except RuntimeError:  # it needs that very dtype
        return True
    return all(
        wide[path].shape != output.shape or torch.allclose(wide[path].float(), output, rtol=0.02)
        for path, output in floats.items()
    )


def _replacing(path: str, transform: Transform) -> Change:
    return lambda tensors, generator: {path: transform(tensors[path], generator)}
