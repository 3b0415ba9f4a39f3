"""Plots a campaign's best time against its replies, and lists each new best. It needs matplotlib.

usage: long_campaign.py CAMPAIGN PICTURE
"""

import math
import sys
from pathlib import Path

from matplotlib import pyplot

from evolve.core.records import Candidate, Reply
from evolve.core.speedup import takes_lead
from evolve.store import History, Store

SLOWEST_SHOWN = 1.7  # times the best


def timed_kernels(folder):
    """Return each timed kernel with its verdict, after the number of replies at which it was written."""
    replies, kernels = 0, []
    with Store.open(folder) as store:
        history = History.of(store)
        for _, record in store.read():
            replies += isinstance(record, Reply)
            if isinstance(record, Candidate) and history.time_us(record.id):
                kernels.append((replies, record, history.verdict(record.id)))
    return kernels, replies, history


def new_bests(kernels, max_slowdown):
    best_us = math.inf
    for replies, candidate, verdict in kernels:
        if takes_lead(verdict, best_us, max_slowdown):
            best_us = verdict.time_us
            yield replies, candidate, best_us


if __name__ == "__main__":
    kernels, replies, history = timed_kernels(Path(sys.argv[1]))
    bests = list(new_bests(kernels, history.max_slowdown))
    for count, candidate, time_us in bests:
        print(f"reply {count:>3}: {time_us:.1f} µs, {candidate.id}, by {history.mutator_of(candidate)}")

    figure, axes = pyplot.subplots(figsize=(8, 3.6), layout="constrained")
    written = [kernel for kernel in kernels if kernel[1].plan.id in history.replies]
    for island in sorted({candidate.plan.island for _, candidate, _ in written}):
        points = [
            (count, verdict.time_us) for count, kernel, verdict in written if kernel.plan.island == island
        ]
        axes.scatter(*zip(*points, strict=True), s=16, alpha=0.7, label=f"a kernel of the island '{island}'")
    counts, _, times = zip(*bests, strict=True)
    axes.step(
        [*counts, replies], [*times, times[-1]], where="post", color="black", label="the confirmed best"
    )
    axes.axvline(12, color="grey", linestyle=":", label="twelve replies")
    axes.set(xlabel="replies", ylabel=f"µs on an {history.bench.hardware}", xlim=(0, replies + 1))
    axes.set_ylim(0.9 * times[-1], SLOWEST_SHOWN * times[-1])
    axes.legend(frameon=False, ncols=2, fontsize="small")
    figure.savefig(sys.argv[2], dpi=130, metadata={"Software": None})
