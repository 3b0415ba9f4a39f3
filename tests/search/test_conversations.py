"""Turns, tools, drafts and the digest, with a simulated judge."""

import json
import re
from pathlib import Path

import pytest
from simulation import MODEL, Simulation
from simulation.designs import DesignWorld
from simulation.world import last_message, set_value

from evolve.fitness import drafts
from evolve.store import History

pytestmark = pytest.mark.quick

EXTERNAL = {"llm": {"agent": {"provider": "external"}}, "islands": [{"name": "only", "designs": 0}]}


def reply(source, **report):
    return f"```python\n{source}```\n{json.dumps(report)}"


@pytest.fixture
def agent(simulation, monkeypatch):
    """A campaign for ask and tell. Its compiler refuses a file that says oops."""

    def build(source, problem, bench):
        error = (
            f'kernel.cu({len(source)}): error: identifier "oops" is undefined' if "oops" in source else None
        )
        return drafts.BuildReport(error, ["`kernel`: 255 registers"])

    monkeypatch.setattr(drafts, "build", build)
    simulation.run(EXTERNAL | {"mutators": {"edit": {}, "repair": {}, "refine": {"turns": 2}}})
    return simulation.campaign


def test_a_build_error_comes_back_at_once_and_the_mended_draft_descends_from_the_parent(agent):
    [question] = agent.ask(1)
    broken = agent.tell(question.id, reply(agent.show() + "oops = 1\n", idea="Add a line."))
    assert (broken.outcome, broken.candidate, broken.next.continues) == ("rejected", None, question.id)
    assert 'identifier "oops" is undefined' in broken.next.message
    assert "oops = 1" in agent.attempt(question.id).source
    useless = agent.tell(broken.next.id, "Hm.")
    mended = agent.tell(useless.next.id, "<<<<<<< SEARCH\noops = 1\n=======\nfine = 1\n>>>>>>> REPLACE\n")
    *_, parent, step = agent.lineage(mended.candidate)
    assert (parent.id, step.idea, step.mutator) == (question.parent, "Add a line.", "edit")
    assert agent.status().evaluations == 1


@pytest.mark.parametrize("insists", [True, False])
def test_the_judge_gets_a_draft_that_the_model_stands_by_or_that_has_no_turn_left(agent, insists):
    receipt = agent.tell(agent.ask(1)[0].id, reply(agent.show() + "oops = 0\n"))
    for number in [] if insists else (1, 2):
        receipt = agent.tell(receipt.next.id, reply(agent.show() + f"oops = {number}\n"))
    if insists:
        receipt = agent.tell(receipt.next.id, '{"note": "It builds with the newer compiler."}')
    assert receipt.outcome == "pending" and "oops" in agent.show(receipt.candidate)


def test_the_tool_build_shows_the_compilers_findings_for_a_bounded_number_of_turns(agent):
    receipt, outcomes = agent.tell(agent.ask(1)[0].id, reply(agent.show() + "a = 0\n", tool="build")), []
    assert "255 registers" in receipt.next.message
    while receipt.next:
        outcomes.append(receipt.outcome)
        receipt = agent.tell(receipt.next.id, reply(agent.show() + f"a = {len(outcomes)}\n", tool="Build"))
    assert (outcomes, receipt.outcome) == (["built", "built"], "pending")


@pytest.mark.parametrize(("tool", "comes_back"), [(None, False), ("check", True), ("profile", True)])
def test_the_timing_of_a_slower_kernel_comes_back_only_if_a_tool_asked_for_it(
    agent, simulation, tool, comes_back
):
    simulation.world.true_us = lambda source: 125 if "a = 1" in source else 109
    agent.tell(agent.ask(1)[0].id, reply(agent.show() + "a = 1\n", tool=tool))
    history = simulation.run(Path("campaign")).history
    assert ("refine" in [question.mutator for question in agent.ask(3)]) == comes_back
    assert len(history.diagnoses) == 1 + (tool == "profile")


def test_an_error_that_recurs_becomes_a_lesson_which_another_campaign_inherits(agent, tmp_path):
    for question in agent.ask(2):
        assert "keep running into" not in question.prompt
        agent.tell(question.id, reply(agent.show() + f"oops = '{question.id}{question.id[:5]}'\n"))
    lesson = '- 2 times: error: identifier "oops" is undefined'
    assert lesson in agent.ask(3)[-1].prompt
    heir = Simulation(tmp_path / "heir", DesignWorld())
    heir.run(problem="rmsnorm", start_from=agent.folder, replies=1)
    assert lesson in heir.calls[0][2]


