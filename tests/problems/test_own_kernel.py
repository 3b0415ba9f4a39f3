"""From `init` to a winner, with the real judge. The kernels' times are set, so their order is certain."""

import shutil
from pathlib import Path

import pytest
import torch
from support.clock import CLOCK
from support.command import evolve

import evolve as package

OPS = """\
from .pace import wait

def scale(x, by):
    wait(len(x))
    x.mul_(by)

def reference(x, by):
    x *= by
"""
PACE = f"""{CLOCK}
LIGHT, HEAVY = 6, 20
def wait(rows):
    take(LIGHT if rows < 10 else HEAVY)
"""
SETTINGS = """\
mutators: {trade: {python: "trade:trade"}}
islands: [{name: only}]
fitness: {max_slowdown: 1.35}
baselines: {vendor: "mine/ops.py:reference", broken: "torch:relu"}
"""
TRADE = "def trade(context, rng):\n    return context.parent.source.replace('6, 20', '12, 2')"


def test_a_kernel_that_doubles_the_light_shape_cannot_win_but_a_dispatcher_over_it_can(workspace):
    files = {"mine/__init__.py": "", "mine/ops.py": OPS, "mine/pace.py": PACE, "trade.py": TRADE}
    Path("mine").mkdir()
    for name, text in (files | {"islands.yaml": SETTINGS}).items():
        Path(name).write_text(text)
    torch.save([(torch.randn(rows, 8), 1.5) for rows in (1, 100)], "calls.pt")
    evolve("init", "op", "--kernel=mine.ops:scale", "--reference=mine/ops.py:reference", "--inputs=calls.pt")

    done = evolve("run", "op", "--device", "cpu", "--evals", 3)
    shutil.rmtree("mine")
    campaign = package.Campaign("runs/op")
    seed, trade, dispatch = campaign.log()
    assert trade.time_us < 0.7 * seed.time_us
    assert trade.outcome == "correct", campaign.attempt(trade.candidate).verdict
    assert trade.reason.startswith("cannot win: at x_dim0=1 it takes")
    assert [step.id for step in campaign.lineage()] == [one.candidate for one in (seed, trade, dispatch)]

    status = campaign.status()
    low, high = status.best.interval_over_seed
    assert 1 < low <= status.best.speedup_over_seed <= high
    assert tuple(shape.best_us for shape in status.shapes) == dispatch.times_us
    # The gain is over the seed's times from the same paired timing.
    assert [shape.best_us / shape.seed_us for shape in status.shapes] == [
        one.slowdown for one in status.best.timings
    ]
    assert status.baselines_us["broken"] is None
    assert all(shape.baselines_us["vendor"] < shape.seed_us for shape in status.shapes)
    for expected in (
        f"best         {status.best.speedup_over_seed:.2f}× the seed's speed ({low:.2f} to {high:.2f})",
        "× vendor's",
        "x_dim0=100, weight 1",
        "x_dim0 from 1 to 100",
        "The baseline broken has no time",
    ):
        assert expected in done.stdout


def test_a_seed_that_is_too_coarse_stops_the_run_and_is_told_the_precision_for_it(workspace):
    coarse = (
        Path("toy/problem.py")
        .read_text()
        .replace("Model", "ModelNew")
        .replace("2 * x", "2 * x.half().float()")
    )
    Path("toy/seed.py").write_text(coarse)
    with pytest.raises(package.UsageError, match=r"seed.py: smoke: .* It would pass with .*precision: tf32"):
        package.run("toy", device="cpu")
    assert not Path("runs").exists()
