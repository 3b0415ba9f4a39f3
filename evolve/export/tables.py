"""Exports a campaign's attempts as JSONL or TSV."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from evolve import genealogy
from evolve.core.records import Candidate, FailureKind, Verdict
from evolve.core.speedup import costliest_shape
from evolve.store import History, Store
from evolve.utils.text import one_line

_COLUMNS = (
    "experiment tag kernel_type throughput_tflops latency_us pct_peak speedup_vs_pytorch correctness "
    "peak_vram_mb description"
)


def jsonl(store: Store) -> Iterator[str]:
    """Yield a line for each attempt, failures included. It is ASCII, so no reader finds a line end in it."""
    history = History.of(store)
    for plan in history.plans.values():
        found = genealogy.transcript(store, history, plan)
        row = asdict(found)
        texts = {"parent": row.pop("parent_source"), "child": row.pop("source")}
        yield json.dumps({"problem": history.problem.name, **row, **texts}) + "\n"


def tsv(store: Store) -> Iterator[str]:
    """Yield AutoKernel's results.tsv: a row for each verdict on the latest hardware, the seed's first."""
    history = History.of(store)
    verdicts, seed = history.verdicts[history.bench.key], history.seed()
    yield "\t".join(_COLUMNS.split()) + "\n"
    for number, id in enumerate(sorted(verdicts, key=lambda id: not (seed and id == seed.id))):
        yield "\t".join([str(number), *_row(history, history.candidates[id], verdicts[id])]) + "\n"


def _row(history: History, candidate: Candidate, verdict: Verdict) -> list[str]:
    plan = candidate.plan
    timing = verdict.timings[costliest_shape(verdict, history.bench)] if verdict.timings else None
    tags = ",".join(plan.idea.tags if plan.idea else ()) or plan.mutator
    failure = "" if verdict.ok else f" Rejected at {verdict.stage}: {one_line(verdict.reason or '', 300)}"
    return [
        _cell("baseline" if candidate is history.seed() else tags),
        _cell(history.problem.name),
        f"{(timing and timing.tflop_per_s) or 0:.3f}",
        f"{verdict.time_us or 0:.2f}",
        f"{100 * ((timing and timing.roofline_share) or 0):.1f}",
        f"{verdict.speedup or 0:.3f}",
        _correctness(verdict),
        f"{(verdict.peak_bytes or 0) / 2**20:.1f}",
        _cell(f"{plan.idea.text if plan.idea else plan.mutator} [{candidate.id}]{failure}"),
    ]


def _correctness(verdict: Verdict) -> str:
    """Return AutoKernel's word for how a verdict ended."""
    if verdict.ok:
        return "PASS"
    if verdict.failure in (FailureKind.HANG, FailureKind.BUILD_TIMEOUT):
        return "TIMEOUT"
    return "FAIL" if verdict.failure is FailureKind.WRONG else "CRASH"


def _cell(text: str) -> str:
    """Return text with no quote, which could join cells, and no formula, which a spreadsheet would run."""
    text = one_line(text).strip().replace('"', "'")
    return f"'{text}" if text[:1] in tuple("=+-@") else text
