"""An island's ideas for when none waits: the playbook's, or a brief that leaves the choice to the model."""

import random
from collections import Counter
from collections.abc import Collection, Sequence

from evolve.core.records import Idea
from evolve.population.ideas import briefs
from evolve.population.ideas.bandit import draw_tags
from evolve.population.ideas.idea_stats import IdeaStats
from evolve.population.ideas.playbook import TAGS


class OwnIdeas:
    """Draws ideas by their tags' record. The methods take the tags to prefer; with none, any will do."""

    def __init__(self, playbook: Sequence[Idea], idea_stats: IdeaStats) -> None:
        self._idea_stats = idea_stats
        self._uses = Counter(dict.fromkeys(playbook, 0))

    def brief_for(
        self, structure: str, tags: Sequence[str], in_flight: Collection[Idea | None], rng: random.Random
    ) -> Idea:
        """Return a brief. A kernel's first attempt gets its bottleneck, and the others a tag to look at.

        Attempts with the same brief tend to make the same change, so none that is `in_flight` is given.
        """
        if structure not in self._idea_stats.latest_on:
            return briefs.REMOVE_BOTTLENECK
        drawn = (tag for among in (tags, ()) for tag in self._draw_tags(among, rng))
        free = (brief for brief in map(briefs.another_change, drawn) if brief not in in_flight)
        return next(free, briefs.REMOVE_BOTTLENECK)

    def from_playbook(self, tags: Sequence[str], rng: random.Random) -> Idea:
        """Return the least used idea of the tag with the best draw."""
        tag, *_ = self._draw_tags(tags, rng)
        suited = [idea for idea in self._uses if tag in idea.tags]
        return min(rng.sample(suited, len(suited)), key=self._uses.__getitem__)

    def applicable(self, tags: Sequence[str]) -> list[str]:
        """Return these tags, without those that the playbook has only for another device."""
        known = {tag for idea in self._uses for tag in idea.tags}
        return [tag for tag in tags if tag in known or tag not in TAGS]

    def started(self, idea: Idea) -> None:
        """Count a use of an idea, if it is the playbook's."""
        if idea in self._uses:
            self._uses[idea] += 1

    def _draw_tags(self, tags: Sequence[str], rng: random.Random) -> list[str]:
        """Return the tags that the playbook has ideas for, the best draw first."""
        known = [tag for idea in self._uses for tag in idea.tags]
        return list(draw_tags(self._idea_stats, [tag for tag in tags if tag in known] or known, rng))
