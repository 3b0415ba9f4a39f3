"""Input distributions whose rows, samples or features have very different sizes."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice

import torch

from evolve.fitness.judge.inputs.distributions import Change, InputDistribution, Tensors, Variants, each
from evolve.tensors.tolerance import Answer, rms, widened

_MOST_INPUTS = 3
_MOST_PAIRINGS = 16
_UNCHANGED = 0.02  # of the outputs' size
# The powers of two that large and small slices get, in ever milder variants.
_EXPONENTS = {
    torch.float16: [(5, -10), (0, -8)],
    torch.bfloat16: [(10, -16), (0, -16), (0, -8)],
    torch.float32: [(10, -20), (0, -20), (0, -8)],
}
_OPPOSED_EXPONENTS = {torch.float16: [5], torch.float32: [20, 5]}


def uneven_scales(paths: Sequence[str], weights: Collection[str], tensors: Tensors) -> Iterator[Variants]:
    """Yield the distributions that scale slices of an input up or down."""
    yield [InputDistribution("the problem's inputs", stress=True, rule="small")]
    for path in paths[:_MOST_INPUTS]:
        exponents = _EXPONENTS.get(tensors[path].dtype, _EXPONENTS[torch.float32])
        for axis in _axes(tensors[path]):
            yield [_uneven(path, axis, large, small) for large, small in exponents]
    for path, axis, partners in islice(_pairings(paths, weights, tensors), _MOST_PAIRINGS):
        powers = _OPPOSED_EXPONENTS.get(tensors[path].dtype, _OPPOSED_EXPONENTS[torch.float32])
        yield [_opposed(path, axis, partners, power) for power in powers]


def _uneven(path: str, axis: int, large: int, small: int) -> InputDistribution:
    def scaling(high: int, low: int) -> Change:
        def transform(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
            return _scaled_along(x, axis, _two_levels(x.shape[axis], generator, high, low))

        return each([path], transform)

    return InputDistribution(
        f"{path} scaled along axis {axis} by 2^{large} or 2^{small}",
        scaling(large, small),
        stress=True,
        rule="small",
        controls=(scaling(small, small), scaling(large, large)),
    )


def _opposed(path: str, axis: int, partners: Mapping[str, int], exponent: int) -> InputDistribution:
    """Return features scaled up or down, with the other operands of a matmul scaled by the inverse."""

    def change(tensors: Tensors, generator: torch.Generator) -> Tensors:
        factors = _two_levels(tensors[path].shape[axis], generator, exponent, -exponent)
        scaled = {name: _scaled_along(tensors[name], other, 1 / factors) for name, other in partners.items()}
        return scaled | {path: _scaled_along(tensors[path], axis, factors)}

    label = f"{path} scaled along axis {axis} by 2^±{exponent}, and {' and '.join(partners)} by the inverse"
    return InputDistribution(label, change, stress=True, applies=_keeps_the_answer)


def _pairings(
    paths: Sequence[str], weights: Collection[str], tensors: Tensors
) -> Iterator[tuple[str, int, dict[str, int]]]:
    """Yield the axes that a matmul might sum over: one of an input, with one each of some other tensors."""
    matrices = [name for name in weights if tensors[name].ndim > 1]
    for number, path in enumerate(paths[:_MOST_INPUTS]):
        for axis in reversed(_axes(tensors[path])):
            length = tensors[path].shape[axis]
            layers = [name for name in matrices if tensors[name].shape[1] == length]
            if len(layers) > 1:  # such as the gate and the up projection
                yield path, axis, dict.fromkeys(layers[:2], 1)
            for name in [*paths[number + 1 : _MOST_INPUTS], *matrices[:2]]:
                others = (other for other in _axes(tensors[name]) if tensors[name].shape[other] == length)
                yield from ((path, axis, {name: other}) for other in others)


def _keeps_the_answer(changed: Tensors, eager: Callable[[Tensors], Answer]) -> bool:
    before = eager({})
    for path, after in eager(changed).items():
        if after.shape != before[path].shape:
            return False
        if after.is_floating_point():
            usual = widened(before[path])
            if not rms(widened(after) - usual, finite=True) <= _UNCHANGED * rms(usual):
                return False
    return True


def _axes(tensor: torch.Tensor) -> list[int]:
    """Return the first two axes and the last two, if they are longer than 1."""
    axes = range(tensor.ndim)
    return sorted(axis for axis in {*axes[:2], *axes[-2:]} if tensor.shape[axis] > 1)


def _two_levels(length: int, generator: torch.Generator, high: int, low: int) -> torch.Tensor:
    is_high = torch.randperm(length, generator=generator, device=generator.device) % 2 == 0
    return torch.where(is_high, 2.0**high, 2.0**low)


def _scaled_along(tensor: torch.Tensor, axis: int, factors: torch.Tensor) -> torch.Tensor:
    return (tensor.movedim(axis, -1) * factors).movedim(-1, axis).to(tensor.dtype)
