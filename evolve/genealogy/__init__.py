"""Reads from the store what happened in a campaign, and how its winner evolved. It never writes.

`ideas` and `web` are slower to import, so they are not imported here.
"""

from evolve.genealogy.ablation import StepValue, step_values
from evolve.genealogy.explanation import Explanation, KernelFacts, explain
from evolve.genealogy.lineage import Diff, LineageStep, diff, lineage
from evolve.genealogy.log import LogEntry, Transcript, attempts, records, transcript
from evolve.genealogy.status import BestKernel, Status, status

__all__ = [
    "BestKernel",
    "Diff",
    "Explanation",
    "KernelFacts",
    "LineageStep",
    "LogEntry",
    "Status",
    "StepValue",
    "Transcript",
    "attempts",
    "diff",
    "explain",
    "lineage",
    "records",
    "status",
    "step_values",
    "transcript",
]
