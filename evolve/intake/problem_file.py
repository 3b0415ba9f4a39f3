"""Writes the part of a problem that makes its inputs: get_inputs, get_shapes and get_ranges."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple

from evolve.intake.calls import Dtype, Items, Node, leaves
from evolve.intake.drawing import HELPERS, literal, repeat_of, tensor_code
from evolve.intake.forms import Form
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


def listed(forms: Sequence[Form], picks: Sequence[Pick]) -> list[dict[str, float | str]]:
    """The entries of get_shapes."""
    named = [{"form": _label(forms, one.form)} if len(forms) > 1 else {} for one in picks]
    return [{**name, **one.arguments, "weight": one.weight} for name, one in zip(named, picks, strict=True)]


def inputs_code(
    names: Sequence[str], forms: Sequence[Form], picks: Sequence[Pick], ranges: Mapping[str, Range]
) -> str:
    entries = listed(forms, picks)
    defaults: dict[str, object] = {}
    for entry in sorted(entries, key=lambda entry: -int(entry["weight"])):
        defaults |= {name: value for name, value in entry.items() if name not in {*defaults, "weight"}}
    branches = [
        f'if form == "{_label(forms, form)}":\n{_indented(_returned(names, form))}' for form in forms[:-1]
    ]
    code = _TEMPLATE.format(
        parameters=", ".join(f"{name}={literal(value)}" for name, value in defaults.items()),
        body=_indented("\n".join([*branches, _returned(names, forms[-1])])),
        shapes=_indented(_indented("\n".join(f"{_dict(entry)}," for entry in entries))),
        ranges=_dict({name: astuple(one)[: 2 + (one.step > 1)] for name, one in ranges.items()}),
    )
    if positions := sorted({position for form in forms for position in _structured(form)}):
        code += _STRUCTURED.format(positions=positions)
    return "\n".join([*(helper for name, helper in HELPERS.items() if f"{name}(" in code), code])


def _structured(form: Form) -> list[int]:
    positions = (position for position, node in enumerate(form.rows[0].nodes) for _ in leaves(node))
    return [at for at, place in zip(positions, form.places, strict=True) if repeat_of(form, place)]


def _label(forms: Sequence[Form], form: Form) -> str:
    return chr(ord("a") + forms.index(form))


def _returned(names: Sequence[str], form: Form) -> str:
    pieces = _leaf_code(form)
    lines = (
        f"{_code(node, pieces)},  # {name}" for name, node in zip(names, form.rows[0].nodes, strict=True)
    )
    return "return [\n" + _indented("\n".join(lines)) + "\n]"


def _leaf_code(form: Form) -> Iterator[str]:
    for place in form.places:
        if place.tensors:
            yield tensor_code(form, place)
        elif isinstance(leaf := place.leaves[0], Dtype):
            yield f"torch.{leaf.name}"
        else:
            yield place.formula or literal(leaf)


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
