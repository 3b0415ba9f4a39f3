"""The tries that `tune` needs to come within 2% of the best setting, on the timings of tune_record.py."""

import csv
import random
from collections import deque
from pathlib import Path
from statistics import fmean

from evolve.core.knobs import Knobs
from evolve.mutators.tuning.search import propose

KERNELS = Path(__file__).with_name("tuning")
SEEDS = range(20)


class Table:
    def __init__(self, kernel):
        self.source = (KERNELS / f"{kernel}.py").read_text()
        _, *rows = csv.reader((KERNELS / f"{kernel}.csv").read_text().splitlines())
        self.times = {tuple(setting): float(time_us or "inf") for *setting, time_us in rows}
        self.goal = 1.02 * min(self.times.values())
        self.start = Knobs(self.source).setting

    def tries_to_tune(self, seed, in_flight=1):
        rng, results, waiting = random.Random(seed), {self.start: self.times[self.start]}, deque()
        for tries in range(1, len(self.times)):
            while len(waiting) < in_flight and (made := propose(self.source, results, lambda _: False, rng)):
                waiting.append(Knobs(made[0]).setting)
                results[waiting[-1]] = None
            setting = waiting.popleft()
            results[setting] = self.times[setting]
            if results[setting] <= self.goal:
                return tries
        raise AssertionError("tune left a setting out")

    def tries_at_random(self, seed):
        """It never repeats a setting either."""
        order = random.Random(seed).sample(
            [one for one in self.times if one != self.start], len(self.times) - 1
        )
        return next(tries for tries, setting in enumerate(order, 1) if self.times[setting] <= self.goal)

    def expected_random_tries(self):
        return len(self.times) / (1 + sum(time_us <= self.goal for time_us in self.times.values()))


if __name__ == "__main__":
    print(f"mean tries over {len(SEEDS)} seeds")
    for path in sorted(KERNELS.glob("*.csv")):
        table = Table(path.stem)
        print(
            f"{path.stem}, {len(table.times)} settings: "
            f"random {fmean(map(table.tries_at_random, SEEDS)):.0f} "
            f"(expected {table.expected_random_tries():.0f}), "
            f"tune {fmean(map(table.tries_to_tune, SEEDS)):.0f}, "
            f"with 12 in flight {fmean(table.tries_to_tune(seed, 12) for seed in SEEDS):.0f}"
        )
