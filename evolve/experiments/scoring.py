"""Scores the two sides of a comparison from their paired campaigns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from evolve.experiments.intervals import Estimate, geometric_mean, mean, share
from evolve.population import IdeaStats
from evolve.store import History

Better = Literal["a", "b", "inconclusive"]


@dataclass(frozen=True)
class Side:
    """The results of one prompt or settings file, over all of its campaigns."""

    name: str
    replies: int
    tokens: int
    usd: float | None  # None: the price is unknown
    trials: int
    valid_rate: Estimate | None  # the share of trials that gave a new, correct kernel
    win_rate: Estimate | None
    gain: Estimate  # of a campaign's confirmed best over its parent, after tuning
    usd_per_reply: Estimate | None


@dataclass(frozen=True)
class Comparison:
    """Both sides' results, and which is better by each measure."""

    folder: str
    pairs: int
    a: Side
    b: Side
    gain_ratio: Estimate  # b's over a's, pair by pair
    better: dict[str, Better]  # by measure; `gain` is the one that counts


def score(
    folder: Path, names: Sequence[str], sides: Sequence[Sequence[tuple[History, IdeaStats]]]
) -> Comparison:
    """Return the comparison of two sides, whose campaigns are paired by position."""
    a, b = (_side(name, campaigns) for name, campaigns in zip(names, sides, strict=True))
    ratio = geometric_mean(
        [_gain(second) / _gain(first) for (first, _), (second, _) in zip(*sides, strict=True)]
    )
    better = {
        "gain": _higher(Estimate(1, 1, 1), ratio),
        "valid_rate": _higher(a.valid_rate, b.valid_rate),
        "win_rate": _higher(a.win_rate, b.win_rate),
        "usd_per_reply": _higher(b.usd_per_reply, a.usd_per_reply),
    }
    return Comparison(str(folder), len(sides[0]), a, b, ratio, better)


def _side(name: str, campaigns: Sequence[tuple[History, IdeaStats]]) -> Side:
    histories = [history for history, _ in campaigns]
    trials = [trial for _, idea_stats in campaigns for trial in idea_stats.trials if trial.model]
    replies = [reply for history in histories for reply in history.replies.values()]
    prices = [reply.usd for reply in replies if reply.usd is not None]
    priced = len(prices) == len(replies)
    return Side(
        name=name,
        replies=len(replies),
        tokens=sum(history.tokens for history in histories),
        usd=sum(prices) if priced else None,
        trials=len(trials),
        valid_rate=share(sum(trial.best is not None for trial in trials), len(trials)),
        win_rate=share(sum(trial.won for trial in trials), len(trials)),
        gain=geometric_mean([_gain(history) for history in histories]),
        usd_per_reply=mean(prices) if priced and len(prices) > 3 else None,
    )


def _gain(history: History) -> float:
    return gain.ratio if (gain := history.gain()) else 1


def _higher(a: Estimate | None, b: Estimate | None) -> Better:
    """Return the side whose whole interval is above the other's, if either is."""
    if a and b and a.low > b.high * (1 + 1e-9):
        return "a"
    return "b" if a and b and b.low > a.high * (1 + 1e-9) else "inconclusive"
