"""The mutators that prompt an LLM. They differ in their templates, and in what they read from the reply."""

from dataclasses import replace

from evolve.core.records import Idea, SelfReport
from evolve.core.roles import Role, role_of
from evolve.mutators.base import CampaignView, Mutation, MutationContext, MutationResult, Mutator, NewIdeas
from evolve.mutators.llm.ideas import read_ideas, read_self_report
from evolve.mutators.llm.patch import apply_reply, holds_code
from evolve.mutators.prompt_context import build_prompt_context


class LLMMutator(Mutator):
    """Asks for edits or a file: `edit`, `rewrite`, `crossover`, the turns, and a user's prompts."""

    def mutate(self, context: MutationContext) -> MutationResult:
        if context.reply is None:
            return context.campaign.prompts.render(self.name, self.settings, build_prompt_context(context))
        return self.read_reply(context.reply, context)

    def read_reply(self, reply: str, context: MutationContext) -> MutationResult:
        """Return what a reply holds, or raise UnusableReply.

        A later turn may hold no code. That submits the draft, or declines to change a kernel that was timed.
        """
        plan, source = context.plan, context.current_source
        if (plan.on_draft or plan.continues) and self.self_report(context) and not holds_code(reply):
            return Mutation(source) if plan.on_draft and source else None
        return Mutation(apply_reply(reply, source))

    def self_report(self, context: MutationContext) -> SelfReport | None:
        """A user's idea stands, and so does one under repair. A template that shows no idea keeps its tag."""
        plan = context.plan
        if not (report := read_self_report(context.reply or "", plan.id)) or not report.idea:
            return report
        if plan.keeps_idea or plan.repairs in context.campaign.history.self_reports or plan.repair_depth > 1:
            return replace(report, idea=None)
        planned = plan.idea.tags if plan.idea else ()
        tags = (*planned, *report.idea.tags) if planned == (self.name,) else report.idea.tags or planned
        return replace(report, idea=Idea(report.idea.text, tags))

    def credited_idea(self, campaign: CampaignView, planned: Idea | None) -> Idea | None:
        """Credit the template itself if it leaves the idea out, since the LLM then never sees that."""
        # A translation's idea only describes its prompt, so it stands.
        is_given_an_idea = role_of(self.name) in (Role.EDIT, Role.REWRITE)
        if is_given_an_idea and not campaign.prompts.uses("idea", self.name, self.settings):
            return Idea(f"The prompt of the mutator {self.name}.", (self.name,))
        return planned


class IdeateMutator(LLMMutator):
    """Asks for ideas in words, for later attempts to implement."""

    def read_reply(self, reply: str, context: MutationContext) -> MutationResult:
        return NewIdeas(read_ideas(reply, self.settings.ideas))

    def self_report(self, context: MutationContext) -> None:
        return None
