"""An island's ideas for when none waits: the playbook's, or a brief that leaves the choice to the model."""

import random
from collections import Counter
from collections.abc import Sequence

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

    def brief_for(self, structure: str, tags: Sequence[str], rng: random.Random) -> Idea:
        """Return a brief. A kernel's first attempt gets its bottleneck, and the others a tag to look at."""
        if structure not in self._idea_stats.latest_on:
            return briefs.REMOVE_BOTTLENECK
        return briefs.another_change(self._draw_tag(tags, rng))

    def from_playbook(self, tags: Sequence[str], rng: random.Random) -> Idea:
        """Return the least used idea of the tag with the best draw."""
        tag = self._draw_tag(tags, rng)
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

    def _draw_tag(self, tags: Sequence[str], rng: random.Random) -> str:
        known = [tag for idea in self._uses for tag in idea.tags]
        return next(iter(draw_tags(self._idea_stats, [tag for tag in tags if tag in known] or known, rng)))
