"""Puts a kernel's file into another as text, where it runs with no evolve."""

import ast
import re

from evolve.backends import BACKENDS
from evolve.core.source import parse
from evolve.utils.text import printable

STAND_IN = "_inlined"  # takes the place of the package, in a kernel's globals


def without_evolve(source: str) -> str:
    """Replace each import of evolve with an assignment from the stand-in. No other line changes."""
    source = source.replace("\r\n", "\n").replace("\r", "\n")
    lines = [line.encode() for line in source.split("\n")]  # the parser's columns count bytes
    imports = (node for node in ast.walk(parse(source)) if isinstance(node, ast.Import | ast.ImportFrom))
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if (text := _replacement(node)) and node.end_lineno:
            before, after = lines[node.lineno - 1][: node.col_offset], lines[node.end_lineno - 1]
            lines[node.lineno - 1 : node.end_lineno] = [before + text.encode() + after[node.end_col_offset :]]
    return b"\n".join(lines).decode()


def native_stub_code(sources: str) -> tuple[str, str]:
    """Return code to import the native builders that `sources` use, and to pass them to the stand-in."""
    used = [
        name
        for name in sorted(filter(None, (backend.native_builder for backend in BACKENDS.values())))
        if re.search(rf"\b{name}\s*\(|native\.{name}\b|import.*\b{name}\b", sources)
    ]
    if not re.search(r"\bevolve\b", sources):
        return "", ""
    builders = ["BuildError", *used]
    return f"from evolve.native import {', '.join(builders)}", ", ".join(
        f"{name}={name}" for name in builders
    )


def as_literal(text: str) -> str:
    """Return a string literal for a text. It is raw where possible, so that it reads like the text."""
    text += "" if text.endswith("\n") else "\n"
    for quotes in ("'''", '"""'):
        if quotes not in text and printable(text) == text:
            return f"r{quotes}\n{text}{quotes}[1:]"
    escaped = (char if printable(char) else ascii(char)[1:-1] for char in text.replace("\\", "\\\\"))
    return "'''\\\n" + "".join(escaped).replace("'''", r"\'\'\'") + "'''"


def _replacement(node: ast.Import | ast.ImportFrom) -> str | None:
    if isinstance(node, ast.ImportFrom):
        package, dot, rest = (node.module or "").partition(".")
        if package != "evolve" or node.level:
            return None
        if node.names[0].name == "*":
            return f"globals().update(vars({STAND_IN}{dot}{rest}))"
        return "; ".join(
            f"{alias.asname or alias.name} = {STAND_IN}{dot}{rest}.{alias.name}" for alias in node.names
        )
    if not any(alias.name.partition(".")[0] == "evolve" for alias in node.names):
        return None
    return "; ".join(map(_plain_import, node.names))


def _plain_import(alias: ast.alias) -> str:
    package, dot, rest = alias.name.partition(".")
    if package != "evolve":
        return f"import {ast.unparse(alias)}"
    return f"{alias.asname} = {STAND_IN}{dot}{rest}" if alias.asname else f"evolve = {STAND_IN}"
