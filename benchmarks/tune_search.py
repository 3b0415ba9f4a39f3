"""The tries that `tune` needs to come within 2% of the best setting, on the timings of tune_record.py."""

import csv
import math
import random
from collections import deque
from pathlib import Path
from statistics import fmean, geometric_mean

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

    def gain_from_a_good_guess(self, seed, tries):
        """Return the gain after some tries, from a start among the fastest fifth, and the worst try."""
        rng, ranked = random.Random(seed), sorted(self.times, key=self.times.get)
        start = rng.choice(ranked[: len(ranked) // 5])
        source, results = Knobs(self.source).set_to(start), {start: self.times[start]}
        for _ in range(tries):
            setting = Knobs(propose(source, results, lambda _: False, rng)[0]).setting
            results[setting] = self.times[setting]
        slowest = max(time_us for time_us in results.values() if time_us < math.inf)
        return self.times[start] / min(results.values()), slowest / self.times[start]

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
        for tries in (4, 12):
            gains, slowest = zip(
                *(table.gain_from_a_good_guess(seed, tries) for seed in range(100)), strict=True
            )
            print(
                f"  {tries} tries from a good guess gain {geometric_mean(gains):.3f}; "
                f"the slowest takes {geometric_mean(slowest):.2f} times as long as the guess"
            )
