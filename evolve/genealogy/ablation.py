"""What each change is worth in the final kernel, as far as that has been measured."""

from dataclasses import dataclass, replace
from typing import Literal

from evolve.core.records import Ablation
from evolve.core.speedup import gain_over
from evolve.store import Change, History, Store, changes


@dataclass(frozen=True)
class StepValue:
    id: str  # the ancestor that the change ended in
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


def worths(store: Store, history: History, candidate: str) -> list[StepValue]:
    return [
        _worth(store, history, change, ablation)
        for change in changes(history, candidate)
        if (ablation := history.ablations.get((candidate, change.after)))
    ]


def _worth(store: Store, history: History, change: Change, ablation: Ablation) -> StepValue:
    steps, verdict = tuple(step.id for step in change.steps), ablation.verdict
    idea = change.idea(store, history)
    found = StepValue(change.after, steps, change.mutator, idea.text, idea.tags, "inseparable")
    if not (verdict and ablation.source):
        return replace(found, reason=ablation.obstacle)
    found = replace(found, hardware=ablation.hardware, source=store.text(ablation.source))
    if not verdict.ok:
        return replace(found, outcome="needed", reason=f"{verdict.stage}: {verdict.reason}")
    loss = gain_over(ablation.candidate, None, verdict, history.bench)
    assert loss
    low, high = loss.with_margin(history.bench).interval
    return replace(
        found,
        outcome="measured",
        worth=1 / loss.ratio,
        interval=(1 / high, 1 / low),
        within_noise=low <= 1 <= high,
        without_us=loss.seed_us / loss.ratio,
        with_us=loss.seed_us,
    )
