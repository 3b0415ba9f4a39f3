"""The islands, fed made-up records."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from evolve.config import validate
from evolve.core.events import EventBus
from evolve.core.outcomes import Outcome
from evolve.core.records import (
    Attempt,
    Bench,
    Candidate,
    Evaluation,
    Idea,
    Inspection,
    Migration,
    Plan,
    Reply,
    Shape,
    Timing,
    Verdict,
)
from evolve.population import Population
from evolve.utils.plugins import Plugins

pytestmark = pytest.mark.quick

BENCH = Bench("bench", "cuda", "GPU", {}, "strict", (), 1.0)


class World:
    def __init__(self, islands=({"name": "a"},), bench=BENCH, **settings):
        self.population = Population(validate({"islands": islands, **settings}, ""), bench, Plugins())
        self.islands = self.population.islands
        self.rng = random.Random(0)
        self.add("seed", 100, island=None, tags=())

    def observe(self, record):
        EventBus(self.population.idea_stats, self.population)([(0, record)])

    def add(
        self,
        name,
        time_us,
        island="a",
        tags=("tag",),
        confirmed=True,
        structure=None,
        bench="bench",
        parent="seed",
    ):
        """With no parent, it begins a design."""
        plan = Plan(name, island, "edit", (parent,) if island and parent else (), Idea(name, tags))
        self.observe(Candidate(name, plan, "", "triton", structure or name, tunable=True))
        self.observe(
            Evaluation(name, bench, Verdict(True, time_us=time_us, speedup=1 / time_us, confirmed=confirmed))
        )

    def members(self, island="a"):
        return [member.id for member in self.islands[island].members]

    def start(self):
        plan = self.islands["a"].plan(self.rng) or self.islands["a"].tuning_quota.plan(self.rng)
        self.observe(plan := replace(plan, id=str(self.rng.random())))
        return plan


def test_an_island_with_a_back_end_of_its_own_takes_no_other_and_translates():
    world = World([{"name": "a"}, {"name": "b", "backend": "cuda"}], migration={"every": 1})
    world.add("elite", 50)
    assert world.members("b") == world.population.migrations_due() == []
    assert world.islands["b"].plan(world.rng).mutator == "translate"


def test_a_kernel_that_the_sanitizer_faults_leaves_its_island():
    world = World()
    world.add("elite", 50)
    world.observe(Inspection("elite", "bench", fault="Invalid read"))
    assert world.members() == ["seed"]


def test_weights_share_out_the_attempts():
    world = World(mutators={"edit": {"weight": 5}, "mine": {"weight": 3, "prompt": "mine.md"}})
    assert Counter(world.start().mutator for _ in range(80)) == {"edit": 50, "mine": 30}


def test_a_full_island_keeps_its_elite_and_the_sole_owner_of_a_tag():
    world = World([{"name": "a", "size": 3}])
    world.add("odd", 90, tags=("rare",))
    world.add("elite", 50)
    for time_us in (40, 41, 42):
        world.add(f"lucky{time_us}", time_us, confirmed=False)
    assert world.members() == ["lucky40", "elite", "odd"]
    assert world.islands["a"].members.elite.id == "elite"


def test_one_structure_cannot_fill_an_island():
    world = World()
    for time_us in range(1, 30):
        world.add(f"tuned{time_us}", time_us, structure="same")
    assert world.members() == ["tuned1", "tuned2", "tuned3", "seed"]


def test_times_from_another_bench_admit_nobody():
    world = World()
    world.add("elsewhere", 1, bench="other")
    assert world.members() == ["seed"]


@pytest.mark.parametrize(
    ("selection", "least", "most"),
    [("best", 1, 1), ("tournament", 0.8, 0.95), ("rank", 0.6, 0.75), ("random", 0.4, 0.6)],
)
def test_selectors_favour_the_faster_parent_by_their_own_measure(selection, least, most):
    world = World([{"name": "a", "selection": selection}], mutators={"edit": {}})
    world.add("fast", 10)
    assert least <= sum(world.start().parents == ("fast",) for _ in range(400)) / 400 <= most


def test_a_new_structure_is_tuned_before_it_is_written_off():
    world = World([{"name": "a", "selection": "best"}], mutators={"tune": {}})
    world.add("slower", 120)
    world.add("hopeless", 900)
    assert Counter(world.start().parents[0] for _ in range(20)) == {"seed": 16, "slower": 4}


def test_each_idea_is_implemented_in_its_branches_before_more_are_asked_for():
    world = World(mutators={"ideate": {"branches": 2}, "edit": {}})
    ideas = (Idea("One."), Idea("Two."))
    world.observe(Attempt(world.start().id, Outcome.IDEAS, ideas=ideas))
    assert [world.start().idea for _ in range(4)] == [*ideas, *ideas]
    assert world.start().mutator == "ideate"


def test_a_mutator_that_joins_an_old_campaign_does_not_take_every_attempt():
    world = World(mutators={"edit": {}, "mine": {"prompt": "mine.md"}})
    for number in range(1000):
        world.observe(Plan(str(number), "a", "edit", ("seed",), Idea("An idea.")))
    assert 35 <= Counter(world.start().mutator for _ in range(100))["edit"] <= 50


def test_playbook_ideas_follow_the_islands_tags():
    world = World([{"name": "a", "tags": ["occupancy"]}], mutators={"edit": {}})
    assert all("occupancy" in world.start().idea.tags for _ in range(10))


def test_repair_gives_up_after_its_tries():
    world = World(mutators={"edit": {}, "repair": {"tries": 2, "weight": 100}})
    mutators = []
    for _ in range(4):
        mutators.append((plan := world.start()).mutator)
        world.observe(Attempt(plan.id, Outcome.UNUSABLE, "No."))
    assert mutators == ["edit", "repair", "repair", "edit"]


@pytest.mark.parametrize(
    ("stored_fault", "mutator"),
    [("the reply was cut off at the token limit", "repair"), ("the reply was blocked", "edit")],
)
def test_a_stored_reply_that_was_cut_off_is_repaired_and_a_blocked_one_is_not(stored_fault, mutator):
    world = World(mutators={"edit": {}, "repair": {"weight": 100}})
    plan = world.start()
    world.observe(Reply(plan.id, "", "model", stored_fault))
    world.observe(Attempt(plan.id, Outcome.UNUSABLE, stored_fault))
    assert world.start().mutator == mutator


@pytest.mark.parametrize(("topology", "destinations"), [("ring", "b"), ("full", "bc"), ("none", "")])
def test_confirmed_elites_migrate_by_reference_and_stay_at_home(topology, destinations):
    world = World([{"name": name} for name in "abc"], migration={"every": 2, "topology": topology})
    world.add("elite", 50)
    assert world.population.migrations_due() == []
    world.add("lucky", 40, confirmed=False)
    due = world.population.migrations_due()
    assert due == [Migration("elite", "a", name) for name in destinations]
    for migration in due:
        world.observe(migration)
    assert [name for name in "abc" if "elite" in world.members(name)] == ["a", *destinations]
    assert world.population.migrations_due() == []


def finish(world, name, time_us, tags):
    """An edit of the seed, from its plan to its end."""
    plan = Plan(name, "a", "edit", ("seed",), Idea(name, tags))
    world.observe(plan)
    world.observe(Candidate(name, plan, "", "triton", name, tunable=False))
    world.observe(
        Evaluation(name, "bench", Verdict(True, time_us=time_us, speedup=1 / time_us, confirmed=True))
    )
    world.observe(Attempt(name, Outcome.IMPROVED, candidate=name))


@pytest.mark.parametrize(
    ("tag", "time_us", "carried"), [("loops", 80, True), ("persistent", 42, True), ("persistent", 80, False)]
)
def test_a_win_is_carried_over_unless_it_is_a_design_that_lost_by_far(tag, time_us, carried):
    world = World(mutators={"edit": {}})
    finish(world, "other", time_us, (tag,))
    finish(world, "best", 40, ("occupancy",))
    assert (world.start().idea.text == "other") == carried


def test_wins_that_the_elite_lacks_are_carried_over_together_and_once():
    world = World(mutators={"edit": {}})
    for name, time_us in (("best", 40), ("second", 70), ("third", 80)):
        finish(world, name, time_us, ("loops",))
    first, following = world.start(), world.start()
    assert first.parents == ("best",) and first.idea.text.endswith("(1) second (2) third")
    assert "second" not in following.idea.text


def test_a_new_elite_outdates_proposed_ideas_but_its_tuning_does_not_and_a_users_stay():
    world = World(mutators={"ideate": {}, "edit": {}})
    for plan in (Plan("theirs", "a", "ideate", ("seed",)), Plan("mine", "a", "manual", added=True)):
        world.observe(plan)
        world.observe(Attempt(plan.id, Outcome.IDEAS, ideas=(Idea(plan.id),)))

    def waiting():
        return [branch.idea.text for branch in world.islands["a"].idea_queue.branches]

    world.add("tuned", 90, structure="seed")
    assert waiting() == ["theirs", "mine"]
    world.add("changed", 80)
    assert waiting() == ["mine"]


def test_islands_open_with_different_designs_in_both_languages():
    world = World([{"name": "a", "designs": 3}])
    plans = [world.start() for _ in range(3)]
    assert {plan.mutator for plan in plans} == {"rewrite"}
    first, second, third = (plan.idea.text for plan in plans)
    assert (first.endswith("in Triton."), second.endswith("in CUDA."), "differently" in third) == (True,) * 3


def test_greedy_selection_gives_a_close_design_a_try_and_the_best_the_rest():
    world = World(mutators={"edit": {}})
    for name, time_us in (("best", 50), ("close", 55), ("far", 80)):
        world.add(name, time_us, parent=None)
    assert Counter(world.start().parents[0] for _ in range(20)) == {"best": 18, "close": 2}


@pytest.mark.parametrize(("gain", "least", "most"), [(1.0, 10, 16), (1.1, 100, 200)])
def test_tuning_gets_a_share_by_what_it_gains(gain, least, most):
    quota = World(mutators={"edit": {}, "tune": {}}).islands["a"].tuning_quota
    tries = 0
    for _ in range(40):
        quota.earn()
        while quota.has_credit:
            quota.started(Plan("", "a", "tune"), None)
            quota.judged(gain if tries % 2 else 1)
            tries += 1
    assert least <= tries <= most


@pytest.mark.parametrize(("time_us", "is_stalled"), [(20, False), (10.2, True), (8, False)])
def test_an_island_turns_to_new_designs_near_a_floor_unless_that_was_beaten(time_us, is_stalled):
    bench = replace(BENCH, shapes=(Shape("default", "", 1, 100.0, 1, 0, 5.0, cold_read_us=10.0),))
    world = World([{"name": "a", "designs": 0}], bench, mutators={"edit": {}, "rewrite": {}})
    world.observe(Candidate("best", Plan("best", "a", "edit", ("seed",)), "", "triton", "best", False))
    timings = (Timing("default", time_us, time_us, time_us, 0, 1),)
    world.observe(
        Evaluation("best", "bench", Verdict(True, time_us=time_us, timings=timings, confirmed=True))
    )
    assert ("rewrite" in {world.start().mutator for _ in range(4)}) == is_stalled
