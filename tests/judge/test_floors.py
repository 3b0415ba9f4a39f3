"""The least time that a call could take, and what is made of it."""

from dataclasses import replace

import pytest
import torch
from support.judging import problem

from evolve.core.floors import share_of_floor
from evolve.core.records import Bench, Shape
from evolve.fitness.judge import hardware
from evolve.fitness.judge.answers.oracle import Oracle
from evolve.fitness.judge.timing import roofline, untouched
from evolve.problems.loading import LoadedProblem

pytestmark = pytest.mark.quick

ROW = 32 * 4  # bytes
TABLE = "torch.randn(64, 32)"


@pytest.mark.parametrize(
    ("forward", "index", "rows"),
    [
        ("return x[at]", "torch.tensor([3, 3, 9])", 62),
        ("return x[at] + x.sum()", "torch.tensor([3])", 0),
        (
            "return (x[:, 0] / 9).masked_fill(torch.arange(64) >= at, -torch.inf).softmax(0) @ x",
            "torch.tensor(24)",
            40,
        ),
        ("return x[at].amax(0)", "torch.arange(64)", 0),
        ("return x.sum(0) @ self.experts[at].sum(0)", "torch.tensor([1])", 3 * 32),
        ("x[at] = x[at] * 2\nreturn x", "torch.tensor([3, 9])", 2 * 62),
    ],
    ids=["gathered", "also read whole", "masked", "losers of a max", "unrouted weights", "written in part"],
)
def test_rows_that_no_result_depends_on_are_not_counted(tmp_path, forward, index, rows):
    experts = "self.experts = nn.Parameter(torch.randn(4, 32, 32))" if "experts" in forward else ""
    source = problem(forward, f"{TABLE}, {index}", "x, at", init=experts)
    loaded = LoadedProblem(source, tmp_path, torch.device("cpu"))
    oracle = Oracle(loaded.build(loaded.model_class, loaded.shapes[0]), "strict", loaded.device)
    with torch.no_grad():
        assert untouched.count(oracle, loaded.inputs(loaded.shapes[0], 0)) == rows * ROW


def test_a_cpu_with_slow_16_bit_matmuls_is_held_to_its_float32_rate(monkeypatch):
    rates = {torch.float16: 1e9, torch.float32: 1e11}
    monkeypatch.setattr(hardware, "flop_rate", lambda device, dtype, tf32: rates[dtype])
    monkeypatch.setattr(hardware, "bandwidth", lambda device: 1e10)
    floor = roofline.floor(1, {"mm": 10**8}, torch.float16, torch.device("cpu"), "strict")
    assert floor == (pytest.approx(1000), "compute")


@pytest.mark.parametrize(
    ("changes", "time_us", "share"),
    [
        ({}, 40, 0.25),
        ({"cold_read_us": 20}, 40, 0.5),
        ({"cold_read_us": 20}, 15, None),
        ({"eager_us": 5}, 40, None),
    ],
)
def test_a_floor_that_a_kernel_or_pytorch_has_beaten_gives_no_share(changes, time_us, share):
    shape = replace(Shape("default", "", 1, 100.0, 1, 0, 10.0), **changes)
    assert share_of_floor(Bench("", "cuda", "", {}, "strict", (shape,), 100.0), [time_us]) == share
