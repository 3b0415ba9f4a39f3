"""A user's function, named as FILE:FUNC or package.module:FUNC."""

import ast
import inspect
import re
from collections.abc import Sequence
from pathlib import Path

from evolve.bundling.finder import Finder, installed, top_folder
from evolve.bundling.linker import link
from evolve.bundling.resolver import Resolver, Symbol
from evolve.bundling.unit import Import, Unit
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
    """With `bring`, an installed package that holds it is brought along like the user's own code."""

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
        found = self._resolver.follow(Unit("", ""), Import(self._module, 0, self._root, None))
        if isinstance(found, Unit):
            raise UsageError(f"the {what} {reference} is a module, not a function")
        binder = _last_binder(found) if found else None
        if fault := _uncallable(binder, self._rest):
            raise UsageError(f"the {what} {reference} {fault}")
        self._definition = binder if isinstance(binder, ast.FunctionDef) and not self._rest else None

    @property
    def decorators(self) -> list[str]:
        return [ast.unparse(one) for one in self._definition.decorator_list] if self._definition else []

    @property
    def signature(self) -> inspect.Signature | None:
        """None if only running the code could tell. A default is given as its source."""
        if self._definition is None:
            return None
        given = self._definition.args
        positional = [
            *((one, _Parameter.POSITIONAL_ONLY) for one in given.posonlyargs),
            *((one, _Parameter.POSITIONAL_OR_KEYWORD) for one in given.args),
        ]
        defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
        entries = [
            *((one, kind, default) for (one, kind), default in zip(positional, defaults, strict=True)),
            (given.vararg, _Parameter.VAR_POSITIONAL, None),
            *(
                (one, _Parameter.KEYWORD_ONLY, to)
                for one, to in zip(given.kwonlyargs, given.kw_defaults, strict=True)
            ),
            (given.kwarg, _Parameter.VAR_KEYWORD, None),
        ]
        return inspect.Signature(
            [
                _Parameter(one.arg, kind, default=ast.unparse(default) if default else _Parameter.empty)
                for one, kind, default in entries
                if one
            ]
        )

    def as_model(
        self, name: str, parameters: str, passed: str, *, results: Sequence[int] = (), rest: str = ""
    ) -> str:
        """A stand-alone file with a class that calls it, and then `rest`. `results` picks from its tuple."""
        call = f"users_function{self._rest}({passed})"
        if len(results) > 1:
            body = f"results = {call}\n        return {', '.join(f'results[{at}]' for at in results)}"
        else:
            body = f"return {call}" + "".join(f"[{at}]" for at in results)
        main = _MODEL.format(
            module=self._module, root=self._root, name=name, parameters=parameters, body=body
        )
        return link(main + (rest and f"\n{rest}"), self._resolver)


def _locate(where: str, what: str, base: Path, bring: bool) -> tuple[Finder, Path | None]:
    """The module's path is None if it stays an import."""
    near = [base.resolve(), base.resolve() / "src"]
    path = (base / Path(where).expanduser()).resolve()
    if path.is_file():
        return Finder([top_folder(path), path.parent, *near]), path
    if where.endswith(".py") or not all(map(str.isidentifier, where.split("."))):
        raise UsageError(f"the {what}'s file {where} does not exist")
    package = where.partition(".")[0]
    finder = Finder(near, package if bring else None)
    found = finder.find(where)
    if found is None and not installed(package):
        raise UsageError(f"the {what}'s module {where} is neither here nor installed")
    return finder, found


def _last_binder(symbol: Symbol) -> ast.stmt:
    home = symbol.home
    binders = [ast.parse(home.module.code_for_node(one)).body[-1] for one in home.binders[symbol.name]]
    return [*binders, *(one for one in binders if isinstance(one, ast.FunctionDef))][-1]


def _uncallable(binder: ast.stmt | None, attribute: str) -> str | None:
    """Why it cannot be called with the recorded arguments alone, where its source shows that."""
    match binder:
        case ast.Assign(value=ast.Constant() | ast.Tuple() | ast.List() | ast.Dict()):
            return "is not a function"
        case ast.ClassDef() if not attribute:
            return "is a class; name a function that uses it"
        case ast.ClassDef(name=name, body=body):
            methods = (
                one for one in body if isinstance(one, ast.FunctionDef) and f".{one.name}" == attribute
            )
            first = next((argument.arg for one in methods for argument in one.args.args), None)
            return {
                "self": "is a method; name a plain function",
                "ctx": f"takes a ctx; name {name}.apply",
            }.get(first or "")
    return None
