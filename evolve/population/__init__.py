"""Islands, selection, migration and idea statistics. This layer makes plans; it has no I/O and no clock."""

from evolve.population.designs import Design
from evolve.population.ideas.bandit import draw_tags, pick_model
from evolve.population.ideas.idea_queue import WINS_AT_ONCE
from evolve.population.ideas.idea_stats import IdeaStats, Trial, combined, tally
from evolve.population.ideas.playbook import TAGS, ideas_for
from evolve.population.island import Island
from evolve.population.members import Member
from evolve.population.population import Population
from evolve.population.shape_dispatch import routes

__all__ = [
    "TAGS",
    "WINS_AT_ONCE",
    "Design",
    "IdeaStats",
    "Island",
    "Member",
    "Population",
    "Trial",
    "combined",
    "draw_tags",
    "ideas_for",
    "pick_model",
    "routes",
    "tally",
]
