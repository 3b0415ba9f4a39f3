"""Joins the islands, the mutators, the models, the judge and the store into a campaign."""

from evolve.campaign.additions import add
from evolve.campaign.comparison import Contest, compare
from evolve.campaign.exchange import Question, Receipt, ask, tell
from evolve.campaign.intervals import Estimate
from evolve.campaign.launch import Ending, run
from evolve.campaign.limits import keep_limits
from evolve.campaign.loop import INTERRUPTED
from evolve.campaign.pilot import Projection
from evolve.campaign.preview import preview
from evolve.campaign.progress import Progress, Watch
from evolve.campaign.request import Order, Request
from evolve.campaign.roster import HOW_TO_ADD_AN_LLM
from evolve.campaign.scoring import Comparison
from evolve.campaign.studies import ablate, disassemble, recheck

__all__ = [
    "HOW_TO_ADD_AN_LLM",
    "INTERRUPTED",
    "Comparison",
    "Contest",
    "Ending",
    "Estimate",
    "Order",
    "Progress",
    "Projection",
    "Question",
    "Receipt",
    "Request",
    "Watch",
    "ablate",
    "add",
    "ask",
    "compare",
    "disassemble",
    "keep_limits",
    "preview",
    "recheck",
    "run",
    "tell",
]
