"""Writes a kernel as a solution in the format of FlashInfer-Bench and SOL-ExecBench."""

import ast
import json

from evolve.backends import backend_of
from evolve.core.errors import UsageError
from evolve.core.records import Problem
from evolve.core.source import parse
from evolve.export import module
from evolve.export.exported_kernel import ExportedKernel
from evolve.export.provenance import provenance
from evolve.problems.library import DEFINITION_NAME

_FILE = "main.py"
_ENTRY_POINT = '''
_solution = ModelNew()


def run({parameters}):
    """Call the evolved kernel with the inputs of the definition."""
    with torch.no_grad():
        return _solution.forward({parameters})
'''


def definition_of(problem: Problem) -> tuple[str, list[str]]:
    """Return the name of the definition that a problem came from, and the names of its inputs."""
    name, inputs = None, None
    for node in parse(problem.source).body:
        match node:
            case ast.Assign([ast.Name(target)], ast.Constant(str(value))) if target == DEFINITION_NAME:
                name = value
            case ast.ClassDef("Model"):
                for method in node.body:
                    if isinstance(method, ast.FunctionDef) and method.name == "forward":
                        inputs = [argument.arg for argument in method.args.args[1:]]
    if name is None or inputs is None:
        raise UsageError(
            f"{problem.name} did not come from `evolve init --definition`, "
            "so there is no definition for a solution to name"
        )
    return name, inputs


def solution(kernel: ExportedKernel) -> str:
    """Return the JSON of a solution. Each benchmark ignores the field that only the other reads."""
    definition, inputs = definition_of(kernel.history.problem)
    language = backend_of(kernel.source).solution_language
    code = module.module(kernel).rstrip() + "\n\n" + _ENTRY_POINT.format(parameters=", ".join(inputs))
    content = {
        "name": f"{definition}_evolve_{kernel.candidate.id}",
        "definition": definition,
        "author": "evolve",
        "description": "\n".join(provenance(kernel)),
        "spec": {
            "language": language or "python",  # FlashInfer-Bench's
            "languages": [language or "pytorch"],  # SOL-ExecBench's
            "target_hardware": ["LOCAL"],  # SOL-ExecBench allows only this and B200
            "entry_point": f"{_FILE}::run",
            "dependencies": [],
            "destination_passing_style": False,
        },
        "sources": [{"path": _FILE, "content": code}],
    }
    return json.dumps(content, indent=2) + "\n"
