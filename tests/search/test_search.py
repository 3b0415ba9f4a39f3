"""The search, on a simulated landscape with noise and failures. Each run is the same every time."""

import re
from itertools import pairwise
from statistics import fmean, geometric_mean

import pytest
from simulation import MODEL, USEFUL, Simulation, World
from simulation.designs import DesignWorld
from simulation.experiments import ONE_ISLAND, crosses_valley, foreign_parents, speedup, useful_share
from simulation.world import last_message, value_of

from evolve.core.records import Attempt, Plan
from evolve.population import TAGS
from evolve.store import Store


def over_seeds(folder, count, experiment, *arguments, **options):
    return [experiment(folder / str(seed), seed, *arguments, **options) for seed in range(count)]


def only(strategy, **settings):
    return {"islands": [{"name": "only", "strategy": strategy}], **settings}


def prompts(simulation):
    return [prompt for _, _, prompt in simulation.calls]


def plans_with_count_in_flight(simulation):
    in_flight = set()
    with Store.open(simulation.campaign.folder) as store:
        for _, record in store.read():
            if isinstance(record, Plan) and record.mutator not in ("seed", "tune"):
                yield record, len(in_flight)
                in_flight.add(record.id)
            elif isinstance(record, Attempt):
                in_flight.discard(record.id)


@pytest.mark.parametrize("mutators", [{"edit": {}}, {"edit": {"weight": 6}, "ideate": {}}])
def test_useful_tags_come_to_be_preferred(tmp_path, mutators):
    assert fmean(over_seeds(tmp_path, 3, useful_share, mutators)) > 2 * len(USEFUL) / len(TAGS)


def test_follow_ups_find_an_idea_that_is_faster_only_after_a_slower_step(tmp_path):
    stalling = {"patience": 4, "restart": 0}  # follow-ups come only in a stall
    assert sum(over_seeds(tmp_path / "with", 5, crosses_valley, **stalling)) >= 4
    assert sum(over_seeds(tmp_path / "without", 5, crosses_valley, follow_ups=0, **stalling)) <= 1


def test_islands_stay_apart_without_migration(tmp_path):
    assert foreign_parents(tmp_path / "none", 0, "none") == 0 < foreign_parents(tmp_path / "ring", 0, "ring")


def test_without_migration_no_prompt_shows_another_islands_win(simulation):
    ending = simulation.run({"migration": {"topology": "none"}}, replies=100)
    with Store.open(simulation.campaign.folder) as store:
        shown = {
            (ending.history.plans[prompt.attempt].island, idea)
            for prompt in ending.history.prompts.values()
            for idea in re.findall(r"times faster: (.*)", store.text(prompt.text))
        }
    assert shown
    assert shown <= {(trial.plan.island, trial.idea.text) for trial in ending.idea_stats.trials if trial.won}


@pytest.mark.parametrize(("in_flight", "share"), [(4, 0.9), (16, 0.55)])
def test_150_replies_reach_much_of_the_optimum_though_attempts_in_flight_cannot_build_on_each_other(
    tmp_path, in_flight, share
):
    optimum = geometric_mean(World(seed).best_speedup() for seed in range(5))
    assert geometric_mean(over_seeds(tmp_path, 5, speedup, in_flight, 150)) > share * optimum


def test_a_stall_brings_new_designs_and_then_a_restart_from_another_one_with_other_tags(tmp_path):
    simulation = Simulation(tmp_path, world := DesignWorld())
    world.true_us = lambda source: 100 + 10 * (value_of("DESIGN", source) != 0)
    world.measured = lambda time_us: time_us
    island = {"name": "only", "tags": ["loops", "fusion"], "designs": 1, "patience": 8, "restart": 20}
    history = simulation.run(
        {"llm": {"main": {**MODEL, "concurrency": 1}}, "islands": [island]}, replies=45
    ).history
    ideation = [prompt for prompt in prompts(simulation) if "JSON list" in prompt]
    assert ["has stalled" in prompt for prompt in ideation[:2]] == [False, True]
    mutators = [plan.mutator for plan, _ in plans_with_count_in_flight(simulation)]
    assert "rewrite" not in mutators[1:8] and "rewrite" in mutators[8:]
    restart = history.restarts[0]
    assert value_of("DESIGN", simulation.campaign.show(restart.candidate)) != 0
    assert len(set(restart.tags) - {"loops", "fusion"}) == 3
    records = list(simulation.campaign.records())
    after = records[next(number for number, record in enumerate(records) if record["kind"] == "Restart") :]
    edit = next(record for record in after if record["kind"] == "Plan" and record["mutator"] == "edit")
    assert value_of("DESIGN", simulation.campaign.show(edit["parents"][0])) != 0


def test_climb_makes_one_change_at_a_time_and_keeps_only_gains(simulation):
    history = simulation.run(only("climb", mutators={"edit": {}}), evals=40).history
    elite = history.seeds[0].id
    for plan, in_flight in plans_with_count_in_flight(simulation):
        assert (plan.parents, in_flight) == ((elite,), 0)
        if history.attempts[plan.id].outcome == "improved":
            elite = history.attempts[plan.id].candidate
    assert elite == history.best().id != history.seeds[0].id


