"""Finds a user's function, named as FILE:FUNC or package.module:FUNC, and wraps it as a model."""

import ast
import inspect
import re
from collections.abc import Sequence
from pathlib import Path

from evolve.bundling.finder import Finder, installed, top_folder
from evolve.bundling.linker import link
from evolve.bundling.resolver import Resolver, Symbol
from evolve.bundling.source_file import Import, SourceFile
from evolve.core.errors import UsageError

_REFERENCE = re.compile(r"(?P<where>.+):(?P<name>(?!\d)\w+)(?P<rest>(\.\w+)*)")
_PLACEHOLDER = "users_module"
_MODEL = """\
import torch
from {module} import {root} as users_function


class {name}(torch.nn.Module):
    def __init__(self, *_):
        super().__init__()

    def forward(self, {parameters}):
        {body}
"""
_Parameter = inspect.Parameter


class Function:
    """A user's function, known from its source alone.

    `what` names it in errors. With `bring`, an installed package that holds it is bundled like the user's
    code.
    """

    def __init__(self, reference: str, what: str, base: Path = Path(), *, bring: bool = True) -> None:
        if not (match := _REFERENCE.fullmatch(reference)):
            raise UsageError(
                f"the {what} must be given as FILE:FUNC or package.module:FUNC, not '{reference}'"
            )
        where, self._root, self._rest = match.group("where", "name", "rest")
        self.name = self._root + self._rest
        finder, path = _locate(where, what, base, bring)
        self._module = _PLACEHOLDER if path else where
        self._resolver = Resolver(finder, {_PLACEHOLDER: path} if path else {})
        found = self._resolver.follow(SourceFile("", ""), Import(self._module, 0, self._root, None))
        if isinstance(found, SourceFile):
            raise UsageError(f"the {what} {reference} is a module, not a function")
        binder = _last_binder(found) if found else None
        if fault := _why_uncallable(binder, self._rest):
            raise UsageError(f"the {what} {reference} {fault}")
        self._definition = binder if isinstance(binder, ast.FunctionDef) and not self._rest else None

    @property
    def decorators(self) -> list[str]:
        """The source of each of its decorators."""
        return list(map(ast.unparse, self._definition.decorator_list)) if self._definition else []

    @property
    def signature(self) -> inspect.Signature | None:
        """Its signature, with defaults as source text, or None if only running the code could tell."""
        if self._definition is None:
            return None
        arguments = self._definition.args
        positional = [
            *((argument, _Parameter.POSITIONAL_ONLY) for argument in arguments.posonlyargs),
            *((argument, _Parameter.POSITIONAL_OR_KEYWORD) for argument in arguments.args),
        ]
        defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
        entries = [
            *(
                (argument, kind, default)
                for (argument, kind), default in zip(positional, defaults, strict=True)
            ),
            (arguments.vararg, _Parameter.VAR_POSITIONAL, None),
            *(
                (argument, _Parameter.KEYWORD_ONLY, default)
                for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
            ),
            (arguments.kwarg, _Parameter.VAR_KEYWORD, None),
        ]
        return inspect.Signature(
            [
                _Parameter(argument.arg, kind, default=ast.unparse(default) if default else _Parameter.empty)
                for argument, kind, default in entries
                if argument
            ]
        )

    def as_model(
        self, name: str, parameters: str, passed: str, *, results: Sequence[int] = (), rest: str = ""
    ) -> str:
        """Return a stand-alone file with a class that calls the function, followed by `rest`.

        `results` picks items from the tuple that the function returns.
        """
        call = f"users_function{self._rest}({passed})"
        if len(results) > 1:
            body = f"results = {call}\n        return {', '.join(f'results[{index}]' for index in results)}"
        else:
            body = f"return {call}" + "".join(f"[{index}]" for index in results)
        main = _MODEL.format(
            module=self._module, root=self._root, name=name, parameters=parameters, body=body
        )
        return link(main + (rest and f"\n{rest}"), self._resolver)


def _locate(where: str, what: str, base: Path, bring: bool) -> tuple[Finder, Path | None]:
    """Return a finder for the function's imports, and its module's path, or None if that stays an import."""
    roots = [base.resolve(), base.resolve() / "src"]
    path = (base / Path(where).expanduser()).resolve()
    if path.is_file():
        return Finder([top_folder(path), path.parent, *roots]), path
    if where.endswith(".py") or not all(map(str.isidentifier, where.split("."))):
        raise UsageError(f"the {what}'s file {where} does not exist")
    package = where.partition(".")[0]
    finder = Finder(roots, package if bring else None)
    found = finder.find(where)
    if found is None and not installed(package):
        raise UsageError(f"the {what}'s module {where} is neither here nor installed")
    return finder, found


def _last_binder(symbol: Symbol) -> ast.stmt:
    """Return the last `def` of a symbol, or else the last statement that binds it."""
    home = symbol.home
    binders = [ast.parse(home.module.code_for_node(node)).body[-1] for node in home.binders[symbol.name]]
    return [*binders, *(binder for binder in binders if isinstance(binder, ast.FunctionDef))][-1]


def _why_uncallable(binder: ast.stmt | None, attribute: str) -> str | None:
    """Return why its source shows that it cannot be called with the recorded arguments alone, or None."""
    match binder:
        case ast.Assign(value=ast.Constant() | ast.Tuple() | ast.List() | ast.Dict()):
            return "is not a function"
        case ast.ClassDef() if not attribute:
            return "is a class; name a function that uses it"
        case ast.ClassDef(name=name, body=body):
            methods = (
                node for node in body if isinstance(node, ast.FunctionDef) and node.name == attribute[1:]
            )
            first = next((argument.arg for method in methods for argument in method.args.args), None)
            return {
                "self": "is a method; name a plain function",
                "ctx": f"takes a ctx; name {name}.apply",
            }.get(first or "")
    return None
