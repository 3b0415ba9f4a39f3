"""A user's Python function as a mutator."""

from evolve.core.errors import UsageError
from evolve.core.limits import SOURCE_BYTES, excess
from evolve.mutators.base import Mutation, MutationContext, Mutator
from evolve.mutators.llm.ideas import clean_idea
from evolve.mutators.llm.patch import check_blocks
from evolve.mutators.llm.reply import UnusableReply
from evolve.mutators.prompt_context import build_prompt_context
from evolve.utils.plugins import blamed_on

_CALLS_FOR_SOMETHING_NEW = 20


class PluginMutator(Mutator):
    """Calls the function that the setting `python` names, until it returns a kernel that is new."""

    def mutate(self, context: MutationContext) -> Mutation | None:
        reference = self.settings.python or ""
        function, variables = context.campaign.plugins.load(reference), build_prompt_context(context)
        for _ in range(_CALLS_FOR_SOMETHING_NEW):
            with blamed_on(reference):
                answer = function(variables, context.rng)
            if answer is None:
                return None
            mutation = self._checked(answer, context.parent_source or "")
            if not context.is_known(mutation.source):
                return mutation
        return None

    def _checked(self, answer: object, parent: str) -> Mutation:
        """Return the function's answer as a mutation, or raise UsageError."""
        plugin = f"the plug-in {self.settings.python}"
        match answer:
            case str(source):
                idea = f"The mutator {self.name}."
            case (str(source), str(idea)):
                pass
            case _:
                raise UsageError(f"{plugin} must return source, (source, idea) or None, not {answer!r:.60}")
        if too_large := excess(source, SOURCE_BYTES):
            raise UsageError(f"{plugin}: its kernel {too_large}")
        try:
            check_blocks(parent, source)
        except UnusableReply as error:
            raise UsageError(f"{plugin}: {error}") from None
        return Mutation(source, clean_idea(idea, [self.name]))
