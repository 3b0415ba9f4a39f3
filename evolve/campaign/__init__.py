"""Joins the islands, the mutators, the models, the judge and the store into a campaign."""

from evolve.campaign.additions import add
from evolve.campaign.ask_tell import Question, Receipt, ask, skip, tell
from evolve.campaign.judge_now import judge_now
from evolve.campaign.llm_pool import HOW_TO_ADD_AN_LLM
from evolve.campaign.loop import INTERRUPTED
from evolve.campaign.pilot import Projection
from evolve.campaign.reporting.progress import Progress, ProgressCallback
from evolve.campaign.setup.launch import RunResult, run
from evolve.campaign.setup.limits import keep_limits
from evolve.campaign.setup.request import RunRequest, RunSpec

__all__ = [
    "HOW_TO_ADD_AN_LLM",
    "INTERRUPTED",
    "Progress",
    "ProgressCallback",
    "Projection",
    "Question",
    "Receipt",
    "RunRequest",
    "RunResult",
    "RunSpec",
    "add",
    "ask",
    "judge_now",
    "keep_limits",
    "run",
    "skip",
    "tell",
]
