"""Writes the part of a problem that makes its inputs: get_inputs, get_shapes and get_ranges."""

import copy
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from string import ascii_lowercase

from torch.utils._pytree import tree_leaves

from evolve.core.records import Range
from evolve.intake.drawing import Drawing, Use, draw, literal
from evolve.intake.forms import ArgumentLeaf, CallGroup
from evolve.intake.helpers import HELPERS
from evolve.intake.traffic import Pick
from evolve.problems.recording.calls import Dtype, Items, Node

_TEMPLATE = '''
def get_inputs({parameters}):
    """Values are drawn to resemble the recorded ones. Edit this where they must have more structure."""
{body}


def get_init_inputs():
    return []


def get_shapes(device):
    """A weight is the number of recorded calls that the shape stands for."""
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
    return {promises}
'''
_RECORDED = '''

def get_recorded_inputs():
    """These arguments depend on each other, so their values come from the recorded calls in samples.pt."""
    return {positions}
'''


class InputsCode:
    def __init__(
        self,
        names: Sequence[str],
        forms: Sequence[CallGroup],
        picks: Sequence[Pick],
        uses: Mapping[CallGroup, Sequence[Use]],
        *,
        are_linked: bool = False,
    ) -> None:
        """`uses` has one for each tensor of a form. If the integers `are_linked`, they are never drawn."""
        self._names = names
        self._labels = dict(zip(forms, ascii_lowercase, strict=False))
        self._drawings: dict[CallGroup, list[Drawing]] = {}
        linkable = set()
        for form in forms:
            remaining, self._drawings[form] = iter(uses.get(form, ())), []
            for position, place in zip(_positions(form), form.places, strict=True):
                use = next(remaining, Use()) if place.tensors else Use()
                self._drawings[form].append(
                    draw(form, place, use) if place.tensors else Drawing(_scalar(place))
                )
                if (
                    place.tensors
                    and not _is_float(place)
                    and (self._drawings[form][-1].is_mask or not use.only_computes)
                ):
                    linkable.add(position)
        self.linkable = sorted(linkable)  # the positions of indices, lengths and masks
        self._recorded = self.linkable if are_linked else []
        self.shapes = [self.arguments(one) | {"weight": one.weight} for one in picks]

    def arguments(self, pick: Pick) -> dict[str, float | str]:
        """Return what `get_inputs` takes for a call."""
        return {**({"form": self._labels[pick.form]} if len(self._labels) > 1 else {}), **pick.arguments}

    def without_floats(self) -> "InputsCode":
        """Return code that draws the integers as this does, and empty tensors for the floats."""
        other = copy.copy(self)
        other._drawings = {
            form: [
                Drawing("torch.empty(0)") if _is_float(place) else one
                for place, one in zip(form.places, drawings, strict=True)
            ]
            for form, drawings in self._drawings.items()
        }
        return other

    @property
    def promises(self) -> list[str]:
        """What was guessed of the values, which kernels may rely on."""
        promises = [f"{self._names[at]} is as in the recorded calls" for at in self._recorded]
        for form, drawings in self._drawings.items():
            for at, place, drawing in zip(_positions(form), form.places, drawings, strict=True):
                if drawing.promises and at not in self._recorded:
                    promises.append(f"{place.name} is {', '.join(drawing.promises)}")
        return list(dict.fromkeys(promises))

    def text(self, ranges: Mapping[str, Range]) -> str:
        defaults: dict[str, object] = {}
        for entry in sorted(self.shapes, key=lambda entry: -int(entry["weight"])):
            defaults |= {name: value for name, value in entry.items() if name not in {*defaults, "weight"}}
        *others, last = self._labels
        branches = [
            f'if form == "{self._labels[form]}":\n{_indented(self._returned(form))}' for form in others
        ]
        code = _TEMPLATE.format(
            parameters=", ".join(f"{name}={literal(value)}" for name, value in defaults.items()),
            body=_indented("\n".join([*branches, self._returned(last)])),
            shapes=_indented(_indented("\n".join(f"{_dict(entry)}," for entry in self.shapes))),
            ranges=_dict({name: astuple(one)[: 2 + (one.step > 1)] for name, one in ranges.items()}),
        )
        if structured := {at: words for form in self._labels for at, words in self._structured(form).items()}:
            code += _STRUCTURED.format(promises=dict(sorted(structured.items())))
        if self._recorded:
            code += _RECORDED.format(positions=self._recorded)
        return "\n".join([*(helper for name, helper in HELPERS.items() if f"{name}(" in code), code])

    def _returned(self, form: CallGroup) -> str:
        pieces = (one.code for one in self._drawings[form])
        pairs = zip(self._names, form.rows[0].nodes, strict=True)
        return (
            "return [\n"
            + _indented("\n".join(f"{_code(node, pieces)},  # {name}" for name, node in pairs))
            + "\n]"
        )

    def _structured(self, form: CallGroup) -> dict[int, str]:
        pairs = zip(_positions(form), self._drawings[form], strict=True)
        return {at: ", ".join(drawing.promises) for at, drawing in pairs if drawing.is_structured}


def _positions(form: CallGroup) -> list[int]:
    """Return the position of the argument that each place belongs to."""
    return [position for position, node in enumerate(form.rows[0].nodes) for _ in tree_leaves(node)]


def _is_float(place: ArgumentLeaf) -> bool:
    return bool(place.tensors) and any(word in place.tensors[0].dtype for word in ("float", "complex"))


def _scalar(place: ArgumentLeaf) -> str:
    leaf = place.leaves[0]
    return f"torch.{leaf.name}" if isinstance(leaf, Dtype) else place.formula or literal(leaf)


def _code(node: Node, pieces: Iterator[str]) -> str:
    if not isinstance(node, Items):
        return next(pieces)
    items = [_code(item, pieces) for item in node.items]
    if node.keys is not None:
        return (
            "{"
            + ", ".join(f"{literal(key)}: {item}" for key, item in zip(node.keys, items, strict=False))
            + "}"
        )
    return f"[{', '.join(items)}]" if node.is_list else f"({', '.join(items)}{',' * (len(items) == 1)})"


def _dict(entries: Mapping[str, object]) -> str:
    return "{" + ", ".join(f"{literal(name)}: {literal(value)}" for name, value in entries.items()) + "}"


def _indented(code: str) -> str:
    return textwrap.indent(code, " " * 4)
