"""Renders a prompt on a real parent. Nothing is sent, and nothing stored."""

import logging
from dataclasses import replace
from pathlib import Path

from evolve.campaign.additions import find_island
from evolve.campaign.setup.resolved_config import ResolvedConfig, read_nonempty, warn_of_edits
from evolve.campaign.state import CampaignState
from evolve.config import MutatorSettings, needs_llm
from evolve.core.errors import UsageError, suggest
from evolve.core.outcomes import Outcome
from evolve.core.records import Bench, Plan
from evolve.core.roles import PROMPTED_MUTATORS, TRANSLATE, Role
from evolve.mutators import MutationContext, PromptRenderer, RenderedPrompt, clean_idea
from evolve.mutators.prompt_context import build_prompt_context
from evolve.population import Island
from evolve.store import Store

_BUILT_IN = (*PROMPTED_MUTATORS, TRANSLATE)
_log = logging.getLogger("evolve")


def preview(
    folder: Path,
    prompt: str,
    *,
    role: str | None = None,
    parent: str | None = None,
    idea: str | None = None,
    island: str | None = None,
    settings: Path | None = None,
) -> RenderedPrompt:
    """Return a rendered prompt.

    `prompt` is a mutator's name, or a template file that stands in for the mutator `role`.
    """
    with Store.open(folder) as store:
        resolved = ResolvedConfig.read(settings) if settings else None
        state = (
            CampaignState(store, resolved.settings, store.latest(Bench), resolved.plugins())
            if resolved
            else CampaignState.as_stored(store)
        )
        setup = resolved.setup if resolved else state.history.setup
        islands = [find_island(state, island)] if island else list(state.population.islands.values())
        home = next((option for option in islands if prompt in option.mutators), islands[0])
        mutator, mutator_settings, templates = _template(prompt, role, home, setup.templates)
        plan, rng = _plan(state, home, mutator, parent), state.rng("preview")
        if plan.is_new_design and not idea:
            plan = replace(plan, idea=home.design_brief())
        if plan.role is not Role.IDEATE and (idea or not plan.idea):
            plan = replace(plan, idea=clean_idea(idea, ()) if idea else home.next_idea(rng))
        context = build_prompt_context(MutationContext(state, home, plan, rng))
        context = replace(context, notes=setup.notes, continued=False, has_source=False)  # so it stands alone
        if not resolved and templates is setup.templates:
            warn_of_edits(setup)
        rendered = PromptRenderer(templates).render(mutator, mutator_settings, context)
        if context.parent and context.parent.source.strip() not in rendered.text:
            _log.warning(
                "This prompt never shows the kernel; `{{ parent.source }}` or parts/parent.md would."
            )
        return rendered


def mutator_for_file(file: Path, given: str | None) -> str:
    """Return the built-in mutator that a template file stands in for."""
    if given and given not in _BUILT_IN:
        raise UsageError(f"no built-in prompt is named '{given}'; {suggest(given, _BUILT_IN)}")
    return given or (file.stem if file.stem in _BUILT_IN else "edit")


def _template(
    prompt: str, role: str | None, island: Island, templates: dict[str, str]
) -> tuple[str, MutatorSettings, dict[str, str]]:
    names = [*_BUILT_IN, *(name for name, mutator in island.mutators.items() if needs_llm(name, mutator))]
    if prompt in names:
        if role:
            raise UsageError(f"--as goes with a file, and '{prompt}' is a mutator")
        return prompt, island.mutators.get(prompt, MutatorSettings()), templates
    path = Path(prompt)
    if not path.suffix and not path.exists():
        raise UsageError(
            f"'{prompt}' is neither a file nor a mutator with a prompt; {suggest(prompt, set(names))}"
        )
    return (
        mutator_for_file(path, role),
        MutatorSettings(prompt=prompt),
        {prompt: read_nonempty(path, "prompt file")},
    )


def _plan(state: CampaignState, island: Island, mutator: str, parent: str | None) -> Plan:
    history, draft = state.history, Plan("", island.name, mutator)
    if draft.role is Role.TRANSLATE:
        return draft
    chosen = history.find_candidate(parent).id if parent or draft.role is not Role.REPAIR else None
    if draft.role is Role.REPAIR:
        for attempt in reversed(history.attempts.values()):
            failed = history.plans[attempt.id]
            parents = (attempt.candidate,) if attempt.candidate else failed.parents[:1]
            is_failure = attempt.outcome in (Outcome.REJECTED, Outcome.UNUSABLE) and failed.idea
            if is_failure and chosen in (None, *parents):
                return replace(
                    draft, parents=parents, idea=failed.idea, repairs=attempt.id, on_draft=bool(attempt.draft)
                )
        raise UsageError("a repair prompt needs a failed attempt, and there is none to show it on")
    assert chosen
    if draft.role is not Role.CROSSOVER:
        return replace(draft, parents=(chosen,))
    if mate := next((member for member in island.members if member.id != chosen), None):
        return replace(draft, parents=(chosen, mate.id))
    raise UsageError("a crossover prompt needs two timed kernels, and the island has one")
