"""Writes a group of calls as a problem.

Weights are inputs like any other. So repeated layers are one problem, and no kernel holds a stale copy.
"""

import textwrap
from collections import Counter
from collections.abc import Sequence

from evolve.models.extraction.calls import Call
from evolve.models.extraction.selection import Group
from evolve.models.manifest import Case, Layout
from evolve.models.tracing.arguments import contiguous_strides
from evolve.utils.text import one_line

_FILE = '''\
"""{title}"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def forward(self, {parameters}):
{body}


{inputs}


def get_init_inputs():
    return []
'''
_HOST_BOUND = """

The model waits for its host, so a kernel is kept only if `forward` is also cheap to call: with few launches,
sizes as plain constants, and no descriptors, reshapes or other Python that it can do without. On the host,
`triton.cdiv` and `triton.next_power_of_2` take microseconds, and each argument of a launch adds to its cost.
"""
_MEMORY_ORDER = "# The model needs its elements in this order in memory."


class ProblemFile:
    """A result that is not in row-major order is returned flat, in the order that the model needs."""

    def __init__(self, group: Group) -> None:
        fullest = max(
            group.cases, key=lambda call: sum(size > 1 for one in call.results for size in one.shape)
        )
        self._orders = [_memory_order(one) for one in fullest.results]
        self.group = group.only(call for call in group.cases if self._keeps_order(call))
        self.parameters = [one.name for one in self.group.lead.inputs]

    def cases(self) -> tuple[Case, ...]:
        return tuple(
            Case(
                tuple(one.layout for one in call.inputs),
                tuple(map(_dense, call.results, self._orders)),
                len(spans),
            )
            for call, spans in self.group.cases.items()
        )

    def returning(self, results: Sequence[str]) -> list[str]:
        """The end of a `forward`."""
        flat = [
            one if order == sorted(order) else f"{one}.permute({', '.join(map(str, order))}).flatten()"
            for one, order in zip(results, self._orders, strict=True)
        ]
        return [*[_MEMORY_ORDER] * (flat != list(results)), f"return {', '.join(flat)}"]

    def source(self, model: str, *, is_host_bound: bool) -> str:
        program, spans = self.group.lead.program, self.group.spans
        others = len({span.place for span in spans}) - 1
        where = f"{spans[0].place}" + (f" and {others} more" if others else "")
        title = one_line(f"{spans[0].title} of {model}, at {where}.").replace("\\", "/").replace('"', "'")
        body = [*program.statements(self.parameters), *self.returning(program.results)]
        text = _FILE.format(
            title=title + _HOST_BOUND * is_host_bound,
            parameters=", ".join(self.parameters),
            body=textwrap.indent("\n".join(body), " " * 8),
            inputs=self._inputs(),
        )
        calls = list(self.group.cases)
        fixed = [at for at in range(program.arity) if any(one.inputs[at].is_structured for one in calls)]
        # With nothing left to vary, the judge could not tell a stale answer from a fresh one.
        if fixed and len(fixed) < program.arity:
            text += f"\n\ndef get_structured_inputs():\n    return {fixed}\n"
        if len(calls) > 1:
            weights = zip(self._labels(), self.group.cases.values(), strict=True)
            shapes = "".join(
                f'        {{"shape": "{label}", "weight": {len(spans)}}},\n' for label, spans in weights
            )
            text += f"\n\ndef get_shapes(device):\n    return [\n{shapes}    ]\n"
        return text

    def _inputs(self) -> str:
        lists = [
            "return [\n" + "".join(f"    {one.code()},\n" for one in call.inputs) + "]"
            for call in self.group.cases
        ]
        if len(lists) == 1:
            return f"def get_inputs():\n{textwrap.indent(lists[0], '    ')}"
        labels = self._labels()
        branches = [
            f'if shape == "{label}":\n{textwrap.indent(code, "    ")}'
            for label, code in zip(labels[:-1], lists, strict=False)
        ]
        body = textwrap.indent("\n".join([*branches, lists[-1]]), "    ")
        return f'def get_inputs(shape="{labels[0]}"):\n{body}'

    def _labels(self) -> list[str]:
        """The shapes of the inputs that differ between the cases."""
        shapes = [["x".join(map(str, one.layout.shape)) for one in call.inputs] for call in self.group.cases]
        telling = [at for at, column in enumerate(zip(*shapes, strict=True)) if len(set(column)) > 1] or [0]
        labels, seen = [], Counter[str]()
        for label in (",".join(one[at] for at in telling) for one in shapes):
            seen[label] += 1
            labels.append(label if seen[label] == 1 else f"{label}/{seen[label]}")
        return labels

    def _keeps_order(self, call: Call) -> bool:
        return all(
            [at for at in order if one.shape[at] > 1]
            == [at for at in _memory_order(one) if one.shape[at] > 1]
            for one, order in zip(call.results, self._orders, strict=True)
        )


def _memory_order(layout: Layout) -> list[int]:
    """Its dimensions, outermost first. Those of size 1 keep their places."""
    real = [at for at, size in enumerate(layout.shape) if size > 1]
    by_stride = iter(real if 0 in layout.strides else sorted(real, key=lambda at: -layout.strides[at]))
    return [next(by_stride) if at in real else at for at in range(len(layout.shape))]


def _dense(layout: Layout, order: Sequence[int]) -> Layout:
    """With its elements in that order, and no gaps between them."""
    strides = dict(zip(order, contiguous_strides([layout.shape[at] for at in order]), strict=True))
    return Layout(layout.dtype, layout.shape, tuple(strides[at] for at in range(len(order))))
