"""Writes solutions and results in the formats that KernelBench's own scripts read."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from evolve.backends import backend_of
from evolve.bundling import carry
from evolve.core.records import Stage
from evolve.export.inlining import as_literal, native_stub_code, without_evolve
from evolve.suites.scores import Score
from evolve.suites.tasks import Task

# KernelBench copies no weights: it seeds the generator before each constructor, and expects the same draws.
_SOLUTION = '''\
from types import SimpleNamespace

import torch

from evolve.runtime.embedding import Embedded
from evolve.tensors import weights
{imports}

_inlined = SimpleNamespace(native=SimpleNamespace({builders}))
_kernel = Embedded("evolved_{id}", _KERNEL, _inlined=_inlined).module
_problem = Embedded("problem_{id}", _PROBLEM).module


class ModelNew(_kernel.ModelNew):
    """The kernel, with the weights that the reference draws."""

    def __init__(self, *arguments):
        reference = _problem.Model(*arguments)
        super().__init__(*arguments)
        with torch.no_grad():
            weights.copy_into(self, weights.named(reference), list(weights.learned(reference)))
'''


def solution(task: Task, id: str, source: str) -> str:
    """Return a kernel as a KernelBench solution file, which runs without evolve."""
    imports, builders = native_stub_code(source)
    return "\n\n".join(
        [
            f"# KernelBench {task}: kernel {id} of an evolve campaign.\n{_checker_note(source)}",
            f"_KERNEL = {as_literal(without_evolve(source))}",
            f"_PROBLEM = {as_literal(task.source)}",
            carry(_SOLUTION.format(imports=imports, builders=builders, id=id)),
        ]
    )


def _checker_note(source: str) -> str:
    """Return a comment on what KernelBench's static checker needs to be told about a solution."""
    if name := backend_of(source).kernelbench_backend:
        return f"# Give KernelBench's run_and_check.py backend={name}."
    return (
        "# Give KernelBench's run_and_check.py check_kernel=False. Its static checker wants CUDA to be\n"
        "# built by one particular function of PyTorch, and refuses the error handling in our builder."
    )


def results(scores: Iterable[Score]) -> str:
    """Return the JSON results of one level, under KernelBench's rule."""
    samples = defaultdict(list)
    for score in sorted(scores, key=lambda score: (score.id, score.sample)):
        samples[str(score.id)].append(_result(score))
    return json.dumps(samples, indent=4)


def are_our_results(text: str) -> bool:
    """Return whether evolve wrote this results file."""
    return '"evolve_rule"' in text


def _result(score: Score) -> dict[str, Any]:
    result = score.kernelbench
    was_built = result.status in ("correct", "rejected") and result.stage not in (Stage.STATIC, Stage.BUILD)
    runtime = result.time_us / 1000 if result.time_us else -1.0
    notes = {"hardware": result.hardware, "status": result.status, "reason": result.reason}
    return {
        "sample_id": score.sample,
        "compiled": was_built,
        "correctness": result.status == "correct",
        "metadata": {name: note for name, note in notes.items() if note}
        | {"evolve_rule": score.evolve.status},
        "runtime": runtime,
        "runtime_stats": {"median": runtime, "num_trials": result.calls} if result.time_us else {},
    }
