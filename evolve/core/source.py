"""Reads facts from a Python file without running it: its hashes, names and imports."""

import ast
import builtins
import hashlib
import re
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from evolve.core.gc_utils import gc_paused
from evolve.core.limits import SOURCE_BYTES, excess

# Operators and contexts have no fields, and are frequent.
_EMPTY_NODES = {
    kind: f"{kind.__name__}()"
    for base in (ast.operator, ast.cmpop, ast.expr_context)
    for kind in base.__subclasses__()
}
_NOTABLE_NODES = {ast.Call, ast.Import, ast.ImportFrom}
_BEFORE_A_DEFINITION = re.compile(r"(?<=\n\n)(?=@|def |class )")
_IS_CPP = re.compile(r'extern\s+"C"|__global__|__device__|#\s*include\b')
_CPP_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')|//[^\n]*|/\*.*?\*/""", re.DOTALL)
_CPP_TOKEN = re.compile(
    r"""^[ \t]*#(?:\\\n|.)*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|[\w.]+|\+\+|--|&&|\|\||::|->|<<|>>|\S""",
    re.MULTILINE,
)


def digest(*parts: object) -> str:
    """Return a short, stable hash of some values."""
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:12]


def parse(source: str) -> ast.Module:
    """Return a syntax tree, or raise SyntaxError for every kind of unreadable source."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "too deeply nested") from None


def describe_syntax_error(error: SyntaxError) -> str:
    """Return a syntax error as one line, with the code that caused it."""
    where = f"line {error.lineno}: " if error.lineno else ""
    return f"{where}{error.msg}" + (f": {error.text.strip()[:200]}" if error.text else "")


class SourceUsage(NamedTuple):
    """What a file imports and calls, which shows the language of its kernels."""

    packages: frozenset[str] = frozenset()  # top-level names
    calls: frozenset[str] = frozenset()  # dotted names, as they are written
    keywords: frozenset[str] = frozenset()  # of any call


class _Definition(NamedTuple):
    """What is known of one top-level part of a file."""

    outline: tuple[str, str] | None  # as Python, and with its C++ normalised; None if too deeply nested
    has_statements: bool
    usage: SourceUsage


class _SourceFacts(NamedTuple):
    """What is known of a whole file."""

    fingerprint: str
    essence: str | None
    usage: SourceUsage


def fingerprint(source: str) -> str:
    """Return a hash that ignores comments, docstrings and formatting. It is the same on every Python."""
    return _facts(source).fingerprint


def essence(source: str) -> str | None:
    """Return a fingerprint that also ignores the comments and formatting of C++; None if there is no C++."""
    return _facts(source).essence


def usage_of(source: str) -> SourceUsage:
    """Return what a file imports and calls; nothing if it is not valid Python."""
    return _facts(source).usage


@lru_cache(maxsize=64)
def _facts(source: str) -> _SourceFacts:
    """Return a file's hashes and what it uses.

    Parsing is much of the loop's own cost, and a child shares whole definitions with its parent, so each
    definition is parsed and cached alone.
    """
    try:
        try:
            parts = [_read_definition(text) for text in _BEFORE_A_DEFINITION.split(source)]
        except SyntaxError:  # a cut may have fallen inside a string
            parts = [_read_definition(source)]
    except SyntaxError:
        return _SourceFacts(digest(source), None, SourceUsage())
    fields = zip(*(part.usage for part in parts), strict=True)
    usage = SourceUsage(*(frozenset().union(*names) for names in fields))
    if any(part.outline is None for part in parts):
        return _SourceFacts(digest(source), None, usage)
    plain, as_cpp = ("".join(part.outline[form] for part in parts if part.outline) for form in (0, 1))
    module = f"Module(body={plain};)" if any(part.has_statements for part in parts) else "Module()"
    return _SourceFacts(digest(module), digest(as_cpp) if _IS_CPP.search(source) else None, usage)


@lru_cache(maxsize=512)
@gc_paused()
def _read_definition(text: str) -> _Definition:
    tree = parse(text)
    notable: list[ast.AST] = []
    try:
        plain = _outline(tree.body, ascii, notable)
        outline = (plain, _outline(tree.body, _normalised_cpp, []) if _IS_CPP.search(text) else plain)
    except RecursionError:
        outline, notable = None, list(ast.walk(tree))
    usage = _usage(notable)
    notable.clear()  # a recursive closure holds this list, and would keep the nodes until a collection
    return _Definition(outline, bool(tree.body), usage)


def _normalised_cpp(value: object) -> str:
    if isinstance(value, str) and _IS_CPP.search(value):
        code = _CPP_COMMENT.sub(lambda match: match[1] or " ", value)
        value = [token.strip() for token in _CPP_TOKEN.findall(code)]
    return ascii(value)


def _outline(statements: list[ast.stmt], constant: Callable[[object], str], notable: list[ast.AST]) -> str:
    """Return statements as text, and add their calls and imports to `notable`, which saves a second walk.

    ast.dump would do, but it prints empty fields or not by Python's version. This tests types by hand,
    which is twice as fast as `match`.
    """
    parts: list[str] = []
    add = parts.append

    def write(node: Any) -> None:
        kind = type(node)
        if kind is ast.Name:
            add(f"Name(id={node.id},;ctx={type(node.ctx).__name__}();)")
        elif kind is ast.Constant:
            add(f"{constant(node.value)},")
        elif kind is list:
            for item in node:
                write(item)
        elif kind in _EMPTY_NODES:
            add(_EMPTY_NODES[kind])
        elif not issubclass(kind, ast.AST):
            add(f"{node},")
        elif not (kind is ast.Expr and type(node.value) is ast.Constant and type(node.value.value) is str):
            add(f"{kind.__name__}(")
            if kind in _NOTABLE_NODES:
                notable.append(node)
            for name in kind._fields:
                if (value := getattr(node, name, None)) or value not in (None, []):
                    add(f"{name}=")
                    write(value)
                    add(";")
            add(")")

    write(statements)
    return "".join(parts)


def bound_names(tree: ast.Module) -> set[str]:
    """Return the names that a file defines, assigns or imports."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
    return names


def missing_names(tree: ast.Module) -> set[str]:
    """Return the names that a file reads but never binds."""
    nodes = list(ast.walk(tree))
    read = {node.id for node in nodes if isinstance(node, ast.Name)}
    arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
    return read - arguments - bound_names(tree) - set(dir(builtins))


def _usage(nodes: Sequence[ast.AST]) -> SourceUsage:
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    return SourceUsage(
        frozenset(name.partition(".")[0] for name in imported_names(nodes)),
        frozenset(_dotted_name(call.func) for call in calls),
        frozenset(keyword.arg for call in calls for keyword in call.keywords if keyword.arg),
    )


def _dotted_name(node: ast.expr) -> str:
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return ".".join([node.id if isinstance(node, ast.Name) else "?", *reversed(names)])


def imported_names(nodes: Sequence[ast.AST]) -> set[str]:
    """Return every import among the nodes, as a dotted name."""
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def static_fault(source: str) -> str | None:
    """Return why a file cannot be a candidate, if that shows without running it."""
    if too_large := excess(source, SOURCE_BYTES):
        return f"the file {too_large}"
    try:
        tree = parse(source)
    except SyntaxError as error:
        return f"not valid Python: {describe_syntax_error(error)}"
    if "ModelNew" not in bound_names(tree):
        return "the file does not define ModelNew"
    for name in sorted(imported_names(list(ast.walk(tree)))):
        if name.startswith("evolve.") and name.split(".")[1] != "native":
            return f"a kernel may import evolve.native and nothing else of evolve, but this imports {name}"
    return None
