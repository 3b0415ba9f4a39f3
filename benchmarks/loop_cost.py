"""The loop's own cost, with a real store, and a simulated model and judge that answer at once."""

import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from simulation import Simulation, World
from simulation.world import last_message

KERNEL = Path(__file__).with_name("textbook").joinpath("attention.py").read_text()
PADDING = "".join(f"    peak = tl.maximum(peak, total * {number})\n" for number in range(28))
PROSE = "The loads of this loop wait for each other, so I start the next one before the product. " * 6


class Endless(World):
    """Files of 3 KB, mostly one Triton kernel. Every edit is new, a quarter fail, and a few win."""

    seed_kernel = "TILE = 1  # tune: 1, 2, 3, 4, 5, 6\n" + KERNEL.replace(
        "    tl.store(", f"    VERSION = 0\n{PADDING}    tl.store("
    )

    def true_us(self, source):
        if " VERSION = 0\n" in source:
            return 100
        self.judged = getattr(self, "judged", 0) + 1
        return None if self.rng.random() < 0.25 else self.rng.uniform(1, 1.5) * 100 * self.judged**-0.1

    def reply(self, prompt, model):
        if "JSON list" in last_message(prompt):
            ideas = (f"{PROSE[:170]} ({self.rng.random()})" for _ in range(3))
            return json.dumps(
                [
                    {"idea": idea, "tags": self.rng.sample(["loops", "fusion", "occupancy"], 2)}
                    for idea in ideas
                ]
            )
        current = prompt.rpartition("# The current kernel")[2]
        line = re.search(r"^    VERSION = \d+$", current, re.MULTILINE)[0]
        version = self.rng.getrandbits(48)
        return f"{PROSE}\n<<<<<<< SEARCH\n{line}\n=======\n    VERSION = {version}\n>>>>>>> REPLACE\n"


class Forgetful(list):
    """The simulation's own notes would count against the loop's memory."""

    def append(self, item):
        pass


def simulation_in(folder):
    simulation = Simulation(folder, Endless(), reply_seconds=0, judge_seconds=0)
    simulation.calls = simulation.judged = Forgetful()
    return simulation


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def grow(folder, total):
    """Each row covers the candidates since the one before."""
    simulation, marks = (
        simulation_in(folder),
        [mark for mark in (500, 1500, 10_000, 50_000, 90_000) if mark < total],
    )
    evaluate, count, rows = simulation.evaluate, 0, [(0, 0, 0)]

    def note():
        size = (simulation.campaign.folder / "campaign.db").stat().st_size
        rows.append((count, time.process_time(), size))
        (count0, cpu0, size0), (_, cpu, _) = rows[-2:]
        milliseconds, kilobytes = (
            1000 * (cpu - cpu0) / (count - count0),
            (size - size0) / (count - count0) / 1000,
        )
        each = f"{milliseconds:.2f} ms of CPU and {kilobytes:.2f} KB each"
        print(f"candidates {count0:>7,} to {count:>7,}: {each}; peak {peak_megabytes():.0f} MB", flush=True)

    async def counting(source, *others):
        nonlocal count
        count += 1
        if count in marks:
            note()
        return await evaluate(source, *others)

    simulation.evaluate = counting
    ending = simulation.run(evals=total)
    note()
    print(f"{len(Endless.seed_kernel):,} bytes in a kernel; {len(ending.history.replies):,} replies")


def resume(folder, total, began):
    simulation = simulation_in(folder)
    evaluate = simulation.evaluate

    async def first(source, *others):
        print(f"a new process has a new candidate after {time.monotonic() - began:.1f} s")
        return await evaluate(source, *others)

    simulation.evaluate = first
    simulation.run(evals=total + 1)


if __name__ == "__main__":
    total = int(sys.argv[1]) if sys.argv[1:] else 100_000
    if sys.argv[2:]:
        resume(sys.argv[2], total, began=float(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            grow(folder, total)
            for done in range(total, total + 5):
                subprocess.run(
                    [sys.executable, __file__, str(done), folder, str(time.monotonic())], check=True
                )
