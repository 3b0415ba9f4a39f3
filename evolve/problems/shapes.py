"""Reads a problem's listed shapes, and picks other sizes within its ranges."""

import math
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any, Self

from evolve.core.errors import UsageError, suggest

_SMALLEST_SWEPT = 17
_DRAWS_IN_A_SWEEP = 8
# Where in a range the unlisted timed sizes lie: as shares of its length, and then of that length's logarithm.
_TIMED_SHARES = ((0.8, 1.0), (0.3, 0.7))
_TIMED_EXPONENTS = ((0.65, 0.85), (0.4, 0.65), (0.15, 0.4), (0, 0))
_MAX_GROWTH = 2  # other sizes shrink, so that a shape is at most this many times the largest listed one


@dataclass(frozen=True)
class ShapeSpec:
    """One entry of `get_shapes`, maybe with other sizes. A weight of 0 means checked but not timed."""

    index: int
    listed: dict[str, Any]
    weight: float
    sizes: dict[str, int] = field(default_factory=dict)
    shown: dict[str, str] = field(default_factory=dict)  # what its label gives for sizes that are secret

    @classmethod
    def read(cls, index: int, entry: object, known: Iterable[str]) -> Self:
        """Validate an entry of `get_shapes`. `known` are the names that it may give."""
        if not isinstance(entry, dict):
            raise UsageError(f"get_shapes must return a list of dicts, but one entry is {entry!r}")
        arguments = dict(entry)
        weight = arguments.pop("weight", 1)
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise UsageError(f"a shape's weight must be a number of at least 0, not {weight!r}")
        _require_known("get_shapes", arguments, {"dtype", *known})
        return cls(index, arguments, weight)

    @property
    def arguments(self) -> dict[str, Any]:
        return self.listed | self.sizes

    @property
    def label(self) -> str:
        shown = self.arguments | self.shown
        pairs = (f"{name}={str(value).removeprefix('torch.')}" for name, value in shown.items())
        return " ".join(pairs) or "default"

    def resized(self, sizes: Mapping[str, int]) -> Self:
        """Return an untimed copy with other sizes."""
        return replace(self, weight=0, sizes={**self.sizes, **sizes})


