"""Writes the code that draws tensors like the recorded ones."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from evolve.core.errors import UsageError
from evolve.intake.forms import ArgumentLeaf, CallGroup
from evolve.intake.terms import Term
from evolve.problems.recording.values import Floats, Integers, Repeat, combined

_SPREAD_OF_A_UNIFORM = 4  # its whole width is 3.5 deviations
_REPEATING = {"halves": ".tile(2)", "pairs": ".repeat_interleave(2, dim=-1)"}
_MOST_TO_SHUFFLE = 1 << 24
_MOST_EXACT = 1 << 16
_BEYOND_CHANCE = math.log(1000)
_MASKING = -1e4
_RAREST_IN_A_MASK = 0.1  # or a kernel could ignore the mask


class Use(NamedTuple):
    """What the reference does with a tensor. The defaults are for one that could not be run."""

    only_computes: bool = False  # it is no index, length or label, so the judge tries any value
    markers: tuple[int, ...] = ()  # the values that it singles out, such as an ignored label
    scatters: bool = True  # it writes through indices, where equal ones would leave the answer open


class Drawing(NamedTuple):
    code: str
    promises: tuple[str, ...] = ()  # what a kernel may rely on, in words that follow "is"
    is_structured: bool = False  # the judge must not vary its values
    is_mask: bool = False


def literal(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return f'"{value}"' if isinstance(value, str) and value.isidentifier() else repr(value)


def draw(form: CallGroup, place: ArgumentLeaf, use: Use) -> Drawing:
    first = place.tensors[0]
    if not isinstance(dtype := getattr(torch, first.dtype, None), torch.dtype):
        raise UsageError(f"'{place.name}' has the dtype {first.dtype}, which this PyTorch does not know")
    if dtype.is_complex:
        drawing = Drawing(f"torch.randn({_listed(place.shape)}, dtype=torch.complex128)")
    elif dtype.is_floating_point:
        drawing = _floats(form, place)
    else:
        drawing = _integers(form, place, use, is_bool=dtype is torch.bool)
    code = f"{drawing.code}.to({dtype})"
    if first.offset or not place.layouts[0].is_contiguous:
        code = (
            f"strided({code}, {_listed(place.strides)}{f', offset={first.offset}' if first.offset else ''})"
        )
    return drawing._replace(code=code)


def _floats(form: CallGroup, place: ArgumentLeaf) -> Drawing:
    """The largest tensor tells most."""
    by_size = sorted(
        zip(place.tensors, form.values_at(place), strict=True), key=lambda pair: -math.prod(pair[0].shape)
    )
    seen = [one for _, one in by_size if isinstance(one, Floats)]
    if not seen:
        return Drawing(f"torch.randn({_listed(place.shape)})")
    if seen[0].levels or (not seen[0].spread and any(one.levels for one in seen)):
        levels = dict(next(one.levels for one in seen if one.levels))
        known = [one.in_every_row for one in seen if one.levels or not one.spread]
        in_every_row = [_level(level) for level in levels if all(level in one for one in known)]
        return _mask(place, {_level(level): share for level, share in levels.items()}, in_every_row)
    seen = [one for one in seen if not one.levels]
    repeats: set[Repeat | None] = {one.repeat for one in seen if one.spread}
    if len(repeats) > 1 or not (repeat := next(iter(repeats), None)):
        return Drawing(f"torch.empty({_listed(place.shape)}).{_distribution(seen)}")
    *outer, last = place.shape
    half = _listed([*outer, f"{last} // 2" if last.factors else last.number // 2])
    code = f"torch.empty({half}).{_distribution(seen)}{_REPEATING[repeat]}"
    return Drawing(code, (f"made of equal {repeat}",), is_structured=True)


def _level(value: float) -> float:
    """Return a mask's value as it is if a reference may test for it, and else rounded."""
    return value if value <= _MASKING or (value.is_integer() and abs(value) < 1000) else _short(value)


def _distribution(seen: list[Floats]) -> str:
    low, high = min(one.low for one in seen), max(one.high for one in seen)
    mean, spread = seen[0].mean, seen[0].spread
    if _short(low) == _short(high):  # weights as they start out, which a kernel could otherwise ignore
        mean, spread = low, abs(low) / 10 or 1
    elif low >= 0 or high <= 0 or high - low < _SPREAD_OF_A_UNIFORM * spread or not spread:
        return f"uniform_({low:.3g}, {high:.3g})"
    return f"normal_({0 if abs(mean) < spread / 10 else _short(mean)}, {_short(spread)})"


def _mask(place: ArgumentLeaf, levels: dict[float, float], in_every_row: Sequence[float]) -> Drawing:
    """A row that is wholly masked often has no answer. The greater level is the likelier to mean "keep"."""
    shares = [max(share, _RAREST_IN_A_MASK) for share in levels.values()]
    up_to = [round(total / sum(shares), 2) for total in accumulate(shares[:-1])]
    kept = f", in_every_row={literal(max(in_every_row))}" if in_every_row else ""
    return Drawing(
        f"mask({_listed(place.shape)}, {_listed(list(map(literal, levels)))}, {up_to}{kept})", is_mask=True
    )


