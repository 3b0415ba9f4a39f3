"""Which tags, ideas, models and mutators paid."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from evolve.core.events import EventBus
from evolve.core.outcomes import Outcome
from evolve.core.records import TrialStats
from evolve.core.roles import Role
from evolve.population import IdeaStats, Trial, combined, tally
from evolve.store import History, Store

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class IdeaScore:
    name: str  # the tag, the idea's text, or the model
    tags: tuple[str, ...]  # of an idea
    trials: int
    wins: int
    gain: float | None  # the geometric mean of its wins' speed-ups over their parents
    usd: float


@dataclass(frozen=True)
class IdeaScores:
    """Each list starts with what gained the most in all."""

    tags: list[IdeaScore]  # with what was inherited from an older campaign
    ideas: list[IdeaScore]
    models: list[IdeaScore]


def ideas(store: Store) -> IdeaScores:
    idea_stats = IdeaStats()
    EventBus(idea_stats)(store.read())
    return scores(idea_stats)


def scores(idea_stats: IdeaStats) -> IdeaScores:
    by_idea = _tallied(idea_stats.trials, lambda trial: trial.idea if len(trial.plan.parents) == 1 else None)
    return IdeaScores(
        tags=_ranked((tag, (), found) for tag, found in idea_stats.by_tag().items()),
        ideas=_ranked((idea.text, idea.tags, found) for idea, found in by_idea.items()),
        models=_ranked(
            (model, (), found) for model, found in _tallied(idea_stats.trials, lambda one: one.model).items()
        ),
    )


def mutators(history: History) -> list[IdeaScore]:
    """Here every attempt is a trial, and a win is a new elite of its island."""
    tallies: dict[str, TrialStats] = defaultdict(TrialStats)
    for plan in (one for one in history.plans.values() if one.role is not Role.SEED):
        end, reply = history.outcome(plan.id), history.replies.get(plan.id)
        won, gain = end.outcome is Outcome.IMPROVED, None
        if won and end.candidate:
            gains = (
                history.gain_between(one.id, end.candidate)
                for one in islice(history.ancestry(end.candidate), 1, None)
            )
            gain = next(filter(None, gains), None)
        this = TrialStats(1, won, math.log(gain.ratio) if gain else 0, (reply and reply.usd) or 0)
        tallies[plan.mutator] = combined(tallies[plan.mutator], this)
    return _ranked((name, (), found) for name, found in tallies.items())


def _tallied(trials: Iterable[Trial], key: Callable[[Trial], Key | None]) -> dict[Key, TrialStats]:
    groups = defaultdict(list)
    for trial in trials:
        if (found := key(trial)) is not None:
            groups[found].append(trial)
    return {found: tally(group) for found, group in groups.items()}


def _ranked(rows: Iterable[tuple[str, tuple[str, ...], TrialStats]]) -> list[IdeaScore]:
    return [
        IdeaScore(
            name, tags, one.trials, one.wins, math.exp(one.log_gain / one.wins) if one.wins else None, one.usd
        )
        for name, tags, one in sorted(rows, key=lambda row: (-row[2].log_gain, -row[2].trials))
    ]
