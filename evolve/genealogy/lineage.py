"""The unbroken chain from a seed to a candidate, and the difference between two."""

from collections import defaultdict
from dataclasses import dataclass, replace
from difflib import unified_diff

from evolve.core.outcomes import Outcome
from evolve.core.records import Candidate
from evolve.core.roles import Role
from evolve.store import Change, History, Store, changes


@dataclass(frozen=True)
class Mate:
    """A further parent, of a crossover or a dispatcher."""

    id: str
    island: str | None
    idea: str  # the last one before any tuning
    time_us: float | None


@dataclass(frozen=True)
class Tuning:
    """Several steps of `tune` in a row, taken as one."""

    steps: int
    idea: str
    gain: float | None
    interval: tuple[float, float] | None
    within_noise: bool


@dataclass(frozen=True)
class LineageStep:
    id: str
    island: str | None  # None for a seed, which belongs to every island
    mutator: str
    idea: str
    tags: tuple[str, ...]
    time_us: float | None  # None if it was rejected and then repaired, or timed on other hardware only
    parents: tuple[str, ...]
    model: str | None
    migrated_to: tuple[str, ...]
    attempt: str
    rejection: str | None
    gain: float | None  # over the last step that has a time
    interval: tuple[float, float] | None
    within_noise: bool
    mates: tuple[Mate, ...]
    beside_us: float | None  # the last step's time, where it was taken again beside this one for the gain
    tuning: Tuning | None = None  # that ends with this step
    caveat: str | None = None  # why its time cannot be taken at face value


@dataclass(frozen=True)
class Diff:
    a: str
    b: str
    a_us: float | None
    b_us: float | None
    diff: str


def lineage(store: Store, history: History, candidate: Candidate) -> list[LineageStep]:
    """Seed first. Where a step has two parents, the chain follows the one that was edited."""
    destinations = defaultdict(list)
    for move in history.migrations:
        destinations[move.candidate].append(move.destination)
    steps, timed = [], ""
    for change in changes(history, candidate.id):
        start = timed
        for ancestor in change.steps:
            steps.append(_step(history, ancestor, timed, tuple(destinations[ancestor.id])))
            timed = ancestor.id if steps[-1].time_us else timed
        if change.role is Role.TUNE and len(change.steps) > 1:
            steps[-1] = replace(steps[-1], tuning=_tuning(store, history, change, start))
    return steps


def diff(store: Store, history: History, a: str | None, b: str | None) -> Diff:
    """With one id, from its parent to it. With none, from the best kernel's first ancestor to the best."""
    second = history.find_candidate(a if b is None else b)
    if a is not None and b is not None:
        first = history.find_candidate(a)
    else:
        first = list(history.ancestry(second.id))[: None if a is None else 2][-1]
    old, new = (store.text(one.source).removesuffix("\n").split("\n") for one in (first, second))
    text = "".join(f"{line}\n" for line in unified_diff(old, new, first.id, second.id, lineterm=""))
    return Diff(first.id, second.id, history.time_us(first.id), history.time_us(second.id), text)


def step_gain(
    history: History, before: str, after: str
) -> tuple[float | None, tuple[float, float] | None, bool]:
    """The ratio, its interval, and whether that holds 1."""
    if not (gain := history.gain_between(before, after)):
        return None, None, False
    gain = gain.with_margin(history.bench)
    return gain.ratio, gain.interval, gain.within_noise


def beside_us(history: History, before: str, after: str) -> float | None:
    verdict, gain = history.verdict(after), history.gain_between(before, after)
    is_paired = verdict and before in (verdict.seed, *(one.kernel for one in verdict.gains))
    return gain.seed_us if gain and is_paired else None


def _step(history: History, candidate: Candidate, timed: str, destinations: tuple[str, ...]) -> LineageStep:
    plan = candidate.plan
    reply, end = history.replies.get(plan.id), history.outcome(plan.id)
    gain, interval, within_noise = step_gain(history, timed, candidate.id)
    return LineageStep(
        id=candidate.id,
        island=plan.island,
        mutator=plan.mutator,
        idea=plan.idea.text if plan.idea else "",
        tags=plan.idea.tags if plan.idea else (),
        time_us=history.shown_time_us(candidate.id),
        parents=plan.parents,
        model=reply.model if reply else None,
        migrated_to=destinations,
        attempt=plan.id,
        rejection=end.reason if end.outcome is Outcome.REJECTED else None,
        gain=gain,
        interval=interval,
        within_noise=within_noise,
        beside_us=beside_us(history, timed, candidate.id),
        mates=mates(history, candidate),
        caveat=history.caveat(candidate.id),
    )


def _tuning(store: Store, history: History, change: Change, start: str) -> Tuning:
    return Tuning(
        len(change.steps), change.idea(store, history).text, *step_gain(history, start, change.after)
    )


def mates(history: History, candidate: Candidate) -> tuple[Mate, ...]:
    found = []
    for id in candidate.plan.parents[1:]:
        idea = next((one.plan.idea for one in history.ancestry(id) if one.plan.role is not Role.TUNE), None)
        found.append(
            Mate(id, history.candidates[id].plan.island, idea.text if idea else "", history.shown_time_us(id))
        )
    return tuple(found)
