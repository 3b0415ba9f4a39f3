"""What can be read from a Python file without running it."""

import ast
import hashlib
import warnings

from evolve.records import Backend, DeviceKind

DEVICE_BACKENDS: dict[DeviceKind, tuple[Backend, ...]] = {"cuda": ("triton", "cuda"), "cpu": ("cpp",)}


def digest(*parts: object) -> str:
    """A short, stable id."""
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:12]


def parse(source: str) -> ast.Module:
    """Parse, raising SyntaxError for every kind of unreadable source."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "too deeply nested") from None


def describe(error: SyntaxError) -> str:
    where = f"line {error.lineno}: " if error.lineno else ""
    return f"{where}{error.msg}" + (f": {error.text.strip()[:200]}" if error.text else "")


def fingerprint(source: str) -> str:
    """A hash that ignores comments, docstrings and formatting, and is the same on every Python."""
    try:
        return digest(_outline(parse(source)))
    except (SyntaxError, RecursionError):
        return digest(source)


def _outline(node: object) -> str:
    # ast.dump would do, but it prints empty fields or not by Python's version.
    match node:
        case list():
            return "".join(map(_outline, node))
        case ast.Expr(value=ast.Constant(value=str())):
            return ""
        case ast.Constant():
            return f"{node.value!a},"
        case ast.AST():
            fields = ((name, value) for name, value in ast.iter_fields(node) if value not in (None, []))
            return f"{type(node).__name__}({''.join(f'{name}={_outline(value)};' for name, value in fields)})"
    return f"{node},"


def bound_names(tree: ast.Module) -> set[str]:
    """The names that a file defines, assigns or imports."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name)
    return names


def backend_of(source: str) -> Backend:
    """The language of a candidate's kernels; "torch" if it has none of its own."""
    try:
        nodes = list(ast.walk(parse(source)))
    except SyntaxError:
        return "torch"
    called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    keywords = {node.arg for node in nodes if isinstance(node, ast.keyword)}
    if called & {"cuda", "native.cuda", "evolve.native.cuda"} or "cuda_sources" in keywords:
        return "cuda"
    if any(name.partition(".")[0] == "triton" for name in imported_names(nodes)):
        return "triton"
    if called & {"cpp", "native.cpp", "evolve.native.cpp"} or "cpp_sources" in keywords:
        return "cpp"
    return "torch"


def imported_names(nodes: list[ast.AST]) -> set[str]:
    """Every import among the nodes, as a dotted name."""
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def static_fault(source: str) -> str | None:
    """Why a file cannot be a candidate, if that shows without running it."""
    try:
        tree = parse(source)
    except SyntaxError as error:
        return f"not valid Python: {describe(error)}"
    if "ModelNew" not in bound_names(tree):
        return "the file does not define ModelNew"
    for name in sorted(imported_names(list(ast.walk(tree)))):
        if name.startswith("evolve.") and name.split(".")[1] != "native":
            return f"a kernel may import evolve.native and nothing else of evolve, but this imports {name}"
    return None
