"""Ranks tags, ideas, models and mutators by the speed that they gained."""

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
    """The record of one tag, idea, model or mutator."""

    name: str  # the tag, the idea's text, or the model
    tags: tuple[str, ...]  # of an idea
    trials: int
    wins: int
    gain: float | None  # the geometric mean of its wins' speed-ups over their parents
    usd: float


@dataclass(frozen=True)
class IdeaScores:
    """The scores of a campaign. Each list is sorted by total gain, largest first."""

    tags: list[IdeaScore]  # with what was inherited from an older campaign
    ideas: list[IdeaScore]
    models: list[IdeaScore]


def ideas(store: Store) -> IdeaScores:
    """Return a campaign's scores, from its whole log."""
    idea_stats = IdeaStats()
    EventBus(idea_stats)(store.read())
    return scores(idea_stats)


def scores(idea_stats: IdeaStats) -> IdeaScores:
    """Return the scores of the tags, ideas and models in these statistics."""
    by_idea = _tally_by(idea_stats.trials, lambda trial: trial.idea if len(trial.plan.parents) == 1 else None)
    by_model = _tally_by(idea_stats.trials, lambda trial: trial.model)
    return IdeaScores(
        tags=_ranked((tag, (), stats) for tag, stats in idea_stats.by_tag().items()),
        ideas=_ranked((idea.text, idea.tags, stats) for idea, stats in by_idea.items()),
        models=_ranked((model, (), stats) for model, stats in by_model.items()),
    )


def mutators(history: History) -> list[IdeaScore]:
    """Return each mutator's score. Every attempt is a trial, and a new elite of its island is a win."""
    tallies: dict[str, TrialStats] = defaultdict(TrialStats)
    for plan in (plan for plan in history.plans.values() if plan.role is not Role.SEED):
        attempt, reply = history.outcome(plan.id), history.replies.get(plan.id)
        won, gain = attempt.outcome is Outcome.IMPROVED, None
        if won and attempt.candidate:
            gains = (
                history.gain_between(ancestor.id, attempt.candidate)
                for ancestor in islice(history.ancestry(attempt.candidate), 1, None)
            )
            gain = next(filter(None, gains), None)
        trial = TrialStats(1, won, math.log(gain.ratio) if gain else 0, (reply and reply.usd) or 0)
        tallies[plan.mutator] = combined(tallies[plan.mutator], trial)
    return _ranked((name, (), stats) for name, stats in tallies.items())


def _tally_by(trials: Iterable[Trial], key: Callable[[Trial], Key | None]) -> dict[Key, TrialStats]:
    groups = defaultdict(list)
    for trial in trials:
        if (name := key(trial)) is not None:
            groups[name].append(trial)
    return {name: tally(group) for name, group in groups.items()}


def _ranked(rows: Iterable[tuple[str, tuple[str, ...], TrialStats]]) -> list[IdeaScore]:
    ranked = []
    for name, tags, stats in sorted(rows, key=lambda row: (-row[2].log_gain, -row[2].trials)):
        gain = math.exp(stats.log_gain / stats.wins) if stats.wins else None
        ranked.append(IdeaScore(name, tags, stats.trials, stats.wins, gain, stats.usd))
    return ranked
