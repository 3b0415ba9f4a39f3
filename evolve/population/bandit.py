"""Thompson sampling: each option draws a gain that its record makes plausible, and the highest goes next."""

import random
from collections.abc import Iterable, Mapping, Sequence

from evolve.core.records import Idea, TrialStats
from evolve.population.idea_stats import WINDOW, IdeaStats, tally

_USUAL_GAIN = 0.1  # of a win, until there has been one


def draw_tags(idea_stats: IdeaStats, tags: Iterable[str], rng: random.Random) -> dict[str, float]:
    """Each tag's draw, highest first. A trial in flight counts as lost, which spreads those in flight."""
    draws = {tag: _draw_tag(idea_stats, tag, rng) for tag in dict.fromkeys(tags)}
    return dict(sorted(draws.items(), key=lambda item: -item[1]))


def pick_idea(idea_stats: IdeaStats, ideas: Sequence[Idea], rng: random.Random) -> Idea:
    """By the mean draw of an idea's tags. Among equals, the first."""
    draws = draw_tags(idea_stats, (tag for idea in ideas for tag in idea.tags or ("",)), rng)
    return max(ideas, key=lambda idea: sum(draws[tag] for tag in idea.tags or ("",)) / (len(idea.tags) or 1))


def pick_model(idea_stats: IdeaStats, usual_usd: Mapping[str, float], rng: random.Random) -> str:
    """By gain for the dollar. `usual_usd` is each model's guessed cost of a trial, until it has had one."""

    def draw(name: str) -> float:
        record = tally(trial for trial in idea_stats.latest_by_llm[name] if not trial.under_way)
        cost = (record.usd + usual_usd[name]) / (record.trials + 1)
        return _draw(record.trials, record.wins, record.log_gain, rng) / cost

    return max(usual_usd, key=draw)


def _draw_tag(idea_stats: IdeaStats, tag: str, rng: random.Random) -> float:
    """What was inherited fills up to half of the window, and makes way as the campaign's own trials come."""
    own, old = tally(idea_stats.latest_by_tag.get(tag, ())), idea_stats.inherited.get(tag, TrialStats())
    weight = min(1, min(WINDOW / 2, WINDOW - own.trials) / old.trials) if old.trials else 0
    return _draw(
        own.trials + weight * old.trials,
        own.wins + weight * old.wins,
        own.log_gain + weight * old.log_gain,
        rng,
    )


def _draw(trials: float, wins: float, log_gain: float, rng: random.Random) -> float:
    return rng.betavariate(1 + wins, 1 + trials - wins) * (log_gain + _USUAL_GAIN) / (wins + 1)
