"""Plans in, source out: prompts for an LLM, readers of its replies, and the knob tuner."""

from evolve.mutators.llm.ideas import clean_idea, read_ideas
from evolve.mutators.llm.patch import apply_reply, check_blocks
from evolve.mutators.llm.prompting import (
    FailedAttempt,
    KernelSummary,
    PromptContext,
    PromptRenderer,
    RenderedPrompt,
    Sibling,
    Win,
    built_in_prompt,
)
from evolve.mutators.llm.reply import UnusableReply
from evolve.mutators.shape_dispatch import write_dispatcher
from evolve.mutators.tuning.knobs import Knobs
from evolve.mutators.tuning.search import propose

__all__ = [
    "FailedAttempt",
    "KernelSummary",
    "Knobs",
    "PromptContext",
    "PromptRenderer",
    "RenderedPrompt",
    "Sibling",
    "UnusableReply",
    "Win",
    "apply_reply",
    "built_in_prompt",
    "check_blocks",
    "clean_idea",
    "propose",
    "read_ideas",
    "write_dispatcher",
]