class Ranges:
    """What `get_ranges` returns. A range holds for the shapes that list its name, or for all if none does."""

    def __init__(self, declared: object, shapes: Sequence[ShapeSpec], defaults: Mapping[str, Any]) -> None:
        if not isinstance(declared, dict):
            raise UsageError(f"get_ranges must return a dict such as {{'rows': (1, 8192)}}, not {declared!r}")
        _require_known("get_ranges", declared, defaults)
        self.sizes = {name: _read_range(name, bounds) for name, bounds in declared.items()}
        self._shapes = shapes
        unlisted = (name for name in self.sizes if not any(name in shape.listed for shape in shapes))
        self._defaults = {name: defaults[name] for name in unlisted}
        self._bases = {
            name: [shape for shape in shapes if name in shape.listed] or shapes for name in self.sizes
        }
        self._max_volume = _MAX_GROWTH * max(map(self._volume, shapes))

    def ends(self, *, with_lows: bool = True) -> list[ShapeSpec]:
        """Return both ends of each range, for each listed shape that differs in more than ranged sizes."""
        found = []
        for name, sizes in self.sizes.items():
            kinds = {self._kind(base): base for base in self._bases[name]}.values()
            for end in (sizes[0], sizes[-1]) if with_lows else (sizes[-1],):
                found += self._small_enough([self._fitted(base, name, end) for base in kinds])
        return self._unlisted(found)

    def sample(self, rng: random.Random) -> list[ShapeSpec]:
        """Return shapes at a few random sizes from each range."""
        return self._at([(name, size) for name in self.sizes for size in _draw(self.sizes[name], rng)], rng)

    def sweep(self, source: str, rng: random.Random) -> list[ShapeSpec]:
        """Return shapes at many sizes. Those near a number in the kernel, where it may branch, go first."""
        numbers = {int(digits) for digits in re.findall(r"\b\d{1,12}\b", re.sub(r"(?<=\d)_", "", source))}
        suspects, others = [], []
        for name, sizes in self.sizes.items():
            powers = [1 << bits for bits in range(sizes[-1].bit_length())]
            drawn = [size for _ in range(_DRAWS_IN_A_SWEEP) for size in _draw(sizes, rng)]
            suspects += [(name, size) for size in _neighbours(numbers, sizes)]
            others += [
                (name, size) for size in {*sizes[:_SMALLEST_SWEPT], *_neighbours(powers, sizes), *drawn}
            ]
        rng.shuffle(suspects)
        rng.shuffle(others)
        return self._at(dict.fromkeys(suspects + others), rng)

    def timed(self, rng: random.Random) -> list[ShapeSpec]:
        """Return a few secret sizes to time kernels at, from the top of a range down to its least."""
        kinds = {self._kind(base): base for base in self._shapes if base.weight and self.of(base)}
        found = []
        for number, (band, base) in enumerate(zip(_TIMED_SHARES + _TIMED_EXPONENTS, cycle(kinds.values()))):
            ranges, share = self.of(base), rng.uniform(*band)
            name = list(ranges)[number % len(ranges)]
            sizes = ranges[name][not ranges[name][0] :] or ranges[name]  # an empty call takes no time
            place = int(len(sizes) * share if band in _TIMED_SHARES else len(sizes) ** share - 1)
            place += number % 2 == 0 and _nearest(sizes, place) % 2 == 0  # every other size is odd
            found.append(self._fitted(self._varied(base, rng), name, _nearest(sizes, place)))
        return [
            replace(
                shape, shown={name: _roughly(size, self.sizes[name]) for name, size in shape.sizes.items()}
            )
            for shape in self._unlisted(found)
        ]

    def shape_for(self, arguments: Mapping[str, Any]) -> ShapeSpec | None:
        """Return the shape with these arguments, if each is within its range or among the listed values."""
        alike = [shape for shape in self._shapes if shape.listed.keys() == arguments.keys()]

        def allows(base: ShapeSpec, name: str) -> bool:
            if name in (ranges := self.of(base)):
                return arguments[name] in ranges[name]
            listed = [shape.listed[name] for shape in alike]
            return isinstance(arguments[name], int | float) and min(listed) <= arguments[name] <= max(listed)

        for base in sorted(alike, key=lambda base: base.listed != arguments):
            other = {name: value for name, value in arguments.items() if base.listed[name] != value}
            if all(allows(base, name) for name in other):
                return base.resized(other) if other else base
        return None

    def of(self, shape: ShapeSpec) -> dict[str, range]:
        """Return the ranges that hold for a listed shape."""
        return {name: sizes for name, sizes in self.sizes.items() if shape in self._bases[name]}

    def around(self, shape: ShapeSpec, rng: random.Random, count: int) -> list[ShapeSpec]:
        """Return a listed shape at other sizes: the ends of its ranges, and about `count` between."""
        found = []
        for name, sizes in (ranges := self.of(shape)).items():
            drawn = (rng.choice(_draw(sizes, rng)) for _ in range(1 + count // len(ranges)))
            found += [
                self._fitted(self._varied(shape, rng), name, size) for size in (sizes[0], sizes[-1], *drawn)
            ]
        return found

    def _at(self, choices: Iterable[tuple[str, int]], rng: random.Random) -> list[ShapeSpec]:
        found = []
        for name, size in choices:
            options = [self._fitted(self._varied(base, rng), name, size) for base in self._bases[name]]
            found.append(rng.choice(self._small_enough(options)))
        return self._unlisted(found)

    def _varied(self, base: ShapeSpec, rng: random.Random) -> ShapeSpec:
        return base.resized({name: rng.choice(_draw(sizes, rng)) for name, sizes in self.of(base).items()})

    def _fitted(self, base: ShapeSpec, name: str, size: int) -> ShapeSpec:
        """Return a shape with one size set, and the others halved until the whole is small enough."""
        shape = base.resized({name: size})
        others = [other for other in self.sizes if other != name and other in shape.arguments]
        while self._volume(shape) > self._max_volume:
            spare = {
                other: (shape.arguments[other] - self.sizes[other][0]) // self.sizes[other].step
                for other in others
            }
            if max(spare.values(), default=0) <= 0:
                break
            largest = max(spare, key=spare.__getitem__)
            shape = shape.resized({largest: _nearest(self.sizes[largest], spare[largest] // 2)})
        return shape

    def _small_enough(self, shapes: list[ShapeSpec]) -> list[ShapeSpec]:
        return [shape for shape in shapes if self._volume(shape) <= self._max_volume] or [
            min(shapes, key=self._volume)
        ]

    def _unlisted(self, shapes: list[ShapeSpec]) -> list[ShapeSpec]:
        listed = {shape.label for shape in self._shapes}
        return list({shape.label: shape for shape in shapes if shape.label not in listed}.values())

    def _kind(self, shape: ShapeSpec) -> str:
        return str({name: value for name, value in shape.listed.items() if name not in self.sizes})

    def _volume(self, shape: ShapeSpec) -> int:
        """Return the product of a shape's sizes. Its memory is not known until the inputs are made."""
        values = {**self._defaults, **shape.arguments}.values()
        return math.prod(max(1, value) for value in values if isinstance(value, int))


def _require_known(function: str, names: Iterable[str], known: Iterable[str]) -> None:
    for name in sorted(map(str, set(names) - set(known))):
        hint = f"; {suggest(name, known)}" if known else ""
        raise UsageError(f"{function} gives '{name}', which get_inputs and get_init_inputs do not take{hint}")


def _read_range(name: str, bounds: object) -> range:
    match bounds:
        case range() if bounds and bounds.start >= 0 and bounds.step > 0:
            return bounds
        case [int(low), int(high)] if 0 <= low <= high:
            return range(low, high + 1)
        case [int(low), int(high), int(step)] if 0 <= low <= high and step > 0:
            return range(low, high + 1, step)
    raise UsageError(f"the range of '{name}' must be (low, high) or (low, high, step), not {bounds!r}")


def _draw(sizes: range, rng: random.Random) -> list[int]:
    """Return four sizes: two drawn uniformly and two log-uniformly, one of each odd if possible."""
    places = [rng.randrange(len(sizes)) for _ in range(2)]
    places += [int((len(sizes) + 1) ** rng.random()) - 1 for _ in range(2)]
    odd = [place + (sizes[place] % 2 == 0) for place in places[::2]]
    return [_nearest(sizes, place) for place in odd + places[1::2]]


def _neighbours(numbers: Iterable[int], sizes: range) -> set[int]:
    """Return the sizes at and next to some numbers."""
    inside = (number for number in numbers if sizes[0] <= number <= sizes[-1])
    return {_nearest(sizes, (number - sizes[0]) // sizes.step + by) for number in inside for by in (-1, 0, 1)}


def _roughly(size: int, sizes: range) -> str:
    """Describe a size only to within a factor of two."""
    power = 1 << size.bit_length()
    return f"{max(power // 2, sizes[0])}..{min(power - 1, sizes[-1])}"


def _nearest(sizes: range, place: int) -> int:
    return sizes[max(0, min(place, len(sizes) - 1))]
