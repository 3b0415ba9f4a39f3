"""Plans in, source out: prompts for an LLM, readers of its replies, and the knob tuner."""

from evolve.mutators.dispatcher import write_dispatcher
from evolve.mutators.ideas import clean_idea, read_ideas
from evolve.mutators.knobs import Knobs
from evolve.mutators.patch import apply_reply, check_blocks
from evolve.mutators.prompting import (
    Brief,
    Failure,
    Kernel,
    Prompts,
    Rendering,
    Sibling,
    Win,
    built_in_prompt,
)
from evolve.mutators.reply import Unusable
from evolve.mutators.reversal import revert
from evolve.mutators.tune import propose

__all__ = [
    "Brief",
    "Failure",
    "Kernel",
    "Knobs",
    "Prompts",
    "Rendering",
    "Sibling",
    "Unusable",
    "Win",
    "apply_reply",
    "built_in_prompt",
    "check_blocks",
    "clean_idea",
    "propose",
    "read_ideas",
    "revert",
    "write_dispatcher",
]
