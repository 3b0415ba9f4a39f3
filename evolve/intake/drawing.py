"""Writes the code that draws tensors like the recorded ones."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch

from evolve.errors import UsageError
from evolve.intake.forms import Form, Place
from evolve.intake.values import Repeat, Values

_SPREAD_OF_A_UNIFORM = 4  # its whole width is 3.5 deviations
# A problem must stand alone, so it carries those of these that it calls.
HELPERS = {
    "strided": '''
def strided(values, strides, offset=0):
    """The values, laid out as in the recorded calls."""
    last = offset + sum(max(size - 1, 0) * stride for size, stride in zip(values.shape, strides))
    view = values.new_zeros(last + 1).as_strided(values.shape, strides, offset)
    once = tuple(slice(None if stride else 1) for stride in strides)
    view[once] = values[once]
    return view
''',
    "integers": '''
def integers(shape, low, high, distinct=False, ascending=False):
    """From low to high, both included. Ascending ones run the whole way, as offsets do."""
    count, low = torch.Size(shape).numel(), min(low, high)
    if distinct:
        values = low + torch.randperm(max(count, high - low + 1))[:count] % (high - low + 1)
    else:
        values = torch.randint(low, high + 1, [count])
    if ascending and count > 1:
        values = values.sort().values
        values[0], values[-1] = low, high
    return values.view(shape)
''',
    "mask": '''
def mask(shape, levels, up_to):
    """Each element is one of the levels. `up_to` holds their shares, summed."""
    return torch.tensor(levels, dtype=torch.float64)[torch.bucketize(torch.rand(shape), torch.tensor(up_to))]
''',
}
_REPEATING = {"halves": ".tile(2)", "pairs": ".repeat_interleave(2, dim=-1)"}
_MOST_TO_SHUFFLE = 1 << 24


def literal(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return f'"{value}"' if isinstance(value, str) and value.isidentifier() else repr(value)


def repeat_of(form: Form, place: Place) -> Repeat | None:
    """The way in which its values repeat in every call. A constant tensor has no say."""
    found = {one.repeat for one in form.values_at(place) if one and (one.spread or one.levels)}
    return found.pop() if len(found) == 1 else None


def tensor_code(form: Form, place: Place) -> str:
    first, values = place.tensors[0], form.values_at(place)
    if not isinstance(dtype := getattr(torch, first.dtype, None), torch.dtype):
        raise UsageError(f"'{place.name}' has the dtype {first.dtype}, which this PyTorch does not know")
    shape = f"[{', '.join(map(str, place.shape))}]"
    sizes = [math.prod(one.shape) for one in place.tensors]
    seen = [one for _, one in sorted(zip(sizes, values, strict=True), key=lambda pair: -pair[0]) if one]
    if dtype.is_complex:
        code = f"torch.randn({shape}, dtype=torch.complex128)"
    elif repeat := repeat_of(form, place):
        *outer, last = place.shape
        half = f"{last} // 2" if last.factors else last.number // 2
        code = _floats(f"[{', '.join(map(str, [*outer, half]))}]", seen) + _REPEATING[repeat]
    elif dtype.is_floating_point:
        code = _floats(shape, seen)
    elif dtype is torch.bool:
        code = f"(torch.rand({shape}) < {_short(seen[0].mean) if seen else 0.5})"
    else:
        code = _integers(shape, seen, _highest(form, values), max(sizes))
    code += f".to({dtype})"
    if place.layouts[0].is_contiguous and not first.offset:
        return code
    offset = f", offset={first.offset}" if first.offset else ""
    return f"strided({code}, [{', '.join(map(str, place.strides))}]{offset})"


def _floats(shape: str, seen: list[Values]) -> str:
    """The largest tensor comes first, and tells most."""
    if levels := next((one.levels for one in seen[:1]), ()):
        up_to = [round(total, 3) for total in accumulate(share for _, share in levels[:-1])]
        return f"mask({shape}, [{', '.join(literal(level) for level, _ in levels)}], {up_to})"
    if not (seen := [one for one in seen if not one.levels]):
        return f"torch.randn({shape})"
    low, high = min(one.low for one in seen), max(one.high for one in seen)
    mean, spread = seen[0].mean, seen[0].spread
    if low == high:  # weights as they start out, which a kernel could otherwise ignore
        mean, spread = low, abs(low) / 10 or 1
    elif low >= 0 or high <= 0 or high - low < _SPREAD_OF_A_UNIFORM * spread or not spread:
        return (
            f"torch.empty({shape}).uniform_({low:.3g}, {high:.3g})"
            if _short(low) != _short(high)
            else (f"torch.empty({shape}).uniform_({low!r}, {high!r})")
        )
    mean = 0 if abs(mean) < spread / 10 else _short(mean)
    return f"torch.empty({shape}).normal_({mean}, {_short(spread)})"


def _integers(shape: str, seen: list[Values], high: str, most: int) -> str:
    if not seen:
        return f"torch.zeros({shape})"
    low = min(one.low for one in seen)
    is_narrow = max(one.high for one in seen) - low < _MOST_TO_SHUFFLE
    options = {
        "distinct": most > 1 and is_narrow and all(one.distinct for one in seen),
        "ascending": most > 1 and all(one.ascending for one in seen),
    }
    code = f"integers({shape}, {low}, {high}{''.join(f', {name}=True' for name in options if options[name])})"
    if filler := next((one.filler for one in seen if one.filler), None):
        code += f".masked_fill(torch.rand({shape}) < {_short(filler[1])}, {filler[0]})"
    return code


def _highest(form: Form, values: Sequence[Values | None]) -> str:
    """They may be indices or offsets, so they keep below every size that they kept below in all the calls."""
    highs = {row: one.high for row, one in enumerate(values) if one}
    highest, bounds, is_tight = max(highs.values(), default=0), [], False
    for name, column in form.sizes.items():
        room = min((column[row] - high for row, high in highs.items()), default=-1)
        if room >= 0:
            bounds.append(f"{name} - 1" if room else name)
            is_tight = is_tight or highest >= max(column) - 1
    bounds += [] if is_tight else [str(highest)]
    return bounds[0] if len(bounds) == 1 else f"min({', '.join(bounds)})"


def _short(number: float) -> float:
    return float(f"{number:.2g}")
