"""Plans in, source out: prompts for an LLM, readers of its replies, and the knob tuner."""

from evolve.mutators.llm.ideas import clean_idea, read_ideas
from evolve.mutators.llm.patch import apply_reply, check_blocks
from evolve.mutators.llm.prompting import (
    Brief,
    Failure,
    Kernel,
    Prompts,
    Rendering,
    Sibling,
    Win,
    built_in_prompt,
)
from evolve.mutators.llm.reply import Unusable
from evolve.mutators.shape_dispatch import write_dispatcher
from evolve.mutators.tuning.knobs import Knobs
from evolve.mutators.tuning.search import propose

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
    "write_dispatcher",
]
