"""The interface that every mutator implements, with what it is given and what it can return."""

import random
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

from evolve.config import MutatorSettings
from evolve.core.records import Idea, Plan, SelfReport
from evolve.core.source import essence, fingerprint
from evolve.mutators.llm.prompting import PromptRenderer, RenderedPrompt
from evolve.population import Island, Population
from evolve.store import History, Store
from evolve.utils.plugins import Plugins


class CampaignView(Protocol):
    """What a mutator may read of a campaign."""

    store: Store
    history: History
    population: Population
    plugins: Plugins

    @property
    def prompts(self) -> PromptRenderer:
        """The built-in templates and the campaign's own."""

    def source_of(self, candidate: str) -> str:
        """Return a candidate's source."""


@dataclass(frozen=True)
class MutationContext:
    """One attempt, as its mutator sees it."""

    campaign: CampaignView
    island: Island
    plan: Plan  # with the parents and the idea
    rng: random.Random
    reply: str | None = None  # to the prompt that the mutator returned earlier

    @property
    def parent_source(self) -> str | None:
        """The first parent's source; None for a translation."""
        return self.campaign.source_of(self.plan.parents[0]) if self.plan.parents else None

    @property
    def current_source(self) -> str | None:
        """The source that edits apply to: the draft of the turn before, or else the first parent's."""
        draft = self.campaign.history.outcome(self.plan.earlier or "").draft
        return self.campaign.store.text(draft) if draft else self.parent_source

    def is_known(self, source: str) -> bool:
        """Return whether the campaign already has this code, up to comments and formatting."""
        return self.campaign.history.duplicate_of(fingerprint(source), essence(source)) is not None


@dataclass(frozen=True)
class Mutation:
    """A new kernel."""

    source: str
    idea: Idea | None = None  # what it changes, if the plan did not say


@dataclass(frozen=True)
class NewIdeas:
    """Ideas for later attempts to implement."""

    ideas: tuple[Idea, ...]


MutationResult = Mutation | NewIdeas | RenderedPrompt | None


class Mutator(ABC):
    """Turns a plan into a kernel.

    A mutator that needs an LLM returns a prompt, and is called again with the reply. That may be in another
    process, after `evolve tell` or a resume, so it must keep nothing in memory between the two calls.
    """

    def __init__(self, name: str, settings: MutatorSettings) -> None:
        self.name = name
        self.settings = settings

    @abstractmethod
    def mutate(self, context: MutationContext) -> MutationResult:
        """Return a kernel, ideas, a prompt, or None if it has nothing new for this parent.

        Raises UnusableReply if the reply holds nothing to use.
        """

    def self_report(self, context: MutationContext) -> SelfReport | None:
        """Return what the reply says of its own kernel, if anything."""
        return None

    def credited_idea(self, campaign: CampaignView, planned: Idea | None) -> Idea | None:
        """Return the idea that the lineage shows for an attempt that was planned with this one."""
        return planned
