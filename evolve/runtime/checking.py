"""Runs the judge's own checks in the tests beside an export."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import util
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from unittest import mock

import torch
from torch import nn

from evolve.core.records import Precision
from evolve.fitness import precision
from evolve.fitness.judge.answers.reference import Reference
from evolve.problems.loading import FUNCTIONAL_DROPOUTS, LoadedProblem
from evolve.problems.shapes import ShapeSpec
from evolve.tensors import trees, weights
from evolve.tensors.output_layout import layout_fault, output_layouts
from evolve.tensors.strides import clone_with_layout

# Loading a problem switches these off everywhere.
_DROPOUTS = {name: getattr(nn.functional, name) for name in FUNCTIONAL_DROPOUTS}


def import_file(path: Path) -> ModuleType:
    """Import a Python file under a new module name."""
    spec = util.spec_from_file_location(f"exported_{len(sys.modules)}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def loaded_problem(export: ModuleType, setting: Precision) -> Iterator[LoadedProblem]:
    """Load an export's problem, with PyTorch set up as it was for the judge until the block ends."""
    bundle = export.ModelNew._bundle
    device = torch.device("cuda", torch.cuda.current_device()) if bundle.machine.device == "cuda" else "cpu"
    with (
        TemporaryDirectory() as folder,
        mock.patch.multiple(nn.functional, **_DROPOUTS),
        torch.no_grad(),
        precision.set_aside(),
    ):
        precision.configure(setting, torch.device(device))
        yield LoadedProblem(bundle.problem.text, Path(folder), torch.device(device))


def unlisted_shapes(problem: LoadedProblem) -> list[ShapeSpec]:
    """Return the shapes at the ends of the problem's ranges, and a few between."""
    return problem.ranges.ends() + problem.ranges.sample(random.Random())


def faults(export: ModuleType, problem: LoadedProblem, shape: ShapeSpec, setting: Precision) -> Iterator[str]:
    """Yield each way in which an export differs from the float64 reference at a shape.

    It runs on the problem's inputs and, at a listed shape, on the judge's hard cases too.
    """
    reference = Reference(problem, shape, setting, spare_bytes=0)
    model = problem.build(export.ModelNew, shape).freeze()  # type: ignore[operator]
    usual = map(reference.case, [reference.smoke, *reference.stability, *reference.edges])
    for case in chain(usual, [] if shape.sizes else reference.hard_cases()):
        weights.copy_into(model, weights.named(case.model), [])
        model.refresh()
        inputs = trees.map_tensors(clone_with_layout, case.inputs)
        outputs, given = trees.outputs(model(*inputs), problem.device), trees.tensors(inputs, "input")
        found = {path: (outputs | given)[path] for path in case.expected}
        if misshapen := [
            path for path, expected in case.expected.items() if found[path].shape != expected.truth.shape
        ]:
            yield f"{case.label}: {misshapen[0]} has another shape than PyTorch's"
            continue
        path, result = case.check(found)
        if result.fault:
            yield f"{case.label}: {path}: {result.fault}"
        layouts = output_layouts(outputs, given, weights.named(model))
        for path, expected in case.layouts.items():
            if fault := layout_fault(outputs[path].shape, layouts[path], expected):
                yield f"{case.label}: {path} {fault}"
