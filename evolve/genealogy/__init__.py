"""What happened in a campaign, and how its winner came to be. This layer only reads the store.

`ideas` and `web` are slower to import, and are left to those who need them.
"""

from evolve.genealogy.ablation import Worth, worths
from evolve.genealogy.explanation import Explanation, Facts, explain
from evolve.genealogy.lineage import Diff, Step, diff, lineage
from evolve.genealogy.log import Entry, Transcript, attempts, records, transcript
from evolve.genealogy.status import Best, Status, status

__all__ = [
    "Best",
    "Diff",
    "Entry",
    "Explanation",
    "Facts",
    "Status",
    "Step",
    "Transcript",
    "Worth",
    "attempts",
    "diff",
    "explain",
    "lineage",
    "records",
    "status",
    "transcript",
    "worths",
]
