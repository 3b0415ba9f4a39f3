"""What happened in a campaign, and how its winner came to be. This layer only reads the store.

`ideas` and `web` are slower to import, and are left to those who need them.
"""

from evolve.genealogy.ablation import StepValue, worths
from evolve.genealogy.explanation import Explanation, KernelFacts, explain
from evolve.genealogy.lineage import Diff, LineageStep, diff, lineage
from evolve.genealogy.log import Entry, Transcript, attempts, records, transcript
from evolve.genealogy.status import Best, Status, status

__all__ = [
    "Best",
    "Diff",
    "Entry",
    "Explanation",
    "KernelFacts",
    "LineageStep",
    "Status",
    "StepValue",
    "Transcript",
    "attempts",
    "diff",
    "explain",
    "lineage",
    "records",
    "status",
    "transcript",
    "worths",
]