def test_a_conversation_with_drafts_replays(agent, simulation, tmp_path):
    built = agent.tell(
        agent.ask(1)[0].id, reply(set_value("BLOCK", 3, agent.show()) + "a = 0\n", tool="build")
    )
    told = agent.tell(built.next.id, "<<<<<<< SEARCH\na = 0\n=======\na = 1\n>>>>>>> REPLACE\n")
    again = Simulation(tmp_path / "again", simulation.world)
    again.run({"llm": {"tape": {"provider": "replay", "campaign": str(agent.folder)}}})
    assert again.campaign.show(told.candidate) == agent.show(told.candidate)


def test_each_turn_goes_to_the_model_that_began_its_conversation(tmp_path):
    simulation = Simulation(tmp_path, DesignWorld())
    models = {name: {**MODEL, "model": name} for name in "ab"}
    history = simulation.run({"llm": models, "islands": [{"llm": ["a", "b"]}]}, replies=80).history
    turns = [prompt for prompt in history.prompts.values() if prompt.continues]
    assert {history.plans[turn.attempt].mutator for turn in turns} == {"repair", "refine"}
    assert {turn.llm for turn in turns} == {"a", "b"}
    assert all(turn.llm == history.replies[turn.continues].llm for turn in turns)
    assert max(plan.turn for plan in history.plans.values()) <= 3


def test_a_users_own_repair_prompt_stands_alone(simulation):
    Path("mine.md").write_text('{% include "parts/parent.md" %}Mend: {{ failure.reason }}')
    simulation.run({"mutators": {"edit": {}, "repair": {"prompt": "mine.md"}}}, replies=40)
    repairs = [prompt for *_, prompt in simulation.calls if "Mend: " in prompt]
    assert repairs and all(last_message(prompt) == prompt for prompt in repairs)


def test_a_prompt_shows_designs_dead_ends_of_earlier_elites_work_in_flight_and_tuning(tmp_path):
    simulation = Simulation(tmp_path, DesignWorld())
    simulation.run(replies=60)
    prompts = [prompt for *_, prompt in simulation.calls[30:] if last_message(prompt) == prompt]
    assert all(len(re.findall(r"µs.*, changes tried: .*<design \d+>", prompt)) >= 3 for prompt in prompts)
    for shown in (
        r"Changes to other kernels.*\n(- .*\n)*- .* Result: 0\.\d+ times",
        "at work on these",
        "The tuner tried",
    ):
        assert any(re.search(shown, prompt) for prompt in prompts)
    assert History.found_in(simulation.campaign.folder).best().plan.mutator != "seed"


def test_a_crossover_shows_its_mate_and_no_pair_is_crossed_twice(tmp_path):
    simulation = Simulation(tmp_path, DesignWorld())
    simulation.run({"islands": [{"name": "only"}]}, replies=100)
    crossovers = simulation.campaign.log(mutator="crossover")
    assert len({frozenset(entry.parents) for entry in crossovers}) == len(crossovers) > 1
    mate = simulation.campaign.show(crossovers[0].parents[1])
    assert mate in simulation.campaign.attempt(crossovers[0].id).prompt.partition("# Another kernel")[2]


def test_attempts_in_flight_on_one_kernel_get_different_briefs(simulation):
    island = {"name": "only", "designs": 0, "tags": ["loops", "fusion"]}
    simulation.run(EXTERNAL | {"islands": [island], "mutators": {"ideate": {}, "edit": {"weight": 99}}})
    simulation.campaign.ask(7)
    briefs = [entry.idea for entry in simulation.campaign.log(mutator="edit")]
    assert len(set(briefs)) == len(briefs) == 7
    assert {brief.split()[-1] for brief in briefs[1:3]} == {"loops.", "fusion."}


def test_a_repair_sees_why_the_other_designs_failed(tmp_path):
    simulation = Simulation(tmp_path, DesignWorld(0), seedless=True)
    simulation.run(EXTERNAL | {"islands": [{"name": "only"}]})
    campaign, broken = simulation.campaign, set_value("BUG", 1, simulation.world.seed_kernel)
    for number, question in enumerate(campaign.ask(2)):
        campaign.tell(question.id, reply(f"{broken}design = {number}\n", idea=f"Design {number}."))
    simulation.run(EXTERNAL | {"islands": [{"name": "only"}]})
    _, repair = campaign.ask(2)
    assert repair.mutator == "repair" and "do something else" not in repair.message
    assert all(f"Design {number}. Result: rejected" in repair.message for number in (0, 1))
