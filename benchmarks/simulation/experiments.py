"""Questions about the search. Each function runs one simulated campaign."""

from simulation.running import MODEL, Simulation
from simulation.world import USEFUL, VALLEY, World, tricks_of

ONE_ISLAND = {"islands": [{"name": "only"}]}


def useful_share(folder, seed, mutators):
    """Of the later half of the ideas tried, the share with a useful tag."""
    simulation = Simulation(folder, World(seed))
    ending = simulation.run({"seed": seed, "mutators": mutators, **ONE_ISLAND}, replies=120)
    trials = ending.idea_stats.trials
    later = trials[len(trials) // 2 :]
    return sum(not set(trial.tags).isdisjoint(USEFUL) for trial in later) / len(later)


def crosses_valley(folder, seed, **island):
    simulation = Simulation(folder, World(seed, valley=True))
    simulation.run({"seed": seed, "islands": [{"name": "only", **island}]}, replies=240)
    return f"{VALLEY}/1" in tricks_of(simulation.campaign.show())


def foreign_parents(folder, seed, topology):
    """How many attempts had a parent that another island made."""
    ending = Simulation(folder, World(seed)).run(
        {"seed": seed, "migration": {"topology": topology}}, evals=120
    )
    plans, candidates = ending.history.plans.values(), ending.history.candidates
    return sum(
        any(candidates[one].plan.island not in (None, plan.island) for one in plan.parents) for plan in plans
    )


def speedup(folder, seed, in_flight, replies, **settings):
    """The winner's true speed over the seed's."""
    simulation = Simulation(folder, world := World(seed))
    simulation.run(
        {"seed": seed, "llm": {"main": {**MODEL, "concurrency": in_flight}}, **settings}, replies=replies
    )
    return world.true_us(world.seed_kernel) / world.true_us(simulation.campaign.show())
