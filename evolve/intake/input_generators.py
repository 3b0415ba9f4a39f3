"""Writes the code that draws tensors like the recorded ones."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from evolve.core.errors import UsageError
from evolve.intake.call_groups import ArgumentLeaf, CallGroup
from evolve.intake.size_formulas import Term
from evolve.problems.recording.values import Floats, Integers, Repeat, combined

_SPREAD_OF_A_UNIFORM = 4  # its whole width is 3.5 deviations
_REPEATING = {"halves": ".tile(2)", "pairs": ".repeat_interleave(2, dim=-1)"}
_MOST_TO_SHUFFLE = 1 << 24
_MOST_EXACT = 1 << 16
_BEYOND_CHANCE = math.log(1000)
_MASKING = -1e4
_RAREST_IN_A_MASK = 0.1  # or a kernel could ignore the mask


class TensorUse(NamedTuple):
    """What the reference does with a tensor. The defaults are for one that could not be run."""

    only_computes: bool = False  # it is no index, length or label, so the judge tries any value
    markers: tuple[int, ...] = ()  # the values that it singles out, such as an ignored label
    scatters: bool = True  # it writes through indices, where equal ones would leave the answer open


class InputGenerator(NamedTuple):
    """The code that makes one argument, and what kernels may assume of its values."""

    code: str
    assumptions: tuple[str, ...] = ()  # what a kernel may rely on, in words that follow "is"
    is_structured: bool = False  # the judge must not vary its values
    is_mask: bool = False


def literal(value: object) -> str:
    """Return Python source for a scalar."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return f'"{value}"' if isinstance(value, str) and value.isidentifier() else repr(value)


def draw(group: CallGroup, arg: ArgumentLeaf, use: TensorUse) -> InputGenerator:
    """Return the code that draws a tensor with the recorded dtype, layout and distribution."""
    first = arg.tensors[0]
    if not isinstance(dtype := getattr(torch, first.dtype, None), torch.dtype):
        raise UsageError(f"'{arg.name}' has the dtype {first.dtype}, which this PyTorch does not know")
    if dtype.is_complex:
        generator = InputGenerator(f"torch.randn({_list_code(arg.shape)}, dtype=torch.complex128)")
    elif dtype.is_floating_point:
        generator = _floats(group, arg)
    else:
        generator = _integers(group, arg, use, is_bool=dtype is torch.bool)
    code = f"{generator.code}.to({dtype})"
    if first.offset or not arg.layouts[0].is_contiguous:
        offset = f", offset={first.offset}" if first.offset else ""
        code = f"strided({code}, {_list_code(arg.strides)}{offset})"
    return generator._replace(code=code)


