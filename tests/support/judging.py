"""Short ways to write problems and kernels, and to judge them."""

import textwrap

import pytest

from evolve.config import FitnessSettings
from evolve.fitness import Judge
from evolve.records import Problem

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
