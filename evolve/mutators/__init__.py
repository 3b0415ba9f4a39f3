"""The mutators, which turn an island's plan into a new kernel.

To add a built-in one, give it a row in `core/roles.py`. If it prompts an LLM, write its template as
`prompts/NAME.md`. Otherwise subclass `Mutator`, and list the class in `_CLASSES`.
"""

from evolve.config import MutatorSettings, needs_llm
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
    if settings.python:
        return PluginMutator(name, settings)
    if name not in _CLASSES and not needs_llm(name, settings):
        raise NotImplementedError(f"the built-in mutator {name} has no class in evolve.mutators._CLASSES")
    return _CLASSES.get(name, LLMMutator)(name, settings)
