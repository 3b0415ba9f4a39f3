"""The mutators that prompt an LLM. They differ in their templates, and in what they read from the reply."""

from evolve.core.records import Idea
from evolve.core.roles import Role, role_of
from evolve.mutators.base import CampaignView, Mutation, MutationContext, MutationResult, Mutator, NewIdeas
from evolve.mutators.llm.ideas import read_ideas
from evolve.mutators.llm.patch import apply_reply
from evolve.mutators.prompt_context import build_prompt_context


class LLMMutator(Mutator):
    """Asks for edits or a whole file: `edit`, `rewrite`, `crossover`, `repair` and a user's prompts."""

    def mutate(self, context: MutationContext) -> MutationResult:
        if context.reply is None:
            return context.campaign.prompts.render(self.name, self.settings, build_prompt_context(context))
        return self.read_reply(context.reply, context)

    def read_reply(self, reply: str, context: MutationContext) -> MutationResult:
        """Return what a reply holds, or raise UnusableReply."""
        return Mutation(apply_reply(reply, context.parent_source))

    def credited_idea(self, campaign: CampaignView, planned: Idea | None) -> Idea | None:
        """Credit the template itself if it leaves the idea out, since the LLM then never sees that."""
        # A translation's idea only describes its prompt, so it stands.
        is_given_an_idea = role_of(self.name) in (Role.EDIT, Role.REWRITE)
        if is_given_an_idea and not campaign.prompts.shows_idea(self.name, self.settings):
            return Idea(f"The prompt of the mutator {self.name}.", (self.name,))
        return planned


class IdeateMutator(LLMMutator):
    """Asks for ideas in words, for later attempts to implement."""

    def read_reply(self, reply: str, context: MutationContext) -> MutationResult:
        return NewIdeas(read_ideas(reply, self.settings.ideas))
