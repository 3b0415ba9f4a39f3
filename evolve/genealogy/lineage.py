"""The unbroken chain from a seed to a candidate."""

from dataclasses import dataclass

from evolve.records import Candidate
from evolve.store import History


@dataclass(frozen=True)
class Step:
    id: str
    island: str | None  # None for a seed, which belongs to every island
    mutator: str
    idea: str
    tags: tuple[str, ...]
    time_us: float | None  # None if it was rejected and then repaired, or timed on other hardware only
    parents: tuple[str, ...]
    model: str | None
    migrated_to: tuple[str, ...]


def lineage(history: History, candidate: Candidate) -> list[Step]:
    """Seed first. Where a step has two parents, the chain follows the one that was edited."""
    return [_step(history, ancestor) for ancestor in history.ancestry(candidate.id)][::-1]


def _step(history: History, candidate: Candidate) -> Step:
    plan = candidate.plan
    reply = history.replies.get(plan.id)
    return Step(
        id=candidate.id,
        island=plan.island,
        mutator=plan.mutator,
        idea=plan.idea.text if plan.idea else "",
        tags=plan.idea.tags if plan.idea else (),
        time_us=history.time_us(candidate.id),
        parents=plan.parents,
        model=reply.model if reply else None,
        migrated_to=tuple(move.destination for move in history.migrations if move.candidate == candidate.id),
    )
