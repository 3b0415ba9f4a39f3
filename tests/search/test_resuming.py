"""A simulated campaign goes on under other settings, on other hardware, or as a replay."""

from collections import Counter
from pathlib import Path

import pytest
from simulation import MODEL, Simulation, World

from evolve import UsageError
from evolve.campaign import RunRequest
from evolve.campaign.setup.launch import run_campaign

pytestmark = pytest.mark.quick

A, B, C = ({"name": name} for name in "abc")
BEFORE = {"islands": [A, B]}


def newer(simulation, settings, count=60):
    """The attempts that a further run makes."""
    before = simulation.campaign.status()
    simulation.run(settings, evals=before.evaluations + count)
    assert simulation.campaign.status().best.time_us <= before.best.time_us
    assert not {"pending", "waiting"} & set(simulation.campaign.status().outcomes)
    return simulation.campaign.log()[before.attempts :]


@pytest.fixture
def interrupted(simulation):
    """It was stopped with prompts unanswered."""

    def before_call(model):
        if len(simulation.calls) > 60:
            simulation.stop.set()
            raise ConnectionError

    simulation.before_call = before_call
    simulation.run(BEFORE)
    assert simulation.campaign.status().outcomes["waiting"]
    simulation.before_call = lambda model: None
    simulation.stop.clear()
    return simulation


@pytest.mark.parametrize("islands", [[B, A], [A, B, C], [B], [C]], ids=str)
def test_islands_may_be_reordered_added_or_removed(interrupted, islands):
    attempts = Counter(entry.island for entry in newer(interrupted, {"islands": islands}, 150))
    assert set(attempts) == {island["name"] for island in islands}
    assert min(attempts.values()) > 20


def test_the_prompts_of_a_model_that_was_removed_go_to_its_successor(interrupted):
    entries = newer(interrupted, {**BEFORE, "llm": {"new": {**MODEL, "model": "new"}}})
    assert {entry.model for entry in entries} == {"new", None}


def test_mutators_may_be_added_and_removed(interrupted):
    Path("mine.md").write_text('{% include "edit.md" %}')
    entries = newer(interrupted, {**BEFORE, "mutators": {"mine": {"prompt": "mine.md"}, "ideate": {}}})
    assert {entry.mutator for entry in entries} == {"mine", "ideate"}
    assert len({entry.template for entry in entries}) == 2


@pytest.mark.parametrize("strategy", ["rounds", "climb", "sample"])
def test_the_strategy_may_change(interrupted, strategy):
    assert len(newer(interrupted, {"islands": [{**A, "strategy": strategy}]}, 30)) >= 25


def test_a_prompt_that_was_asked_for_and_never_answered_holds_no_model_up(simulation):
    settings = {"islands": [{**A, "strategy": "climb"}]}
    simulation.run(settings, evals=5)
    assert len(simulation.campaign.ask(4)) == 1
    assert simulation.run(settings, evals=30).history.evaluations == 30


def test_on_other_hardware_each_islands_elites_are_measured_again_first(simulation, tmp_path):
    old = simulation.run({**BEFORE, "migration": {"topology": "none"}}, evals=80).history
    elites = old.elites(old.bench.key)
    moved = Simulation(tmp_path, world := World(), hardware="a slower GPU")
    world.measured = lambda time_us: 2 * time_us
    new = moved.run(BEFORE, evals=80).history
    assert {elite.plan.island for elite in elites} == {None, "a", "b"}
    assert len(moved.judged) == len(elites)
    assert not moved.calls
    assert new.time_us(new.best().id) == pytest.approx(2 * old.time_us(old.best().id), rel=0.04)


def test_a_campaign_that_was_killed_before_its_seeds_were_stored_gets_them(simulation, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("evolve.campaign.setup.launch._Launch._store_start", lambda *_: 1 / 0)
        simulation.run(evals=3)
    assert simulation.run(evals=3).history.seeds


def test_a_replay_judges_the_same_kernels_afresh_at_no_cost_and_resumes(simulation, tmp_path):
    old = simulation.run(evals=80).history
    again = Simulation(tmp_path / "again", World(), workers=4, hardware="another GPU")
    again.world.rng.seed(1)
    settings = {"llm": {"old": {"provider": "replay", "campaign": str(simulation.campaign.folder)}}}
    again.run({**settings, "mutators": {"edit": {}}}, evals=30)
    ending = again.run({**settings, "mutators": {"edit": {}}}, evals=1000)
    new = ending.history
    assert ending.reason == "the recording has been replayed"
    assert set(new.candidates) == set(old.candidates)
    assert (len(new.replies), new.usd, again.calls) == (len(old.replies), 0, [])
    assert new.time_us(old.best().id) != old.time_us(old.best().id)
    chains = (run.campaign.lineage(old.best().id) for run in (simulation, again))
    assert len({tuple((step.id, step.idea, step.model) for step in chain) for chain in chains}) == 1
    assert str(tmp_path).encode() not in (again.campaign.folder / "campaign.db").read_bytes()


def test_a_campaign_cannot_replay_itself(simulation):
    simulation.run(evals=2)
    with pytest.raises(UsageError, match="cannot start from or replay itself"):
        simulation.run({"llm": {"old": {"provider": "replay", "campaign": "campaign"}}})


def test_a_campaign_goes_on_from_its_folder_alone(simulation):
    simulation.run(evals=3)
    spec = RunRequest("campaign", limits={"evals": 6}).resolve()
    assert simulation.play(run_campaign(spec, simulation.stop, simulation.open)).history.evaluations == 6
    with pytest.raises(UsageError, match="use --from"):
        RunRequest("campaign", simulation.folder / "other").resolve()
