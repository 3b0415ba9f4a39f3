"""The mutators, which turn an island's plan into a new kernel.

To add a built-in one, give it a row in `core/roles.py`. If it prompts an LLM, a template `prompts/NAME.md` is
all else that it needs. Otherwise subclass `Mutator`, and list the class in `_CLASSES`.
"""

from evolve.config import MutatorSettings
from evolve.mutators.base import Mutation, MutationContext, Mutator, NewIdeas
from evolve.mutators.llm.ideas import clean_idea, read_ideas
from evolve.mutators.llm.mutators import IdeateMutator, LLMMutator
from evolve.mutators.llm.patch import apply_reply
from evolve.mutators.llm.prompting import PromptRenderer, RenderedPrompt, built_in_prompt
from evolve.mutators.llm.reply import UnusableReply
from evolve.mutators.plugin import PluginMutator
from evolve.mutators.shape_dispatch import ShapeDispatchMutator
from evolve.mutators.tuning.mutator import TuneMutator

__all__ = [
    "Mutation",
    "MutationContext",
    "Mutator",
    "NewIdeas",
    "PromptRenderer",
    "RenderedPrompt",
    "ShapeDispatchMutator",
    "UnusableReply",
    "apply_reply",
    "built_in_prompt",
    "clean_idea",
    "create_mutator",
    "read_ideas",
]

_CLASSES: dict[str, type[Mutator]] = {"ideate": IdeateMutator, "tune": TuneMutator}


def create_mutator(name: str, settings: MutatorSettings) -> Mutator:
    """Return the mutator that the settings describe under a name."""
    kind = PluginMutator if settings.python else _CLASSES.get(name, LLMMutator)
    return kind(name, settings)
