"""Reads a settings file, and says where and why if it is wrong."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from evolve.config.schema import Settings
from evolve.core.errors import UsageError, read_text
from evolve.core.limits import SETTINGS_BYTES

_EXPECTED = {"model_type": "keys with values", "dict_type": "names with settings", "tuple_type": "a list"}


def read_settings(path: Path) -> Settings:
    """Return the settings in a YAML file. Raises UsageError, with the line, if they are wrong."""
    text = read_text(path, "settings file", SETTINGS_BYTES)
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    try:
        if _expanded_size(tree := yaml.compose(text, yaml.SafeLoader), {}) > SETTINGS_BYTES:
            raise UsageError(f"{path}: its aliases expand to over {SETTINGS_BYTES:,} values")
        data = yaml.safe_load(text)
    except RecursionError:
        raise UsageError(f"{path}: it is nested too deeply, or an alias holds itself") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = "indent with spaces, not tabs" if r"'\t'" in str(error.problem) else error.problem
        raise UsageError(f"{path}, line {line}: not valid YAML: {cause}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    if repeat := _repeated_key(tree, set()):
        raise UsageError(f"{path}, line {repeat.start_mark.line + 1}: '{repeat.value}' is set twice")
    return validate(data, str(path), tree)


def validate(data: Mapping[str, Any] | None, origin: str, tree: yaml.Node | None = None) -> Settings:
    """Return the settings in a dict. An error names `origin`, and the line if the YAML `tree` is given."""
    try:
        return Settings.model_validate(data or {})
    except ValidationError as errors:
        error = errors.errors()[0]
        keys = [str(key) for key in error["loc"]]
        if error["type"] == "at_key":
            keys.append(error["ctx"]["key"])
        where = f"{origin}, line {_line_of(tree, keys)}" if tree else origin
        raise UsageError(": ".join(filter(None, [where, ".".join(keys), _cause(error)]))) from None


def _cause(error: ErrorDetails) -> str:
    if error["type"] in _EXPECTED:
        return f"expected {_EXPECTED[error['type']]}, not {error['input']!r:.60}"
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return message if isinstance(error["input"], dict | list) else f"{message}, not {error['input']!r:.60}"


def _children(node: yaml.Node | None) -> list[tuple[str, yaml.Node, yaml.Node]]:
    """Return each child's name, the node where it starts, and its value."""
    if isinstance(node, yaml.MappingNode):
        return [(str(key.value), key, value) for key, value in node.value]
    if isinstance(node, yaml.SequenceNode):
        return [(str(index), item, item) for index, item in enumerate(node.value)]
    return []


def _expanded_size(node: yaml.Node | None, sizes: dict[int, int]) -> int:
    """Return the number of values in a node once its aliases are expanded."""
    if id(node) not in sizes:
        sizes[id(node)] = 1 + sum(_expanded_size(value, sizes) for _, _, value in _children(node))
    return sizes[id(node)]


def _line_of(node: yaml.Node, keys: Sequence[str]) -> int:
    start = node
    for key in keys:
        start, node = next(((at, value) for name, at, value in _children(node) if name == key), (start, node))
    return int(start.start_mark.line) + 1


def _repeated_key(node: yaml.Node | None, visited: set[int]) -> yaml.Node | None:
    """Return a key that occurs twice in one mapping. YAML would silently drop the first value."""
    if id(node) in visited:
        return None
    visited.add(id(node))
    names = set()
    for name, start, value in _children(node):
        if repeat := start if name in names else _repeated_key(value, visited):
            return repeat
        names.add(name)
    return None
