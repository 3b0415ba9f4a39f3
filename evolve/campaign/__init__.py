"""Joins the islands, the mutators, the models, the judge and the store into a campaign."""

from evolve.campaign.additions import add
from evolve.campaign.ask_tell import Question, Receipt, ask, tell
from evolve.campaign.llm_pool import HOW_TO_ADD_AN_LLM
from evolve.campaign.loop import INTERRUPTED
from evolve.campaign.pilot import Projection
from evolve.campaign.progress import Progress, Watch
from evolve.campaign.setup.launch import Ending, run
from evolve.campaign.setup.limits import keep_limits
from evolve.campaign.setup.request import Order, Request

__all__ = [
    "HOW_TO_ADD_AN_LLM",
    "INTERRUPTED",
    "Ending",
    "Order",
    "Progress",
    "Projection",
    "Question",
    "Receipt",
    "Request",
    "Watch",
    "add",
    "ask",
    "keep_limits",
    "run",
    "tell",
]
