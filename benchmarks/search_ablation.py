"""Takes each mechanism out of the default search, at equal replies, on the simulated landscape of designs.

usage: search_ablation.py [SEEDS [REPLIES,... [VARIANT]...]]

It is a simulation. It shows which mechanisms help under that landscape's assumptions, and no real gain.
"""

import logging
import math
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from statistics import fmean, stdev
from unittest.mock import patch

from simulation import MODEL, Simulation
from simulation.designs import DesignWorld

from evolve.config import Settings
from evolve.population.ideas.idea_queue import IdeaQueue

REPLIES = tuple(map(int, sys.argv[2].split(","))) if sys.argv[2:] else (12, 50, 150)
DEFAULTS = Settings()


def without(*names):
    kept = {
        name: {"weight": mutator.weight} for name, mutator in DEFAULTS.mutators.items() if name not in names
    }
    return {"mutators": kept}


def islands(count=2, **changes):
    return {"islands": [{"name": one.name, "tags": one.tags, **changes} for one in DEFAULTS.islands[:count]]}


def disabled(method):
    return {"patch": lambda: patch.object(IdeaQueue, method, return_value=None)}


VARIANTS = {
    "default": {},
    **{
        f"no {name}": without(name) for name in ("refine", "repair", "ideate", "rewrite", "crossover", "tune")
    },
    "no opening designs": islands(designs=0),
    "selection: rank": islands(selection="rank"),
    "no stall": islands(patience=1000, restart=0),
    "no follow-ups": islands(follow_ups=0),
    "no restarts": islands(restart=0),
    "no carrying over": disabled("next_carry_over"),
    "stale ideas kept": disabled("drop_proposed_ideas"),
    "digest unread": {"world": {"reads_digest": False}},
    "one island": islands(1, designs=4),
    "migration every 10": {"migration": {"every": 10}},
    "no migration": {"migration": {"topology": "none"}},
    "one request at a time": {"llm": {"main": {**MODEL, "concurrency": 1}}},
    "climb": islands(1, strategy="climb"),
    "climb from a design": islands(1, strategy="climb") | {"seedless": True},
}


def log_speedups(variant, seed):
    """Return the logarithm of the best kernel's true speed-up over the seed, after each number of replies."""
    logging.getLogger("evolve").setLevel(logging.ERROR)
    settings = dict(VARIANTS[variant], seed=seed)
    world, seedless = DesignWorld(seed, **settings.pop("world", {})), settings.pop("seedless", False)
    with tempfile.TemporaryDirectory() as folder, settings.pop("patch", nullcontext)():
        simulation, found = Simulation(folder, world, seedless=seedless), []
        for replies in REPLIES:
            simulation.run(settings, replies=replies)
            found.append(
                math.log(world.true_us(world.seed_kernel) / world.true_us(simulation.campaign.show()))
            )
    return found


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 50)
    print(
        f"a simulation, {len(seeds)} seeds; after {REPLIES} replies: the speed-up (over the default's ± 95%)"
    )
    with ProcessPoolExecutor() as pool:
        for variant in ["default", *(sys.argv[3:] or list(VARIANTS)[1:])]:
            columns = list(zip(*pool.map(log_speedups, [variant] * len(seeds), seeds), strict=True))
            if variant == "default":
                defaults = columns
            cells = []
            for ours, theirs in zip(columns, defaults, strict=True):
                gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
                margin = 2 * stdev(gaps) / math.sqrt(len(gaps))
                cells.append(
                    f"{math.exp(fmean(ours)):.2f} ({math.exp(fmean(gaps)) - 1:+4.0%} ± {margin:3.0%})"
                )
            print(f"{variant:<22}{'   '.join(cells)}", flush=True)