def _floats(group: CallGroup, arg: ArgumentLeaf) -> InputGenerator:
    """Return the code for a float tensor. The largest recorded tensor decides its distribution."""
    by_size = sorted(
        zip(arg.tensors, group.values_at(arg), strict=True), key=lambda pair: -math.prod(pair[0].shape)
    )
    seen = [summary for _, summary in by_size if isinstance(summary, Floats)]
    if not seen:
        return InputGenerator(f"torch.randn({_list_code(arg.shape)})")
    if seen[0].levels or (not seen[0].spread and any(summary.levels for summary in seen)):
        levels = dict(next(summary.levels for summary in seen if summary.levels))
        known = [summary.in_every_row for summary in seen if summary.levels or not summary.spread]
        in_every_row = [_level(level) for level in levels if all(level in row_levels for row_levels in known)]
        return _mask(arg, {_level(level): share for level, share in levels.items()}, in_every_row)
    seen = [summary for summary in seen if not summary.levels]
    repeats: set[Repeat | None] = {summary.repeat for summary in seen if summary.spread}
    if len(repeats) > 1 or not (repeat := next(iter(repeats), None)):
        return InputGenerator(f"torch.empty({_list_code(arg.shape)}).{_distribution(seen)}")
    *outer, last = arg.shape
    half = _list_code([*outer, f"{last} // 2" if last.factors else last.number // 2])
    code = f"torch.empty({half}).{_distribution(seen)}{_REPEATING[repeat]}"
    return InputGenerator(code, (f"made of equal {repeat}",), is_structured=True)


def _level(value: float) -> float:
    """Return a mask's value as it is if a reference may test for it, and else rounded."""
    return value if value <= _MASKING or (value.is_integer() and abs(value) < 1000) else _rounded(value)


def _distribution(seen: list[Floats]) -> str:
    low, high = min(summary.low for summary in seen), max(summary.high for summary in seen)
    mean, spread = seen[0].mean, seen[0].spread
    if _rounded(low) == _rounded(high):  # weights as they start out, which a kernel could otherwise ignore
        mean, spread = low, abs(low) / 10 or 1
    elif low >= 0 or high <= 0 or high - low < _SPREAD_OF_A_UNIFORM * spread or not spread:
        return f"uniform_({low:.3g}, {high:.3g})"
    return f"normal_({0 if abs(mean) < spread / 10 else _rounded(mean)}, {_rounded(spread)})"


def _mask(arg: ArgumentLeaf, levels: dict[float, float], in_every_row: Sequence[float]) -> InputGenerator:
    """Return the code for a mask.

    A row that is wholly masked often has no answer, so a level that every recorded row had is in every drawn
    row. If there are several, the greatest is the likeliest to mean "keep".
    """
    shares = [max(share, _RAREST_IN_A_MASK) for share in levels.values()]
    up_to = [round(total / sum(shares), 2) for total in accumulate(shares[:-1])]
    kept = f", in_every_row={literal(max(in_every_row))}" if in_every_row else ""
    return InputGenerator(
        f"mask({_list_code(arg.shape)}, {_list_code(list(map(literal, levels)))}, {up_to}{kept})",
        is_mask=True,
    )


def _integers(group: CallGroup, arg: ArgumentLeaf, use: TensorUse, *, is_bool: bool) -> InputGenerator:
    """Return the code for an integer or bool tensor, with each property that is unlikely to be chance."""
    by_call = {
        call: summary for call, summary in enumerate(group.values_at(arg)) if isinstance(summary, Integers)
    }
    if not by_call:
        return InputGenerator(
            f"torch.zeros({_list_code(arg.shape)})", ("always 0, because its values could not be read",)
        )
    seen = combined(list(by_call.values()))
    counts = [(math.prod(arg.tensors[call].shape), summary.readings) for call, summary in by_call.items()]
    if is_bool or (seen.low, seen.high, seen.distinct) == (0, 1, False):
        return _mask(arg, {0: 1 - seen.mean, 1: seen.mean}, seen.in_every_row)
    low, options = seen.low, {}
    if len(seen.negatives) == 1 and seen.least_natural is not None:
        low = seen.least_natural
        # Padding, as in a block table, may stand only where other inputs say so. It is left to the samples.
        if use.only_computes or seen.low in use.markers or -1 in use.markers:
            options["mark"] = str((seen.low, min(_rounded(seen.negative_share), 0.9)))
    span = seen.high - low + 1
    # How unlikely it is, as a logarithm, that random values were distinct, or sorted, in every reading.
    unique = sum(readings * count * (count - 1) / 2 / span for count, readings in counts)
    ordered = sum(readings * math.lgamma(count + 1) for count, readings in counts)
    end = _end_of_offsets(group, by_call)
    found = {
        "distinct": seen.distinct
        and unique > 0
        and span < _MOST_TO_SHUFFLE
        and (use.scatters or unique > _BEYOND_CHANCE),
        "offsets": seen.ascending and ordered > 0 and end is not None,
    }
    found["ascending"] = seen.ascending and span > 1 and ordered > _BEYOND_CHANCE and not found["offsets"]
    width = max(arg.tensors[call].shape[-1:] or (1,) for call in by_call)[0]
    unique_in_rows = sum(readings * count * (width - 1) / 2 / span for count, readings in counts)
    is_small = span * max(count for count, _ in counts) < width * _MOST_TO_SHUFFLE
    in_rows = seen.distinct_in_rows and is_small and unique_in_rows > (0 if use.scatters else _BEYOND_CHANCE)
    if in_rows and not found["distinct"]:
        found |= {"distinct": True, "in_rows": True}
    options |= {name: "True" for name in found if found[name]}
    low, highest = _without_secrets(group, low, seen.high)
    high = str(end) if found["offsets"] else _upper_bound(group, by_call, highest)
    arguments = [
        _list_code(arg.shape),
        str(low),
        high,
        *(f"{name}={value}" for name, value in options.items()),
    ]
    bounds = f"at most {max(low, 1)}" if span == 1 else f"from {low} to {high}"
    assumptions = (
        () if use.only_computes else (bounds, *(name.replace("_", " ") for name in found if found[name]))
    )
    return InputGenerator(f"integers({', '.join(arguments)})", assumptions)


def _end_of_offsets(group: CallGroup, by_call: dict[int, Integers]) -> Term | None:
    """Return the size of an axis that the integers spanned from 0 in every call, as offsets do."""
    if not all(summary.spans_all and summary.low == 0 for summary in by_call.values()):
        return None
    for arg in group.args:
        for axis, size in enumerate(arg.shape):
            if all(arg.tensors[call].shape[axis] == summary.high for call, summary in by_call.items()):
                return size
    return None


def _without_secrets(group: CallGroup, low: int, high: int) -> tuple[int, int]:
    """Round bounds inwards if they are too large for indices, as they may be somebody's keys or ids."""
    most = max(math.prod(tensor.shape) for arg in group.args for tensor in arg.tensors)

    def rounded(bound: int, sign: int) -> int:
        unit: int = 10 ** max(0, len(str(abs(bound))) - 2)
        return bound if abs(bound) <= max(most, _MOST_EXACT) else sign * (sign * bound // unit * unit)

    return min(rounded(low, -1), rounded(high, 1)), rounded(high, 1)


def _upper_bound(group: CallGroup, by_call: dict[int, Integers], highest: int) -> str:
    """Return code for an upper bound. Indices and lengths stay below each size that always bounded them.

    That may also be a size times a fixed one, as a length is at most a table's width times the page size.
    """
    fixed = sorted({size.number for arg in group.args for size in arg.shape if not size.factors})
    bounds, is_tight = [], False
    for name, column in group.sizes.items():
        if (room := min(column[call] - summary.high for call, summary in by_call.items())) >= 0:
            bounds.append(f"{name} - 1" if room else name)
            is_tight = is_tight or highest >= max(column) - 1
            continue
        for factor in (factor for factor in fixed if factor * min(column) < highest):
            if (room := min(factor * column[call] - summary.high for call, summary in by_call.items())) >= 0:
                bounds.append(f"{factor} * {name}" + " - 1" * bool(room))
                break
    bounds += [] if is_tight else [str(highest)]
    return bounds[0] if len(bounds) == 1 else f"min({', '.join(bounds)})"


def _list_code(items: Sequence[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")
