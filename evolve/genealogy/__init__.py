"""What happened in a campaign, and how its winner came to be. This layer only reads the store."""

from evolve.genealogy.ideas import Score, Scores, ideas
from evolve.genealogy.lineage import Step, lineage
from evolve.genealogy.status import Best, Entry, Status, attempts, status

__all__ = ["Best", "Entry", "Score", "Scores", "Status", "Step", "attempts", "ideas", "lineage", "status"]
