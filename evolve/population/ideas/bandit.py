"""Chooses tags, ideas and LLMs by Thompson sampling.

Each option draws a gain that is plausible given its past trials, and the highest draw goes next.
"""

import random
from collections.abc import Iterable, Mapping, Sequence

from evolve.core.records import Idea, TrialStats
from evolve.population.ideas.idea_stats import WINDOW, IdeaStats, tally

_USUAL_GAIN = 0.1  # of a win, until there has been one


def draw_tags(idea_stats: IdeaStats, tags: Iterable[str], rng: random.Random) -> dict[str, float]:
    """Return a draw for each tag, highest first.

    A trial in flight counts as lost, so that concurrent attempts spread over the tags.
    """
    draws = {tag: _draw_tag(idea_stats, tag, rng) for tag in dict.fromkeys(tags)}
    return dict(sorted(draws.items(), key=lambda item: -item[1]))


def pick_idea(idea_stats: IdeaStats, ideas: Sequence[Idea], rng: random.Random) -> Idea:
    """Return the idea whose tags have the highest mean draw. Among equals, the first wins."""
    draws = draw_tags(idea_stats, (tag for idea in ideas for tag in idea.tags or ("",)), rng)
    return max(ideas, key=lambda idea: sum(draws[tag] for tag in idea.tags or ("",)) / (len(idea.tags) or 1))


def pick_model(idea_stats: IdeaStats, usual_usd: Mapping[str, float], rng: random.Random) -> str:
    """Return the LLM with the highest draw of gain per dollar.

    `usual_usd` is a guess at each one's cost of a trial, which counts until it has had some.
    """

    def draw(name: str) -> float:
        stats = tally(trial for trial in idea_stats.latest_by_llm[name] if not trial.in_flight)
        cost = (stats.usd + usual_usd[name]) / (stats.trials + 1)
        return _draw(stats.trials, stats.wins, stats.log_gain, rng) / cost

    return max(usual_usd, key=draw)


def _draw_tag(idea_stats: IdeaStats, tag: str, rng: random.Random) -> float:
    """Draw a tag's gain.

    Inherited trials fill up to half of the window, and give way to the campaign's own.
    """
    own, inherited = tally(idea_stats.latest_by_tag.get(tag, ())), idea_stats.inherited.get(tag, TrialStats())
    weight = min(1, min(WINDOW / 2, WINDOW - own.trials) / inherited.trials) if inherited.trials else 0
    return _draw(
        own.trials + weight * inherited.trials,
        own.wins + weight * inherited.wins,
        own.log_gain + weight * inherited.log_gain,
        rng,
    )


def _draw(trials: float, wins: float, log_gain: float, rng: random.Random) -> float:
    """Draw a chance of winning, and multiply it by the mean log gain of a win."""
    return rng.betavariate(1 + wins, 1 + trials - wins) * (log_gain + _USUAL_GAIN) / (wins + 1)
