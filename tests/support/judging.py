"""Short ways to write problems and kernels, and to judge them."""

import textwrap

import pytest
import torch

from evolve.config import FitnessSettings
from evolve.core.records import Problem
from evolve.fitness import Judge
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.problems.loading import LoadedProblem
from evolve.tensors import trees, weights

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
_IMPORTS = "import gc, os, sys, threading, time\nimport torch\nfrom torch import nn\nF = nn.functional\n"


def _module(name, forward, arguments, init, top):
    def body(code):
        return textwrap.indent(textwrap.dedent(code).strip("\n"), " " * 8)

    return (
        f"{_IMPORTS}{textwrap.dedent(top)}\n"
        f"class {name}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{body(init)}\n"
        f"    def forward(self, {arguments}):\n{body(forward)}\n"
    )


def kernel(forward, arguments="x", init="", top=""):
    return _module("ModelNew", forward, arguments, init, top)


def problem(forward, inputs, arguments="x", init="", top="", keywords=""):
    model = _module("Model", forward, arguments, init, top)
    return (
        f"{model}def get_inputs({keywords}):\n    return [{inputs}]\ndef get_init_inputs():\n    return []\n"
    )


def open_judge(source, device, **settings):
    return Judge(Problem("test", source), FitnessSettings(workers=1, **settings), device)


def accepted(verdict):
    assert verdict.ok, f"{verdict.stage}: {verdict.reason}"
    return verdict


def rejection(verdict):
    assert not verdict.ok, verdict
    return f"{verdict.stage}: {verdict.reason}"


def reference_for(source, folder, device, precision="strict"):
    loaded = LoadedProblem(source, folder, torch.device(device))
    return loaded, Reference(loaded, loaded.shapes[0], precision, spare_bytes=1 << 30)


def faults(source, kernels, folder, device):
    """Return each kernel's first fault on the judge's cases, or None. With no worker, this is quick."""
    with torch.no_grad(), DeviceLock(torch.device(device)).untimed_work():  # or judges find the GPU busy
        loaded, reference = reference_for(source, folder, device)
        usual = map(reference.case, [reference.smoke, *reference.stability, *reference.edges])
        cases = [*usual, *reference.hard_cases()]
        return [_first_fault(loaded, cases, kernel) for kernel in kernels]


def _first_fault(loaded, cases, source):
    exec(source, names := {})
    model = loaded.build(names["ModelNew"], loaded.shapes[0])
    for case in cases:
        weights.copy_into(model, weights.named(case.model), [])
        with loaded.device:
            if fault := case.check(trees.outputs(model(*case.inputs), loaded.device))[1].fault:
                return f"{case.label}: {fault}"
    return None
