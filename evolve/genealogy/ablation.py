"""Reads the stored ablations: how much speed each change contributes to the final kernel."""

from dataclasses import dataclass, replace
from typing import Literal

from evolve.core.records import Ablation
from evolve.core.speedup import gain_over
from evolve.store import Change, History, Store, changes


@dataclass(frozen=True)
class StepValue:
    """The result of removing one change from a kernel."""

    id: str  # of the last candidate of the change
    steps: tuple[str, ...]  # an idea goes with its repairs, and a run of tuning is one change
    mutator: str
    idea: str
    tags: tuple[str, ...]
    outcome: Literal["measured", "inseparable", "needed"]  # needed: the kernel is wrong without it
    reason: str | None = None
    worth: float | None = None  # the time without it, over the time with it
    interval: tuple[float, float] | None = None
    within_noise: bool = False
    without_us: float | None = None
    with_us: float | None = None
    hardware: str | None = None
    source: str | None = None  # of the kernel without it


def step_values(store: Store, history: History, candidate: str) -> list[StepValue]:
    """Return a candidate's changes that have been ablated, oldest first."""
    return [
        _step_value(store, history, change, ablation)
        for change in changes(history, candidate)
        if (ablation := history.ablations.get((candidate, change.after)))
    ]


def _step_value(store: Store, history: History, change: Change, ablation: Ablation) -> StepValue:
    steps, verdict = tuple(step.id for step in change.steps), ablation.verdict
    idea = change.idea(store, history)
    value = StepValue(change.after, steps, change.mutator, idea.text, idea.tags, "inseparable")
    if not (verdict and ablation.source):
        return replace(value, reason=ablation.obstacle)
    value = replace(value, hardware=ablation.hardware, source=store.text(ablation.source))
    if not verdict.ok:
        return replace(value, outcome="needed", reason=f"{verdict.stage}: {verdict.reason}")
    slowdown = gain_over(ablation.candidate, None, verdict, history.bench)
    assert slowdown
    low, high = slowdown.with_margin(history.bench).interval
    return replace(
        value,
        outcome="measured",
        worth=1 / slowdown.ratio,
        interval=(1 / high, 1 / low),
        within_noise=low <= 1 <= high,
        without_us=slowdown.seed_us / slowdown.ratio,
        with_us=slowdown.seed_us,
    )
