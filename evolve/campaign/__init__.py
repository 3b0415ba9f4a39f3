"""Joins the islands, the mutators, the models, the judge and the store into a campaign."""

from evolve.campaign.exchange import Question, Receipt, ask, tell
from evolve.campaign.launch import Ending, run
from evolve.campaign.progress import Progress
from evolve.campaign.request import Request

__all__ = ["Ending", "Progress", "Question", "Receipt", "Request", "ask", "run", "tell"]
