"""Seconds to judge one kernel, in a stream of distinct ones. Would-be elites are confirmed too."""

import sys
import time

from softmax_kernels import SEED, distinct, open_judge, side_by_side

from evolve.fitness import Incumbent, SeedBaseline

count = int(sys.argv[1]) if sys.argv[1:] else 100
opened = time.monotonic()
with open_judge() as judge:
    first = judge.evaluate(SEED)
    elites, seed = [Incumbent(SEED, first.time_us)], SeedBaseline(SEED, first.timings)

    def evaluate(source):
        verdict = judge.evaluate(source, min(elites, key=lambda elite: elite.time_us), seed)
        if verdict.confirmed:
            elites.append(Incumbent(source, verdict.time_us))
        return verdict

    began = time.monotonic()
    verdicts = side_by_side(judge, evaluate, distinct(count))
    seconds = time.monotonic() - began

correct = [verdict for verdict in verdicts if verdict.ok]
calls = [verdict.timings[0].calls for verdict in correct]
print(f"{judge.bench.hardware}, {judge.workers} workers; start and seed took {began - opened:.1f} s")
print(f"{len(correct)} of {count} correct, {sum(bool(verdict.kernels) for verdict in correct)} profiled")
print(f"at least {min(calls)} verified timed calls each; {len(elites) - 1} became the elite")
print(f"{seconds / count:.3f} s for each kernel")