def _integers(form: CallGroup, place: ArgumentLeaf, use: Use, *, is_bool: bool) -> Drawing:
    rows = {row: one for row, one in enumerate(form.values_at(place)) if isinstance(one, Integers)}
    if not rows:
        return Drawing(
            f"torch.zeros({_listed(place.shape)})", ("always 0, for its values could not be read",)
        )
    seen = combined(list(rows.values()))
    counts = [(math.prod(place.tensors[row].shape), one.readings) for row, one in rows.items()]
    if is_bool or (seen.low, seen.high, seen.distinct) == (0, 1, False):
        return _mask(place, {0: 1 - seen.mean, 1: seen.mean}, seen.in_every_row)
    low, options = seen.low, {}
    if len(seen.negatives) == 1 and seen.least_natural is not None:
        low = seen.least_natural
        # Padding, as in a block table, may stand only where other inputs say so. It is left to the samples.
        if use.only_computes or seen.low in use.markers or -1 in use.markers:
            options["mark"] = str((seen.low, min(_short(seen.negative_share), 0.9)))
    span = seen.high - low + 1
    # The logarithms of the odds against random values' having been so in every reading.
    unique = sum(readings * count * (count - 1) / 2 / span for count, readings in counts)
    ordered = sum(readings * math.lgamma(count + 1) for count, readings in counts)
    end = _end_of_offsets(form, rows)
    found = {
        "distinct": seen.distinct
        and unique > 0
        and span < _MOST_TO_SHUFFLE
        and (use.scatters or unique > _BEYOND_CHANCE),
        "offsets": seen.ascending and ordered > 0 and end is not None,
    }
    found["ascending"] = seen.ascending and span > 1 and ordered > _BEYOND_CHANCE and not found["offsets"]
    width = max(place.tensors[row].shape[-1:] or (1,) for row in rows)[0]
    unique_in_rows = sum(readings * count * (width - 1) / 2 / span for count, readings in counts)
    is_small = span * max(count for count, _ in counts) < width * _MOST_TO_SHUFFLE
    in_rows = seen.distinct_in_rows and is_small and unique_in_rows > (0 if use.scatters else _BEYOND_CHANCE)
    if in_rows and not found["distinct"]:
        found |= {"distinct": True, "in_rows": True}
    options |= {name: "True" for name in found if found[name]}
    low, highest = _without_secrets(form, low, seen.high)
    high = str(end) if found["offsets"] else _highest(form, rows, highest)
    arguments = [
        _listed(place.shape),
        str(low),
        high,
        *(f"{name}={value}" for name, value in options.items()),
    ]
    bounds = f"at most {max(low, 1)}" if span == 1 else f"from {low} to {high}"
    promises = (
        () if use.only_computes else (bounds, *(name.replace("_", " ") for name in found if found[name]))
    )
    return Drawing(f"integers({', '.join(arguments)})", promises)


def _end_of_offsets(form: CallGroup, rows: dict[int, Integers]) -> Term | None:
    """Return the size of the axis that they ran over from 0, in every call, if there is one."""
    if not all(one.spans_all and one.low == 0 for one in rows.values()):
        return None
    for place in form.places:
        for axis, size in enumerate(place.shape):
            if all(place.tensors[row].shape[axis] == one.high for row, one in rows.items()):
                return size
    return None


def _without_secrets(form: CallGroup, low: int, high: int) -> tuple[int, int]:
    """Round bounds inwards if they are too large for indices, for then they may be somebody's keys or ids."""
    most = max(math.prod(tensor.shape) for place in form.places for tensor in place.tensors)

    def rounded(bound: int, sign: int) -> int:
        unit: int = 10 ** max(0, len(str(abs(bound))) - 2)
        return bound if abs(bound) <= max(most, _MOST_EXACT) else sign * (sign * bound // unit * unit)

    return min(rounded(low, -1), rounded(high, 1)), rounded(high, 1)


def _highest(form: CallGroup, rows: dict[int, Integers], highest: int) -> str:
    """They may be indices or lengths, so they keep below every size that they kept below in all the calls.

    That may also be a size times a fixed one, as a length is at most a table's width times the page size.
    """
    fixed = sorted({size.number for place in form.places for size in place.shape if not size.factors})
    bounds, is_tight = [], False
    for name, column in form.sizes.items():
        if (room := min(column[row] - one.high for row, one in rows.items())) >= 0:
            bounds.append(f"{name} - 1" if room else name)
            is_tight = is_tight or highest >= max(column) - 1
            continue
        for factor in (factor for factor in fixed if factor * min(column) < highest):
            if (room := min(factor * column[row] - one.high for row, one in rows.items())) >= 0:
                bounds.append(f"{factor} * {name}" + " - 1" * bool(room))
                break
    bounds += [] if is_tight else [str(highest)]
    return bounds[0] if len(bounds) == 1 else f"min({', '.join(bounds)})"


def _listed(items: Sequence[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _short(number: float) -> float:
    return float(f"{number:.2g}")
