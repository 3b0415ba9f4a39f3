"""Writes the part of a problem that makes its inputs: get_inputs, get_shapes and get_ranges."""

import copy
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from string import ascii_lowercase
from typing import Any

from torch.utils._pytree import tree_leaves

from evolve.core.errors import UsageError, suggest
from evolve.core.records import Range
from evolve.intake.call_groups import ArgumentLeaf, CallGroup
from evolve.intake.input_generators import InputGenerator, TensorUse, draw, literal
from evolve.intake.problem_helpers import HELPERS
from evolve.intake.timed_shapes import CallShape
from evolve.problems.recording.calls import Dtype, Items, Node
from evolve.problems.samples import Arguments

_TEMPLATE = '''
def get_inputs({parameters}):
    """Values are drawn to resemble the recorded ones. Edit this where they must have more structure."""
{body}
'''
_SIZES = '''

def get_init_inputs():
    return []


def get_shapes(device):
    """A weight is the number of {calls} that the shape stands for."""
    return [
{shapes}
    ]


def get_ranges(device):
    """Kernels must be right at every size within these: (low, high), or (low, high, step)."""
    return {ranges}
'''
_STRUCTURED = '''

def get_structured_inputs():
    """The values of these arguments repeat, and kernels may rely on that."""
    return {assumptions}
'''
_RECORDED = '''

def get_recorded_inputs():
    """These arguments depend on each other, so their values come from the recorded calls in samples.pt."""
    return {positions}
'''
_FIXED = '''

def get_fixed_inputs():
    """These arguments keep their values from call to call, so a kernel may repack them once."""
    return {positions}
'''


class InputsCode:
    """The source of a problem's input functions, for some groups of calls and their timed shapes."""

    def __init__(
        self,
        names: Sequence[str],
        groups: Sequence[CallGroup],
        timed: Sequence[CallShape],
        uses: Mapping[CallGroup, Sequence[TensorUse]],
        *,
        are_linked: bool = False,
    ) -> None:
        """Write each argument's code. If the integers `are_linked`, they are never drawn.

        `uses` has an entry for each tensor of a group.
        """
        self._names = names
        self._labels = dict(zip(groups, ascii_lowercase, strict=False))
        self._generators: dict[CallGroup, list[InputGenerator]] = {}
        linkable = set()
        for group in groups:
            remaining, self._generators[group] = iter(uses.get(group, ())), []
            for position, arg in zip(_positions(group), group.args, strict=True):
                use = next(remaining, TensorUse()) if arg.tensors else TensorUse()
                self._generators[group].append(
                    draw(group, arg, use) if arg.tensors else InputGenerator(_scalar(arg))
                )
                if (
                    arg.tensors
                    and not _is_float(arg)
                    and (self._generators[group][-1].is_mask or not use.only_computes)
                ):
                    linkable.add(position)
        self.linkable = sorted(linkable)  # the positions of indices, lengths and masks
        self._recorded = self.linkable if are_linked else []
        self.shapes = [self.arguments(call) | {"weight": call.weight} for call in timed]

    def arguments(self, call: CallShape) -> Arguments:
        """Return what `get_inputs` takes for a call."""
        return {**({"form": self._labels[call.group]} if len(self._labels) > 1 else {}), **call.arguments}

    def without_floats(self) -> "InputsCode":
        """Return code that draws the integers as this does, and empty tensors for the floats."""
        other = copy.copy(self)
        other._generators = {
            group: [
                InputGenerator("torch.empty(0)") if _is_float(arg) else generator
                for arg, generator in zip(group.args, generators, strict=True)
            ]
            for group, generators in self._generators.items()
        }
        return other

    @property
    def assumptions(self) -> list[str]:
        """What was inferred about the values, which kernels may rely on."""
        assumptions = [f"{self._names[at]} is as in the recorded calls" for at in self._recorded]
        for group, generators in self._generators.items():
            for at, arg, generator in zip(_positions(group), group.args, generators, strict=True):
                if generator.assumptions and at not in self._recorded:
                    assumptions.append(f"{arg.name} is {', '.join(generator.assumptions)}")
        return list(dict.fromkeys(assumptions))

    def text(self, ranges: Mapping[str, Range]) -> str:
        """Return the source, with the helper functions that it calls."""
        defaults: dict[str, object] = {}
        for entry in sorted(self.shapes, key=lambda entry: -int(entry["weight"])):
            defaults |= {name: value for name, value in entry.items() if name not in {*defaults, "weight"}}
        *others, last = self._labels
        branches = [
            f'if form == "{self._labels[group]}":\n{_indented(self._return_statement(group))}'
            for group in others
        ]
        code = _TEMPLATE.format(
            parameters=", ".join(f"{name}={literal(value)}" for name, value in defaults.items()),
            body=_indented("\n".join([*branches, self._return_statement(last)])),
        )
        code += sizes_code(self.shapes, ranges, "recorded calls")
        if structured := {
            at: words for group in self._labels for at, words in self._structured(group).items()
        }:
            code += _STRUCTURED.format(assumptions=dict(sorted(structured.items())))
        code += recorded_inputs_code(self._recorded)
        return "\n".join([*(helper for name, helper in HELPERS.items() if f"{name}(" in code), code])

    def _return_statement(self, group: CallGroup) -> str:
        pieces = (generator.code for generator in self._generators[group])
        pairs = zip(self._names, group.calls[0].nodes, strict=True)
        return (
            "return [\n"
            + _indented("\n".join(f"{_code(node, pieces)},  # {name}" for name, node in pairs))
            + "\n]"
        )

    def _structured(self, group: CallGroup) -> dict[int, str]:
        pairs = zip(_positions(group), self._generators[group], strict=True)
        return {at: ", ".join(generator.assumptions) for at, generator in pairs if generator.is_structured}


