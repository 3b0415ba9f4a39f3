"""Input distributions with the special values of real data: zeros, minus infinity, NaN and ignored labels."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import torch

from evolve.fitness.judge.inputs.distributions import (
    Change,
    InputDistribution,
    Tensors,
    Variants,
    each,
    normal,
    rms,
)
from evolve.fitness.judge.inputs.input_roles import InputRoles
from evolve.tensors.tolerance import Answer, is_finite, widened

_MOST_INPUTS = 6  # that get distributions of their own
_MOST_NANS = 32
_LABELLED_ROWS = 24  # that get a masked prefix, over all of its draws
_SCATTERED = 0.5  # deviations; about a third of the elements lie beyond


def special_values(roles: InputRoles, tensors: Tensors) -> Iterator[Variants]:
    """Yield the distributions of special values that apply to these inputs."""
    yield from _markers(roles)
    yield from _zeros(roles.continuous, tensors)
    for path in roles.continuous[:_MOST_INPUTS]:
        yield from _masks(path, tensors, sorted(tensors.keys() & roles.usage.indices))
        yield [nan_in(path)]


def zero_slices(tensor: torch.Tensor, generator: torch.Generator, axes: Sequence[int]) -> torch.Tensor:
    """Return a copy with zeros at the first index of each axis, which tensors share, and at a random one."""
    tensor = tensor.clone()
    for axis in (axis for axis in axes if -tensor.ndim <= axis and tensor.shape[axis] > 1):
        index = torch.randint(tensor.shape[axis] - 1, [2], generator=generator, device=tensor.device)
        index[0] = 0
        tensor.index_fill_(axis, index, 0)
    return tensor


def _markers(roles: InputRoles) -> Iterator[Variants]:
    def marking(path: str, marker: int, share: float) -> Change:
        def change(tensors: Tensors, generator: torch.Generator) -> Tensors:
            draws = torch.rand(tensors[path].shape, generator=generator, device=generator.device)
            draws.view(-1)[0] = 0
            return {path: tensors[path].masked_fill(draws < share, marker)}

        return change

    for path, markers in roles.markers.items():
        for marker in markers:
            label = f"the value {marker}, which the reference singles out, in {{}} of {path}"
            yield [InputDistribution(label.format("part"), marking(path, marker, 0.3), stress=True)]
            yield [InputDistribution(label.format("all"), marking(path, marker, 1), stress=True, rule="zero")]


def _zeros(paths: Sequence[str], tensors: Tensors) -> Iterator[Variants]:
    groups = [paths, *([path] for path in paths[:_MOST_INPUTS] if len(paths) > 1)] if paths else []
    for axis in range(-max((tensors[path].ndim for path in paths), default=0), 0):
        yield [_zeros_along(axis, group) for group in groups]
    if groups:
        label = "inputs that are all zero"
        yield [
            InputDistribution(label, each(group, lambda x, _: x * 0), stress=True, rule="zero")
            for group in groups
        ]


def _zeros_along(axis: int, paths: Sequence[str]) -> InputDistribution:
    """Return slices of zeros. What follows from them may be tiny, as a quantiser's scale is, yet counts."""
    return InputDistribution(
        f"inputs with zeros at some indices of axis {axis}",
        each(paths, partial(zero_slices, axes=[axis])),
        stress=True,
        rule="small",
        controls=(each(paths, lambda x, _: x * 0), each([], lambda x, _: x)),
    )


def _masks(path: str, sample: Tensors, labels: Sequence[str]) -> Iterator[Variants]:
    def masking(pattern: Callable[[torch.Tensor, torch.Generator], torch.Tensor], axis: int) -> Change:
        def change(tensors: Tensors, generator: torch.Generator) -> Tensors:
            hidden = pattern(tensors[path].movedim(axis, -1), generator)
            for label in labels:
                _unmask_labels(hidden, tensors[label])
            hide = each([path], lambda x, _: x.masked_fill(hidden.movedim(-1, axis), -torch.inf))
            return hide(tensors, generator)

        return change

    for axis in (axis for axis, size in enumerate(sample[path].shape) if size > 2):
        rows = sample[path].numel() // sample[path].shape[axis]
        has_labels = any(sample[label].numel() == rows > 0 for label in labels)
        for name, pattern in _PATTERNS.items():
            label = f"{path} masked with -inf, {name} along axis {axis}"
            masked = InputDistribution(label, masking(pattern, axis), stress=True, applies=_is_only_masked)
            # A label that lies in the first tile keeps it uncovered, so a few rows are drawn several times.
            draws = math.ceil(_LABELLED_ROWS / rows) if has_labels and pattern is _prefix else 1
            yield from [[masked]] * draws


def _prefix(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Hide the start of each row: all but one element of the first row, and at least half of the others."""
    ends = _row_positions(x, generator, 0.5, 1).clamp_(max=x.shape[-1] - 1)
    ends.view(-1)[0] = x.shape[-1] - 1
    return torch.arange(x.shape[-1], device=x.device) < ends


def _tiles(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Hide the middle of each row, and the end of some."""
    starts, ends = _row_positions(x, generator, 0, 0.25) + 1, _row_positions(x, generator, 0.75, 1.25)
    positions = torch.arange(x.shape[-1], device=x.device)
    return (starts <= positions) & (positions < ends)


def _scattered(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    hidden = normal(x, generator) > _SCATTERED
    return hidden.scatter_(-1, _row_positions(x, generator, 0, 1).clamp_(max=x.shape[-1] - 1), False)


_PATTERNS = {"over a prefix": _prefix, "over whole tiles": _tiles, "scattered": _scattered}


def _row_positions(x: torch.Tensor, generator: torch.Generator, low: float, high: float) -> torch.Tensor:
    """Return a random position for each row, between two shares of its length."""
    shares = torch.empty([*x.shape[:-1], 1], device=x.device).uniform_(low, high, generator=generator)
    return (shares * x.shape[-1]).long()


def _unmask_labels(hidden: torch.Tensor, labels: torch.Tensor) -> None:
    """Uncover the element that each row's label names, because a loss would be infinite there."""
    if labels.numel() == hidden.shape[:-1].numel():
        index = labels.long().reshape(*hidden.shape[:-1], 1)
        hidden.scatter_(-1, index.clamp(0, hidden.shape[-1] - 1), False)


def _is_only_masked(changed: Tensors, eager: Callable[[Tensors], Answer]) -> bool:
    """Return whether the outputs stay finite, but for those that pass the mask on, as log_softmax does."""
    [masked], unmasked = changed.values(), cache(partial(eager, {}))
    for path, output in eager(changed).items():
        if is_finite(output):
            continue
        output, before = widened(output), widened(unmasked()[path])
        if output.shape != before.shape:
            return False
        is_new = before.isfinite() & ~output.isfinite()
        # An elementwise operator hands it on too, but then it was no mask: the other outputs are as before.
        if output.shape == masked.shape and ((output != before) & output.isfinite()).any():
            is_new &= ~(output.isneginf() & masked.isneginf())
        if is_new.any():
            return False
    return True


def nan_in(path: str) -> InputDistribution:
    """Return an input with a few NaN, which must reach the outputs that depend on them."""

    def placing(times_rms: float) -> Change:
        def transform(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
            count = max(1, min(_MOST_NANS, x.numel() // 256))
            places = torch.randint(x.numel(), [count], generator=generator, device=x.device)
            return x.flatten().index_fill(0, places, times_rms * float(rms(x))).view(x.shape)

        return each([path], transform)

    return InputDistribution(
        f"a few NaN in {path}", placing(torch.nan), rule="nan", controls=(placing(8), placing(-8))
    )
