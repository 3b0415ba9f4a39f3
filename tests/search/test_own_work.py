"""A user's kernels, ideas and Python plug-ins, in a simulated campaign."""

import json
import sys
from pathlib import Path

import pytest
from simulation import Simulation, World
from support.command import evolve, evolve_json

from evolve import UsageError, campaign
from evolve.cli.commands import app

pytestmark = pytest.mark.quick

ONLY = {"islands": [{"name": "only"}]}
MINE = World.seed_kernel.replace("[]", '["loops/0", "loops/1", "loops/2", "loops/3", "occupancy/0"]')


@pytest.fixture
def plug_in(simulation):
    """Writes a module beside a settings file, in a folder that is not on Python's path."""

    def write(code, settings):
        Path("team").mkdir(exist_ok=True)
        Path("team/ours.py").write_text(code)
        Path("team/islands.yaml").write_text(settings)
        return Path("team/islands.yaml")

    yield write
    sys.modules.pop("ours", None)


def test_a_running_campaign_takes_up_a_kernel_and_an_idea(simulation):
    Path("mine.py").write_text(MINE)
    receipts = []

    def before_call(model):
        if len(simulation.calls) == 5:
            seed = simulation.campaign.lineage()[0].id
            receipts.append(evolve_json("add", "campaign", "mine.py", "--idea", "Unroll.", "--parent", seed))
            evolve("add", "campaign", "--idea", "Try <occupancy> my way.", "--tag", "Occupancy")

    simulation.before_call = before_call
    simulation.run(ONLY, replies=20)
    step = simulation.campaign.lineage()[1]
    assert (step.id, step.mutator, step.idea) == (receipts[0]["candidate"], "manual", "Unroll.")
    assert sum("> Try <occupancy> my way." in prompt for _, _, prompt in simulation.calls[5:12]) >= 1
    assert "Try <occupancy> my way.  [occupancy]" in evolve("ideas", "campaign").stdout
    assert evolve_json("add", "campaign", "mine.py", status=1)["outcome"] == "duplicate"


def test_a_prompt_named_manual_is_not_taken_for_an_addition(simulation):
    Path("mine.md").write_text('{% include "parts/parent.md" %}> {{ idea.text }}')
    islands = [{"strategy": "climb"}]
    simulation.run(
        {"mutators": {"manual": {"prompt": "mine.md"}, "edit": {}}, "islands": islands}, replies=10
    )
    assert [entry.mutator for entry in simulation.campaign.log()[1:]] == ["manual", "edit"] * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give a kernel, an idea, or both"),
        ({"kernel": "notes.txt"}, "does not define ModelNew"),
        ({"idea": "Unroll.", "island": "onyl"}, "did you mean 'only'"),
        ({"kernel": "seed.py", "parent": "zzz"}, "no candidate 'zzz'"),
        ({"idea": "Unroll."}, "no mutator there implements ideas"),
    ],
)
def test_an_addition_that_cannot_be_used_changes_nothing(simulation, arguments, message):
    Path("notes.txt").write_text("x = 1")
    simulation.run({"mutators": {"tune": {}}, **ONLY}, evals=1)
    with pytest.raises(UsageError, match=message):
        simulation.campaign.add(**arguments)
    assert len(simulation.campaign.log()) == 1


def test_a_python_mutator_runs_with_no_llm_until_it_has_nothing_new(simulation, plug_in):
    code = """
def grow(context, rng):
    if "[]" in context.parent.source:
        trick = f"loops/{rng.randrange(3)}"
        return context.parent.source.replace("[]", f'["{trick}"]'), f"Add {trick}."
"""
    ending = simulation.run(plug_in(code, "mutators: {grow: {python: 'ours:grow'}}"))
    assert ending.reason == "no mutator has anything new to try"
    assert {entry.idea for entry in simulation.campaign.log()[1:]} == {
        f"Add loops/{number}." for number in range(3)
    }
    assert simulation.campaign.ideas().tags[0].name == "grow"


def test_what_a_plug_in_prints_stays_out_of_the_json(simulation, plug_in, monkeypatch, capsys):
    settings = plug_in(
        "def grow(context, rng): print('Thinking.')", "mutators: {grow: {python: 'ours:grow'}}"
    )
    monkeypatch.setattr(campaign, "run", lambda request, watch: simulation.run(settings))
    app(["run", "softmax", "--json"], standalone_mode=False)
    printed = capsys.readouterr()
    assert json.loads(printed.out)["evaluations"] == 1 and "Thinking." in printed.err


def test_a_python_selector_and_a_plain_function_as_provider(simulation, plug_in):
    code = """
def slowest(kernels, rng):
    return max(kernels, key=lambda kernel: kernel.time_us)

replies = iter(range(6))
def answer(prompt, temperature):
    assert temperature == 0.5
    return f'<<<<<<< SEARCH\\nTRICKS = []\\n=======\\nTRICKS = ["loops/{next(replies)}"]\\n>>>>>>> REPLACE'
"""
    settings = """
llm: {own: {provider: "ours:answer", temperature: 0.5, concurrency: 1}}
mutators: {rewrite: {}}
islands: [{selection: "ours:slowest", follow_ups: 0}]
"""
    real = Simulation(".", World(), judge_seconds=0, real_time=True)
    history = real.run(plug_in(code, settings), evals=4).history
    assert history.evaluations == 4
    assert {plan.parents for plan in history.plans.values()} == {(), (history.seeds[0].id,)}
    assert {reply.model for reply in history.replies.values()} == {"ours:answer"}


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        ("", "mutators: {a: {python: 'theirs:f'}}", "theirs:f is not beside the settings"),
        ("", "mutators: {a: {python: 'ours:f'}}", "has no function 'f'"),
        ("\nimport nothing_here", "mutators: {a: {python: 'ours:f'}}", "at ours.py, line 2: No module named"),
        (
            "def f(context, rng):\n  1 / 0",
            "mutators: {a: {python: 'ours:f'}}",
            "ZeroDivisionError at ours.py, line 2",
        ),
        ("def f(context, rng): return 3", "mutators: {a: {python: 'ours:f'}}", "must return source"),
        (
            "def f(kernels, rng): return 0",
            "islands: [{selection: 'ours:f'}]",
            "must return one of the kernels",
        ),
        ("def f(): ...", "llm: {a: {provider: 'ours:f', model: m}}", r"must take \(prompt, model\)"),
        ("async def f(prompt): ...", "llm: {a: {provider: 'ours:f'}}", "must return text"),
    ],
)
def test_a_broken_plug_in_is_named(simulation, plug_in, code, settings, message):
    with pytest.raises(UsageError, match=message):
        simulation.run(plug_in(code, settings), evals=20)
