"""Writes one kernel file that sends each call to the kernel that is fastest at the shapes nearest to it."""

import math
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from evolve.core.blocks import fixed_lines
from evolve.core.errors import UsageError
from evolve.core.records import Shape

_LONGEST_SOURCES = 60_000  # characters; a dispatcher may become part of the next one
# Its attributes are private to the class, because the kernel that it extends may be a dispatcher too.
_CLASS = '''\
import torch
{imports}


class ModelNew(Kernel0):
    """Sends each call to the kernel that was fastest at the nearest timed shape."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.__others = torch.nn.ModuleList([{others}])
        self.__has_shared_weights = False

    def forward(self, *inputs):
        if not self.__has_shared_weights:
            for kernel in self.__others:
                kernel.load_state_dict(self.state_dict(), strict=False)
            self.__has_shared_weights = True
{branches}
'''


class _ShapeRoute(NamedTuple):
    """A timed shape, with the number of the kernel that is fastest at it."""

    shape: Shape
    kernel: int


def write_dispatcher(sources: Sequence[str], choices: Sequence[int], shapes: Sequence[Shape]) -> str | None:
    """Return a dispatcher's source, or None if none can be written.

    `choices` holds the index of a source for each shape.
    """
    from evolve.bundling import merge

    if sum(map(len, sources)) > _LONGEST_SOURCES or any(map(fixed_lines, sources)):
        return None
    branches = _decision_tree(list(map(_ShapeRoute, shapes, choices)))
    if "\n" not in branches:
        return None
    main = _CLASS.format(
        imports="\n".join(f"from kernel{n} import ModelNew as Kernel{n}" for n in range(len(sources))),
        others=", ".join(f"Kernel{n}(*arguments)" for n in range(1, len(sources))),
        branches=textwrap.indent(branches, " " * 8),
    )
    with suppress(UsageError):  # not all that Python runs can be merged
        return merge(main, {f"kernel{n}": source for n, source in enumerate(sources)})
    return None


def _decision_tree(routes: list[_ShapeRoute]) -> str:
    """Return the code that picks a kernel. Each test leaves the fewest kernels on its two sides."""
    splits = [split for trait in routes[0].shape.traits for split in _splits(trait, routes)]
    if len({route.kernel for route in routes}) == 1 or not splits:
        kernel = max(routes, key=lambda route: route.shape.weight * route.shape.eager_us).kernel
        return f"return {f'self.__others[{kernel - 1}]' if kernel else 'super()'}.forward(*inputs)"
    test, passing = min(splits, key=lambda split: _kernels_left(routes, split[1]))
    others = [route for route in routes if route not in passing]
    return f"if {test}:\n{textwrap.indent(_decision_tree(passing), ' ' * 4)}\n{_decision_tree(others)}"


def _kernels_left(routes: list[_ShapeRoute], passing: list[_ShapeRoute]) -> int:
    return len({(route in passing, route.kernel) for route in routes})


def _splits(trait: str, routes: list[_ShapeRoute]) -> list[tuple[str, list[_ShapeRoute]]]:
    """Return the tests on one trait, each with the routes that pass it.

    Sizes are split at their geometric mean.
    """
    values = list(dict.fromkeys(route.shape.traits[trait] for route in routes))
    if not all(value.isdecimal() for value in values):
        return [
            (f"{trait} == {value}", [route for route in routes if route.shape.traits[trait] == value])
            for value in values[1:]
        ]
    sizes = sorted(map(int, values))
    return [
        (f"{trait} <= {cut}", [route for route in routes if int(route.shape.traits[trait]) <= cut])
        for cut in (math.isqrt(low * high) for low, high in pairwise(sizes))
    ]