def test_sample_always_starts_from_the_seed(simulation):
    history = simulation.run(only("sample", mutators={"rewrite": {}, "crossover": {}}), evals=30).history
    assert {plan.parents for plan, _ in plans_with_count_in_flight(simulation)} == {(history.seeds[0].id,)}
    assert not any("made other kernels faster" in prompt for prompt in prompts(simulation))


@pytest.mark.parametrize("ideas_from", [{"ideate": {"branches": 2}}, {}], ids=["ideate", "playbook"])
def test_rounds_finish_all_branches_before_the_best_starts_the_next(simulation, ideas_from):
    history = simulation.run(only("rounds", mutators={"edit": {}, **ideas_from}), replies=42).history
    edits = [pair for pair in plans_with_count_in_flight(simulation) if pair[0].mutator == "edit"]
    rounds = [edits[start : start + 6] for start in range(0, len(edits), 6)]
    assert all(branches[0][1] == 0 and branches[1][1] == 1 for branches in rounds)
    assert all(len({plan.parents for plan, _ in branches}) == 1 for branches in rounds)
    times = [history.time_us(branches[0][0].parents[0]) for branches in rounds]
    assert all(later <= earlier for earlier, later in pairwise(times))
    assert times[-1] < times[0]


@pytest.mark.parametrize(
    ("skills", "prices", "favourite"), [((0.75, 0.75), (1, 10), "a"), ((0.02, 0.9), (1, 2), "b")]
)
def test_models_share_an_island_by_gain_for_the_dollar(simulation, skills, prices, favourite):
    simulation.world.skill = dict(zip("ab", skills, strict=True))
    models = {
        name: {**MODEL, "model": name, "price": {"input": price, "output": price}}
        for name, price in zip("ab", prices, strict=True)
    }
    simulation.run({"llm": models, "islands": [{"llm": ["a", "b"]}], "mutators": {"edit": {}}}, replies=100)
    asked = [model for _, model, _ in simulation.calls]
    assert 65 < asked.count(favourite) < 100


def test_prompts_start_alike_show_siblings_and_three_wins_at_most_and_do_not_grow(simulation):
    (simulation.folder / "team.md").write_text("Our rows are never empty.")
    history = simulation.run({"notes": ["team.md"], **ONE_ISLAND}, replies=450).history
    [stable] = {prompt.stable for prompt in history.prompts.values() if not prompt.continues}
    sent = [prompt for prompt in prompts(simulation) if last_message(prompt) == prompt]
    [start] = {prompt[:stable] for prompt in sent}
    assert "a simulated GPU" in start
    assert start.rstrip().endswith("Our rows are never empty.")
    assert max(prompt.count("````diff") for prompt in sent) == 3
    assert any(re.search(r"Result: [\d.]+ times the speed", prompt) for prompt in sent)
    assert any("Result: rejected (smoke" in prompt for prompt in sent)
    lengths = [len(re.sub("TRICKS = .*", "", prompt)) for prompt in sent]  # the kernel itself does grow
    # Every part has a fixed size, but some appear only after a stall.
    assert max(lengths[-100:]) < 1.1 * max(lengths[:-150])


def test_no_kernel_is_judged_twice(simulation):
    simulation.run({"llm": {"main": {**MODEL, "concurrency": 1}}, **ONE_ISLAND}, evals=150)
    assert simulation.campaign.status().outcomes["duplicate"] > 0
    assert len(set(simulation.judged)) == 150


def test_ideas_lists_what_each_tag_idea_and_model_gained_and_cost(simulation):
    history = simulation.run({"mutators": {"edit": {}, "repair": {}}, **ONE_ISLAND}, replies=80).history
    scores = simulation.campaign.ideas()
    [model] = scores.models
    assert model.trials == sum(plan.mutator == "edit" and not plan.follows for plan in history.plans.values())
    assert model.trials == sum(idea.trials for idea in scores.ideas)
    assert model.usd == pytest.approx(history.usd)
    assert scores.tags[0].name in USEFUL
    assert 0 < scores.tags[0].wins < scores.tags[0].trials
    assert 1.03 < scores.tags[0].gain < 1.2


def test_a_new_campaign_starts_from_an_old_ones_elites_and_statistics(simulation, tmp_path):
    settings = {"mutators": {"edit": {}}, **ONE_ISLAND}
    simulation.run(settings, replies=150)
    heir, stranger = Simulation(tmp_path / "heir", World()), Simulation(tmp_path / "stranger", World())
    heir.run(settings, start_from=simulation.campaign.folder, replies=12)
    ending = heir.run(settings, start_from=simulation.campaign.folder, replies=12)
    assert simulation.campaign.status().best.id in [seed.id for seed in ending.history.seeds]
    old = {tag.name: tag.trials for tag in simulation.campaign.ideas().tags}
    new = {tag.name: tag.trials for tag in heir.campaign.ideas().tags}
    assert 0 < sum(new.values()) - sum(old.values()) <= 2 * 12

    def useful(ending):
        return sum(not set(trial.tags).isdisjoint(USEFUL) for trial in ending.idea_stats.trials)

    assert useful(ending) > useful(stranger.run(settings, replies=12))