def sizes_code(shapes: Sequence[Arguments], ranges: Mapping[str, Range], calls: str) -> str:
    """Return the source of get_init_inputs, get_shapes and get_ranges. `calls` is what the weights count."""
    return _SIZES.format(
        calls=calls,
        shapes=_indented(_indented("\n".join(f"{_dict(entry)}," for entry in shapes))),
        ranges=_dict({name: astuple(bounds)[: 2 + (bounds.step > 1)] for name, bounds in ranges.items()}),
    )


def recorded_inputs_code(positions: list[int]) -> str:
    """Return the source of get_recorded_inputs, if it would list any."""
    return _RECORDED.format(positions=positions) if positions else ""


def fixed_inputs_code(names: Sequence[str], fixed: Sequence[str]) -> str:
    """Return the source of get_fixed_inputs, if any of the arguments with these names are `fixed`."""
    for name in fixed:
        if name not in names:
            raise UsageError(f"--fixed names '{name}', which is no argument; {suggest(name, names)}")
    positions = [position for position, name in enumerate(names) if name in fixed]
    return _FIXED.format(positions=positions) if positions else ""


def dict_code(entries: Mapping[Any, str]) -> str:
    """Return the source of a dict, from that of its values."""
    return "{" + ", ".join(f"{literal(name)}: {code}" for name, code in entries.items()) + "}"


def _positions(group: CallGroup) -> list[int]:
    """Return the position of the argument that each leaf belongs to."""
    return [position for position, node in enumerate(group.calls[0].nodes) for _ in tree_leaves(node)]


def _is_float(arg: ArgumentLeaf) -> bool:
    return bool(arg.tensors) and any(word in arg.tensors[0].dtype for word in ("float", "complex"))


def _scalar(arg: ArgumentLeaf) -> str:
    leaf = arg.leaves[0]
    return f"torch.{leaf.name}" if isinstance(leaf, Dtype) else arg.formula or literal(leaf)


def _code(node: Node, pieces: Iterator[str]) -> str:
    if not isinstance(node, Items):
        return next(pieces)
    items = [_code(item, pieces) for item in node.items]
    if node.keys is not None:
        return dict_code(dict(zip(node.keys, items, strict=False)))
    return f"[{', '.join(items)}]" if node.is_list else f"({', '.join(items)}{',' * (len(items) == 1)})"


def _dict(entries: Mapping[str, object]) -> str:
    return dict_code({name: literal(value) for name, value in entries.items()})


def _indented(code: str) -> str:
    return textwrap.indent(code, " " * 4)
