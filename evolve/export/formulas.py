"""Finds the formula behind a size or a stride, from its values at some samples."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import chain, combinations_with_replacement

Samples = Sequence[int | None]  # None where the value does not matter
_MAX_FACTORS = 4
_IDENTITY = (Fraction(1), Fraction(0))


def variables(
    given: dict[str, list[int]], ranges: dict[str, range], shown: Sequence[Samples]
) -> tuple[dict[str, Samples], dict[str, range]]:
    """Choose the variables of a call pattern, and return their samples and their ranges.

    Each is a number that a call shows, and that rises linearly with one of the problem's ranged sizes.
    """
    terms, sizes = {}, {}
    for name, values in given.items():
        lines = ((line, column) for column in shown if (line := _line(column, values)) and line[0] > 0)
        whole = [(line, column) for line, column in lines if (line[0] * ranges[name].step).denominator == 1]
        if whole:
            (slope, offset), samples = min(whole, key=lambda found: found[0] != _IDENTITY)
            low, high = (int(slope * ranges[name][end] + offset) for end in (0, -1))
            key = name if (slope, offset) == _IDENTITY else f"size_from_{name}"
            terms[key], sizes[key] = samples, range(low, high + 1, int(slope * ranges[name].step))
    return terms, sizes


def formula(values: Samples, terms: dict[str, Samples]) -> str | None:
    """Return the code that gives these values: a constant, or a linear function of a product of terms."""
    known = {value for value in values if value is not None}
    if len(known) <= 1:
        return str(min(known, default=0))
    counts = range(1, _MAX_FACTORS + 1)
    for names in chain.from_iterable(combinations_with_replacement(terms, count) for count in counts):
        products = [math.prod(terms[name][at] or 0 for name in names) for at in range(len(values))]
        if line := _line(values, products):
            return _linear_code(" * ".join(names), *line)
    return None


def _line(values: Samples, against: Sequence[int]) -> tuple[Fraction, Fraction] | None:
    """Return the slope and the offset, if the points lie on a line that they determine."""
    points = sorted({(x, y) for x, y in zip(against, values, strict=False) if y is not None})
    if not points or points[0][0] == points[-1][0]:
        return None
    slope = Fraction(points[-1][1] - points[0][1], points[-1][0] - points[0][0])
    offset = points[0][1] - slope * points[0][0]
    return (slope, offset) if all(y == slope * x + offset for x, y in points) else None


def _linear_code(product: str, slope: Fraction, offset: Fraction) -> str:
    divisor = math.lcm(slope.denominator, offset.denominator)
    times, plus = int(slope * divisor), int(offset * divisor)
    text = f"{times} * " * (times != 1) + product + f" {'-' if plus < 0 else '+'} {abs(plus)}" * (plus != 0)
    return text if divisor == 1 else f"({text}) // {divisor}"
