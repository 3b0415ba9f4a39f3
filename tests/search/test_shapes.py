"""Several shapes: which sizes are probed, who survives, who can win, and the dispatcher over the winners."""

import random
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
from simulation import Simulation, World

from evolve import UsageError
from evolve.core.records import Candidate, Plan, Shape, Timing
from evolve.mutators.dispatcher_source import write_dispatcher
from evolve.population import Member, routes
from evolve.population.members import Members
from evolve.population.selection import Selector
from evolve.problems.shapes import Ranges, ShapeSpec
from evolve.tensors import weights
from evolve.utils.plugins import Plugins

pytestmark = pytest.mark.quick


def ranges(declared, *listed):
    shapes = [ShapeSpec(index, sizes, 1) for index, sizes in enumerate(listed)]
    return Ranges(declared, shapes, {"batch": 1, "seq": 1, "cols": 1})


def test_probes_keep_to_their_ranges_and_never_multiply_two_large_sizes():
    found = ranges(
        {"batch": (1, 256), "seq": (16, 8192, 16)}, {"batch": 256, "seq": 16}, {"batch": 1, "seq": 4096}
    )
    rng = random.Random(0)
    probes = [probe.arguments for probe in found.ends() + found.sample(rng) + found.sweep("", rng)]
    assert all(1 <= probe["batch"] <= 256 and probe["seq"] in range(16, 8193, 16) for probe in probes)
    assert max(probe["batch"] * probe["seq"] for probe in probes) <= 8192
    assert {16, 8192} <= {probe.arguments["seq"] for probe in found.ends()}
    assert any(probe["batch"] > 1 and probe["seq"] > 16 for probe in probes)


def test_each_kernel_meets_new_sizes_with_odd_ones_among_them():
    found, rng = ranges({"seq": (1, 8192)}, {"seq": 64}), random.Random(0)
    samples = [frozenset(probe.sizes["seq"] for probe in found.sample(rng)) for _ in range(50)]
    assert len(set(samples)) == 50
    assert all(any(size % 2 for size in sample) for sample in samples)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [({"sqe": (1, 2)}, "did you mean 'seq'"), ({"seq": (9, 2)}, r"must be \(low, high\)"), ([1], "a dict")],
)
def test_a_bad_range_is_named(declared, expected):
    with pytest.raises(UsageError, match=expected):
        ranges(declared, {})


def member(name, *times, confirmed=False, structure=None):
    candidate = Candidate(name, Plan(name, "a", "edit"), "", "triton", name, False)
    return Member(name, structure or name, sum(times) / len(times), confirmed, (), candidate, "design", times)


def test_a_specialist_survives_a_full_island_and_its_own_faster_settings():
    members = Members(4)
    for number in range(9):
        members.admit(member(f"general{number}", 10, 100 - number, structure=f"kind{number % 2}"))
    members.admit(member("specialist", 2, 500, structure="kind0"))
    for number in range(9):
        members.admit(member(f"later{number}", 9, 50 - number, structure="kind0"))
    assert len(members) == 4
    assert [leader.id for leader in members.leaders()] == ["later8", "specialist"]


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0, 0), (0.3, 45, 105), (1, 210, 290)])
def test_lexicase_gives_a_specialist_its_share_of_the_children(share, least, most):
    ranked = [member("best", 10, 50), member("second", 9, 60), member("specialist", 2, 500)]
    select, rng = Selector("best", share, Plugins()), random.Random(0)
    chosen = Counter(select(ranked, lambda _: 0, rng).id for _ in range(500))
    assert least <= chosen["specialist"] <= most
    assert not chosen["second"]


def test_a_dispatcher_is_worth_a_verdict_only_for_a_real_gain():
    elite = member("elite", 10, 100, confirmed=True)
    assert [chosen.id for chosen in routes([elite, member("heavy", 20, 50)], [1, 1])] == ["elite", "heavy"]
    assert routes([elite, member("lucky", 20, 97)], [1, 1]) is None
    assert routes([elite, member("light", 9, 200)], [1, 1]) is None
    assert routes([elite, member("better at both", 5, 50)], [1, 1]) is None


KERNEL = """\
import torch
MARK = {}  # tune: 1, 2, 3

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super(ModelNew, self).__init__()
        self.bias, self.gain = (torch.nn.Parameter(torch.zeros(width)) for _ in range(2))

    def forward(self, x):
        return MARK, x * self.gain + self.bias
"""


