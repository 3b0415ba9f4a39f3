"""The search on a simulated landscape, over 20 seeds. It shows that the mechanisms work, and no real gain."""

import logging
import tempfile
from statistics import fmean, geometric_mean

from simulation import USEFUL
from simulation.experiments import ONE_ISLAND, crosses_valley, foreign_parents, speedup, useful_share

from evolve.population import TAGS


def over_seeds(experiment, *arguments, **options):
    """Return an experiment's result for each seed."""
    with tempfile.TemporaryDirectory() as folder:
        return [experiment(f"{folder}/{seed}", seed, *arguments, **options) for seed in range(20)]


logging.getLogger("evolve").setLevel(logging.ERROR)
print(f"a simulation; {len(USEFUL)} of {len(TAGS)} tags are useful")
for name, mutators in (("the playbook", {"edit": {}}), ("ideate", {"edit": {"weight": 6}, "ideate": {}})):
    print(f"later ideas from {name} with a useful tag: {fmean(over_seeds(useful_share, mutators)):.0%}")
for island in ({}, {"follow_ups": 0}, {"strategy": "climb"}):
    print(f"crossed the slower step, with {island}: {sum(over_seeds(crosses_valley, **island))} of 20")
for topology in ("none", "ring"):
    print(f"foreign parents, with {topology}: {sum(over_seeds(foreign_parents, topology))}")
for replies in (80, 160):
    one, many = (geometric_mean(over_seeds(speedup, in_flight, replies)) for in_flight in (1, 16))
    print(f"speed-up after {replies} replies: {one:.2f} with one in flight, {many:.2f} with 16")
for strategy in ("evolve", "rounds", "climb", "sample"):
    islands = [{**ONE_ISLAND["islands"][0], "strategy": strategy}]
    print(f"{strategy}, 80 replies: {geometric_mean(over_seeds(speedup, 4, 80, islands=islands)):.2f}")
