"""Plans in, source out: prompts for an LLM, readers of its replies, and the knob tuner."""

from evolve.mutators.ideas import read_ideas
from evolve.mutators.knobs import Knobs
from evolve.mutators.patch import apply_reply
from evolve.mutators.prompting import Brief, Failure, Kernel, Prompts, Trial
from evolve.mutators.reply import Unusable
from evolve.mutators.tune import Tuner

__all__ = [
    "Brief",
    "Failure",
    "Kernel",
    "Knobs",
    "Prompts",
    "Trial",
    "Tuner",
    "Unusable",
    "apply_reply",
    "read_ideas",
]