def shape(rows, dtype):
    traits = {"inputs[0].shape[0]": str(rows), "inputs[0].dtype": dtype}
    return Shape("", "", 1, 1.0, 1, 1, 1.0, traits=traits)


def test_a_dispatcher_sends_each_call_to_its_kernel_with_the_weights():
    shapes = [shape(1, "torch.float32"), shape(100, "torch.float32"), shape(100, "torch.float16")]
    source = write_dispatcher([KERNEL.format(mark) for mark in (1, 2, 3)], [1, 0, 2], shapes)
    exec(source, namespace := {})
    model, values = namespace["ModelNew"](4), {"gain": torch.rand(4), "bias": torch.rand(4)}
    with torch.no_grad():
        assert weights.copy_into(model, values, list(values)) == []
    for rows, dtype, expected in [(3, torch.float, 2), (500, torch.float, 1), (99, torch.half, 3)]:
        mark, y = model(x := torch.randn(rows, 4, dtype=dtype))
        assert mark == expected
        assert torch.equal(y, x * values["gain"] + values["bias"])


def test_a_dispatcher_can_extend_a_dispatcher():
    shapes = [shape(rows, "any") for rows in (1, 10, 100)]
    inner = write_dispatcher([KERNEL.format(1), KERNEL.format(2)], [1, 0, 0], shapes)
    exec(write_dispatcher([inner, KERNEL.format(3)], [0, 1, 0], shapes), namespace := {})
    model = namespace["ModelNew"](4)
    torch.nn.init.ones_(model.bias)
    marks, results = zip(*(model(torch.zeros(rows, 4)) for rows in (1, 10, 100)), strict=True)
    assert marks == (2, 3, 1)
    assert all(result.all() for result in results)


def test_dispatchers_that_lose_come_ever_more_seldom(simulation):
    two_shapes(simulation)
    history = simulation.run({}, evals=120).history
    assert 1 <= sum(plan.mutator == "dispatch" for plan in history.plans.values()) <= 5
    other = Simulation("other", World())
    two_shapes(other)
    assert "dispatch" not in {
        plan.mutator for plan in other.run({"dispatch": False}, evals=40).history.plans.values()
    }


def test_no_dispatcher_is_written_over_fixed_lines_or_shapes_that_look_alike():
    sources, shapes = [KERNEL.format(1), KERNEL.format(2)], [shape(1, "a"), shape(9, "a")]
    assert write_dispatcher(sources, [0, 1], shapes)
    assert not write_dispatcher([f"{source}# EVOLVE-BLOCK-START\n" for source in sources], [0, 1], shapes)
    assert not write_dispatcher(sources, [0, 1], [shapes[0]] * 2)
    assert not write_dispatcher([sources[0] + "TEXT = " + "'a' " * 900, sources[1]], [0, 1], shapes)


def two_shapes(simulation):
    """What beats the seed at the heavy shape takes 1.3 times its time at the light. Dispatchers fail."""
    judge, [first] = simulation.evaluate, simulation.bench.shapes
    shapes = (
        replace(first, label=name, weight=weight, traits={"len(inputs)": size})
        for name, size, weight in [("heavy", "9", 1), ("light", "1", 1e-3)]
    )
    simulation.bench = replace(simulation.bench, shapes=tuple(shapes))

    async def evaluate(source, incumbent=None, seed=None):
        verdict = await judge("BUG = 1" if "Kernel1" in source else source, incumbent)
        slowdown = 1.3 if seed and verdict.ok and verdict.time_us < seed.timings[0].time_us else 1
        if not verdict.ok:
            return verdict
        light = Timing("light", *[100 * slowdown] * 3, 0, 20, slowdown=seed and slowdown)
        return replace(verdict, timings=(*verdict.timings, light))

    simulation.evaluate = evaluate


def test_a_tighter_limit_deposes_a_winner_and_the_prompts_say_why(simulation):
    two_shapes(simulation)
    simulation.run({"fitness": {"max_slowdown": 1.5}}, evals=30)
    assert simulation.campaign.status().best.speedup_over_seed > 1.05
    simulation.run({}, evals=40)
    assert simulation.campaign.status().best.timings[1].time_us == 100
    assert (simulation.campaign.folder / "best.py").read_text().endswith(simulation.campaign.show())
    assert "over 1.1 times the seed's time" in simulation.campaign.ask(3)[-1].prompt
    assert any(
        re.search("cannot win: at .* 1.30 times the seed's time", prompt) for *_, prompt in simulation.calls
    )
