"""Builds the chain of steps from a seed to a candidate, and the diff between two candidates."""

from collections import defaultdict
from dataclasses import dataclass, replace
from difflib import unified_diff

from evolve.core.outcomes import Outcome
from evolve.core.records import Candidate
from evolve.core.roles import Role
from evolve.store import Change, History, Store, changes


@dataclass(frozen=True)
class OtherParent:
    """A parent other than the first, in a crossover or a shape dispatch."""

    id: str
    island: str | None
    idea: str  # the last one before any tuning
    time_us: float | None


@dataclass(frozen=True)
class Tuning:
    """Several consecutive tuning steps, taken as one."""

    steps: int
    idea: str
    gain: float | None
    interval: tuple[float, float] | None
    within_noise: bool


@dataclass(frozen=True)
class LineageStep:
    """One candidate in a lineage, with its gain over the step before."""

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
    mates: tuple[OtherParent, ...]
    beside_us: float | None  # the previous step's time, if the two were compared in paired timing
    tuning: Tuning | None = None  # the run of tuning that ends with this step
    caveat: str | None = None  # why its time cannot be taken at face value


@dataclass(frozen=True)
class Diff:
    """A unified diff between two candidates, with their times."""

    a: str
    b: str
    a_us: float | None
    b_us: float | None
    diff: str


def lineage(store: Store, history: History, candidate: Candidate) -> list[LineageStep]:
    """Return a candidate's ancestors, seed first. Of two parents, the chain follows the edited one."""
    destinations = defaultdict(list)
    for migration in history.migrations:
        destinations[migration.candidate].append(migration.destination)
    steps, last_timed = [], ""
    for change in changes(history, candidate.id):
        start = last_timed
        for ancestor in change.steps:
            steps.append(_step(history, ancestor, last_timed, tuple(destinations[ancestor.id])))
            last_timed = ancestor.id if steps[-1].time_us else last_timed
        if change.role is Role.TUNE and len(change.steps) > 1:
            steps[-1] = replace(steps[-1], tuning=_tuning(store, history, change, start))
    return steps


def diff(store: Store, history: History, a: str | None, b: str | None) -> Diff:
    """Return the diff from `a` to `b`.

    With one id it runs from that candidate's parent, and with none from the best kernel's seed to the best.
    """
    second = history.find_candidate(a if b is None else b)
    if a is not None and b is not None:
        first = history.find_candidate(a)
    else:
        first = list(history.ancestry(second.id))[: None if a is None else 2][-1]
    old, new = (store.text(candidate.source).removesuffix("\n").split("\n") for candidate in (first, second))
    text = "".join(f"{line}\n" for line in unified_diff(old, new, first.id, second.id, lineterm=""))
    return Diff(first.id, second.id, history.time_us(first.id), history.time_us(second.id), text)


def step_gain(
    history: History, before: str, after: str
) -> tuple[float | None, tuple[float, float] | None, bool]:
    """Return the speed-up between two candidates, its interval, and whether the interval contains 1."""
    if not (gain := history.gain_between(before, after)):
        return None, None, False
    gain = gain.with_margin(history.bench)
    return gain.ratio, gain.interval, gain.within_noise


def paired_time_us(history: History, before: str, after: str) -> float | None:
    """Return the time of `before` in paired timing with `after`, or None if they were not paired."""
    verdict, gain = history.verdict(after), history.gain_between(before, after)
    is_paired = verdict and before in (verdict.seed, *(paired.kernel for paired in verdict.gains))
    return gain.seed_us if gain and is_paired else None


def _step(
    history: History, candidate: Candidate, last_timed: str, destinations: tuple[str, ...]
) -> LineageStep:
    plan = candidate.plan
    reply, attempt = history.replies.get(plan.id), history.outcome(plan.id)
    gain, interval, within_noise = step_gain(history, last_timed, candidate.id)
    return LineageStep(
        id=candidate.id,
        island=plan.island,
        mutator=history.mutator_of(candidate),
        idea=plan.idea.text if plan.idea else "",
        tags=plan.idea.tags if plan.idea else (),
        time_us=history.shown_time_us(candidate.id),
        parents=plan.parents,
        model=reply.model if reply else None,
        migrated_to=destinations,
        attempt=plan.id,
        rejection=attempt.reason if attempt.outcome is Outcome.REJECTED else None,
        gain=gain,
        interval=interval,
        within_noise=within_noise,
        beside_us=paired_time_us(history, last_timed, candidate.id),
        mates=other_parents(history, candidate),
        caveat=history.caveat(candidate.id),
    )


def _tuning(store: Store, history: History, change: Change, start: str) -> Tuning:
    idea = change.idea(store, history)
    return Tuning(len(change.steps), idea.text, *step_gain(history, start, change.after))


def other_parents(history: History, candidate: Candidate) -> tuple[OtherParent, ...]:
    """Return a candidate's parents after the first."""
    parents = []
    for id in candidate.plan.parents[1:]:
        plans = (ancestor.plan for ancestor in history.ancestry(id))
        idea = next((plan.idea for plan in plans if plan.role is not Role.TUNE), None)
        island = history.candidates[id].plan.island
        parents.append(OtherParent(id, island, idea.text if idea else "", history.shown_time_us(id)))
    return tuple(parents)
