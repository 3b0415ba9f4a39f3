"""Rewrites the plain function that a seed from `evolve init` wraps, so that it calls the exported model."""

import ast
import builtins
import copy
from dataclasses import dataclass
from typing import Self

from evolve.core.source import parse

_TAKEN = {
    "calls",
    "fallbacks",
    "refresh",
    "call_unjudged",
    "non_default_arguments",
    "cpp",
    "cuda",
    *vars(builtins),
}
_TEMPLATE = '''
def {name}({parameters}){returns}:
    """Call the evolved kernel like your own function. A call that needs gradients goes to the reference."""
{unjudged_branch}    return _model.forward({passed})
'''
_UNJUDGED_BRANCH = """\
    _extras = non_default_arguments({defaults})
    if {unjudged}:
        def _seed():
            results = _bundle.seed.module.{callee}({everything})
            return {picked}

        return call_unjudged(_model, [{passed}], _extras, _seed, {reference})
"""


@dataclass(frozen=True)
class PlainFunction:
    """The user's function inside a seed from `evolve init`."""

    callee: str  # as the seed names it
    recorded: list[str]  # the parameters of the seed's `forward`
    picked: list[str]  # the positions of the results that the reference gives, if not all
    definition: ast.FunctionDef | None

    @classmethod
    def wrapped_by(cls, seed: str) -> Self | None:
        """Return the function that a seed wraps, or None if the seed is not such a wrapper."""
        body = parse(seed).body
        models = [node.body for node in body if isinstance(node, ast.ClassDef) and node.name == "ModelNew"]
        match models[-1:]:
            case [
                [
                    ast.FunctionDef(args=ast.arguments(vararg=ast.arg("_"))),
                    ast.FunctionDef("forward") as forward,
                ]
            ]:
                nodes = [node for statement in forward.body for node in ast.walk(statement)]
                if len(calls := [node for node in nodes if isinstance(node, ast.Call)]) == 1:
                    callee = ast.unparse(calls[0].func)
                    picked = [ast.unparse(node.slice) for node in nodes if isinstance(node, ast.Subscript)]
                    found = [
                        node for node in body if isinstance(node, ast.FunctionDef) and node.name == callee
                    ]
                    recorded = [argument.arg for argument in forward.args.args[1:]]
                    if all(map(str.isidentifier, callee.split("."))):
                        return cls(callee, recorded, picked, found[-1] if found else None)
        return None

    @property
    def name(self) -> str:
        """The user's name for it, with `_` added if that would hide something that the export needs."""
        name = self.callee.replace(".", "_")
        return f"{name}_" if name in _TAKEN else name

    def code(self, problem: str) -> str:
        """Return the function's definition. `problem` is the source that holds the reference."""
        if self.definition is None:
            names = ", ".join(self.recorded)
            return _TEMPLATE.format(
                name=self.name, parameters=names, returns="", unjudged_branch="", passed=names
            )
        given = _portable(self.definition.args)
        passed, defaults, tests = self._forwarding(given)
        reference = self._bound_reference(problem, passed)
        unjudged_branch = _UNJUDGED_BRANCH.format(
            defaults=", ".join(f"{name}=({name}, {default})" for name, default in defaults.items()),
            unjudged=" or ".join(["_extras", *tests]),
            passed=", ".join(passed),
            reference=f"None if {' or '.join(tests)} else {reference}" if tests else reference,
            callee=self.callee,
            everything=", ".join(_all_arguments(given)),
            picked=", ".join(f"results[{at}]" for at in self.picked) or "results",
        )
        annotation = None if self.picked else self.definition.returns
        return _TEMPLATE.format(
            name=self.name,
            parameters=ast.unparse(given),
            returns=f" -> {ast.unparse(_annotation(annotation))}" if annotation else "",
            unjudged_branch=unjudged_branch if defaults or tests else "",
            passed=", ".join(passed),
        )

    def _forwarding(self, given: ast.arguments) -> tuple[list[str], dict[str, str], list[str]]:
        """Return the recorded arguments, the defaults of the others, and tests for unjudged * and ** ones."""
        positional = given.posonlyargs + given.args
        defaults = dict(
            zip((argument.arg for argument in reversed(positional)), reversed(given.defaults), strict=False)
        )
        defaults |= {
            argument.arg: default
            for argument, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
            if default
        }
        named = {argument.arg for argument in positional + given.kwonlyargs}
        passed, starred, keyed = [], 0, []
        for name in self.recorded:
            if name in named:
                passed.append(name)
            elif given.vararg and name == f"{given.vararg.arg}{starred}":
                passed.append(f"{given.vararg.arg}[{starred}]")
                starred += 1
            elif given.kwarg:
                passed.append(f"{given.kwarg.arg}[{name!r}]")
                keyed.append(name)
        left = {name: ast.unparse(default) for name, default in defaults.items() if name not in self.recorded}
        tests = [f"len({given.vararg.arg}) != {starred}"] if given.vararg else []
        tests += [f"sorted({given.kwarg.arg}) != {sorted(keyed)}"] if given.kwarg else []
        return passed, left, tests

    def _bound_reference(self, problem: str, passed: list[str]) -> str:
        """Return code for the reference function with the recorded arguments bound, or "None"."""
        models = [
            node for node in parse(problem).body if isinstance(node, ast.ClassDef) and node.name == "Model"
        ]
        for method in (node for model in models[-1:] for node in model.body):
            match method:
                case ast.FunctionDef(
                    "forward", body=[ast.Return(ast.Call(ast.Name(callee), args, keywords))]
                ):
                    names = [argument.arg for argument in method.args.args[1:]]
                    used = {ast.unparse(node) for node in (*args, *(keyword.value for keyword in keywords))}
                    if names == self.recorded and used <= set(names):
                        bound = ", ".join(
                            [f"_bundle.problem.module.{callee}", *map(ast.unparse, [*args, *keywords])]
                        )
                        return f"(lambda {', '.join(names)}: _partial({bound}))({', '.join(passed)})"
        return "None"


def _all_arguments(given: ast.arguments) -> list[str]:
    return [
        *(argument.arg for argument in given.posonlyargs + given.args),
        *([f"*{given.vararg.arg}"] if given.vararg else []),
        *(f"{argument.arg}={argument.arg}" for argument in given.kwonlyargs),
        *([f"**{given.kwarg.arg}"] if given.kwarg else []),
    ]


def _portable(given: ast.arguments) -> ast.arguments:
    """Return parameters whose defaults and annotations mean the same outside the seed's file."""
    given = copy.deepcopy(given)
    for node in ast.walk(given):
        if isinstance(node, ast.arg) and node.annotation:
            node.annotation = _annotation(node.annotation)
    given.defaults = list(map(_default, given.defaults))
    given.kw_defaults = [default and _default(default) for default in given.kw_defaults]
    return given


def _annotation(node: ast.expr) -> ast.expr:
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    is_plain = not any(isinstance(part, ast.Constant) and type(part.value) is str for part in ast.walk(node))
    keeps = isinstance(node, ast.Constant) or (is_plain and names <= {"torch", *vars(builtins)})
    return node if keeps else ast.Constant(ast.unparse(node))


def _default(node: ast.expr) -> ast.expr:
    node = copy.deepcopy(node)
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and part.id != "torch" and part.id not in vars(builtins):
            part.id = f"_bundle.seed.module.{part.id}"
    return node
