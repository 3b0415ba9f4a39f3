"""Islands, selection and migration. This layer makes plans; it has no I/O and no clock."""

from evolve.population.archipelago import Archipelago
from evolve.population.island import Island
from evolve.population.members import Member
from evolve.population.playbook import TAGS

__all__ = ["TAGS", "Archipelago", "Island", "Member"]
