"""Writes the part of a problem that makes its inputs: get_inputs, get_shapes and get_ranges."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from string import ascii_lowercase

from evolve.intake.calls import Dtype, Items, Node, leaves
from evolve.intake.drawing import Drawing, draw, literal
from evolve.intake.forms import Form, Place
from evolve.intake.helpers import HELPERS
from evolve.intake.traffic import Pick
from evolve.records import Range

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
    return {positions}
'''


class InputsCode:
    def __init__(
        self, names: Sequence[str], forms: Sequence[Form], picks: Sequence[Pick], *, scatters: bool
    ) -> None:
        self._names = names
        self._labels = dict(zip(forms, ascii_lowercase, strict=False))
        self._drawings = {
            form: [
                draw(form, one, scatters=scatters) if one.tensors else Drawing(_scalar(one))
                for one in form.places
            ]
            for form in forms
        }
        named = [{"form": self._labels[one.form]} if len(forms) > 1 else {} for one in picks]
        self.shapes: list[dict[str, float | str]] = [
            {**name, **one.arguments, "weight": one.weight} for name, one in zip(named, picks, strict=True)
        ]

    @property
    def promises(self) -> list[str]:
        """What was guessed of the values, which kernels may rely on."""
        pairs = (
            pair
            for form, drawings in self._drawings.items()
            for pair in zip(form.places, drawings, strict=True)
        )
        return list(
            dict.fromkeys(
                f"{place.name} is {', '.join(one.promises)}" for place, one in pairs if one.promises
            )
        )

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
        if positions := sorted({position for form in self._labels for position in self._structured(form)}):
            code += _STRUCTURED.format(positions=positions)
        return "\n".join([*(helper for name, helper in HELPERS.items() if f"{name}(" in code), code])

    def _returned(self, form: Form) -> str:
        pieces = (one.code for one in self._drawings[form])
        pairs = zip(self._names, form.rows[0].nodes, strict=True)
        return (
            "return [\n"
            + _indented("\n".join(f"{_code(node, pieces)},  # {name}" for name, node in pairs))
            + "\n]"
        )

    def _structured(self, form: Form) -> list[int]:
        positions = (position for position, node in enumerate(form.rows[0].nodes) for _ in leaves(node))
        return [at for at, one in zip(positions, self._drawings[form], strict=True) if one.is_structured]


def _scalar(place: Place) -> str:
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
