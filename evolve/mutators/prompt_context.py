"""Gathers what a prompt may see. Its size does not grow with the campaign."""

import difflib
import random
from functools import lru_cache
from itertools import islice

from evolve.backends import DEVICE_BACKENDS
from evolve.core import diagnosis, floors
from evolve.core.blocks import fixed_lines
from evolve.core.knobs import Knobs
from evolve.core.outcomes import Outcome
from evolve.core.records import Candidate, Idea, Plan, Verdict
from evolve.core.roles import Role
from evolve.core.speedup import why_cannot_win, why_unsettled
from evolve.core.units import format_time
from evolve.mutators.base import CampaignView, MutationContext
from evolve.mutators.digest import build_digest, describe_result
from evolve.mutators.llm.variables import (
    DraftSummary,
    FailedAttempt,
    KernelSummary,
    PromptContext,
    Sibling,
    Win,
)
from evolve.population import TAGS, WINS_AT_ONCE, Island, draw_tags, ideas_for
from evolve.store import History

_IDEAS_SHOWN = 5
_TAGS_SHOWN = 3
_SETTINGS_SHOWN = 12
_LONGEST_DIFF = 12_000  # a longer one is left out, since its start alone would mislead
_LONGEST_REPLY_SHOWN = 20_000


def build_prompt_context(context: MutationContext) -> PromptContext:
    """Return the variables that a template, or a Python mutator, gets for an attempt."""
    campaign, island, plan, rng = context.campaign, context.island, context.plan, context.rng
    kernels = [_summarise_kernel(campaign, parent) for parent in plan.parents]
    backend, history = _backend(campaign.history, island, plan), campaign.history
    reply, source = history.replies.get(plan.earlier or ""), context.current_source
    is_continued = reply is not None and plan.earlier in history.prompts
    shows_wins = plan.parents and island.strategy.shows_others and not (plan.repairs or plan.is_new_design)
    return PromptContext(
        problem=campaign.history.problem,
        bench=campaign.history.bench,
        backend=backend,
        tags=island.tags,
        known_tags=tuple(dict.fromkeys(TAGS + island.tags)),
        count=island.settings_of(Role.IDEATE).ideas,
        idea=plan.idea or Idea(""),
        parent=kernels[0] if kernels else None,
        mate=kernels[1] if len(kernels) > 1 else None,
        tried=_tried(campaign, plan.parents[0]) if plan.parents else (),
        failure=_failure(campaign, plan.repairs) if plan.repairs else None,
        notes=campaign.history.setup.notes,
        wins=_wins(campaign, island, plan) if shows_wins else (),
        promising=_promising_tags(campaign, island, backend, rng) if plan.role is Role.IDEATE else (),
        stalled=island.is_stalled,
        max_slowdown=campaign.history.max_slowdown if campaign.history.seed() else None,
        backends=island.backends,
        floors_us=tuple(
            None if floors.is_beaten(shape) else floors.floor_us(shape) for shape in history.bench.shapes
        ),
        digest=build_digest(context),
        keeps_idea=plan.keeps_idea,
        near_floor=island.is_near_floor,
        tools=island.conversations.may_refine(plan),
        builds=island.settings_of(Role.REFINE).turns,
        continued=is_continued,
        has_source=bool(
            is_continued and reply and source and source.strip() in campaign.store.text(reply.text)
        ),
        draft=DraftSummary(source or "", history.outcome(plan.earlier or "").reason or "")
        if plan.on_draft
        else None,
    )


def _backend(history: History, island: Island, plan: Plan) -> str:
    """Return the main language: the island's if it names one, and otherwise the parent's."""
    written_in = history.candidates[plan.parents[0]].backend if plan.parents else None
    follows = island.settings.backend is None and written_in in DEVICE_BACKENDS[history.bench.device]
    return written_in if written_in and follows else island.backends[0]


def _summarise_kernel(campaign: CampaignView, candidate: str) -> KernelSummary:
    history = campaign.history
    verdict = history.verdict(candidate) or Verdict(ok=False)
    ideas = campaign.population.idea_stats.ancestry(candidate).ideas
    source = campaign.source_of(candidate)
    return KernelSummary(
        id=candidate,
        source=source,
        time_us=verdict.time_us,
        timings=verdict.timings,
        ideas=tuple(reversed(ideas[:_IDEAS_SHOWN])),
        kernels=verdict.kernels,
        peak_bytes=verdict.peak_bytes,
        tolerance_used=verdict.tolerance_used,
        unlisted_timings=verdict.unlisted_timings,
        barred=why_cannot_win(verdict, history.max_slowdown),
        unsettled=why_unsettled(verdict),
        has_fixed_lines=bool(fixed_lines(source)),
        floor_shares=tuple(
            None
            if floors.is_beaten(shape, timing.time_us)
            else min(1, floors.floor_us(shape) / timing.time_us)
            for shape, timing in zip(history.bench.shapes, verdict.timings, strict=False)
        ),
        diagnosis=_diagnosis(campaign, history.candidates[candidate]),
        tuning=_tuning(campaign, history.candidates[candidate]),
    )


def _diagnosis(campaign: CampaignView, kernel: Candidate) -> tuple[str, ...]:
    """Return what bounds a kernel, with the knobs that were different when that was measured."""
    history = campaign.history
    if not (found := history.diagnoses.get((history.bench.key, kernel.structure))):
        return ()
    paragraphs = diagnosis.describe(found, history.bench)
    if paragraphs and found.candidate != kernel.id:
        changed = _knobs(campaign.source_of(kernel.id)).describe(
            _knobs(campaign.source_of(found.candidate)).setting
        )
        paragraphs.append(f"That was measured at another setting: {changed}.")
    return tuple(paragraphs)


def _tuning(campaign: CampaignView, kernel: Candidate) -> tuple[str, ...]:
    """Return how the first and the latest other settings of a kernel's knobs did."""
    history, lines = campaign.history, []
    others = [other for other in history.by_structure.get(kernel.structure, []) if other != kernel.id]
    for other in others[:1] + others[1:][1 - _SETTINGS_SHOWN :]:
        if verdict := history.verdict(other):
            changed = _knobs(campaign.source_of(kernel.id)).describe(
                _knobs(campaign.source_of(other)).setting
            )
            result = format_time(verdict.time_us) if verdict.time_us else f"rejected at {verdict.stage}"
            lines.append(f"{changed}: {result}")
    return tuple(lines)


_knobs = lru_cache(maxsize=64)(Knobs)


def _tried(campaign: CampaignView, parent: str) -> tuple[Sibling, ...]:
    """Return the latest ideas that were tried on the parent, at any setting of its knobs."""
    trials = campaign.population.idea_stats.latest_on.get(campaign.history.candidates[parent].structure, [])
    finished = (trial for trial in trials if not (trial.in_flight or trial.plan.is_new_design))
    return tuple(
        dict.fromkeys(Sibling(trial.idea, describe_result(campaign.history, trial)) for trial in finished)
    )


def _wins(campaign: CampaignView, island: Island, plan: Plan) -> tuple[Win, ...]:
    """Return recent wins that the parent lacks: those that the plan asks for first, then the largest."""
    history, population, parent = campaign.history, campaign.population, plan.parents[0]
    ancestors = population.idea_stats.ancestry(parent).structures
    wins: dict[Idea, Win] = {}
    asked = plan.idea.text if plan.idea else ""
    for trial in sorted(
        population.idea_stats.wins, key=lambda trial: (trial.idea.text not in asked, -trial.gain)
    ):
        assert trial.best
        child, idea = history.candidates[trial.best], trial.idea
        within_reach = not population.has_isolated_islands or population.island_of(trial.plan) is island
        is_new = child.structure not in ancestors and idea not in wins and not trial.plan.is_new_design
        if (
            within_reach
            and is_new
            and child.backend == history.candidates[parent].backend
            and history.time_us(child.id)
        ):
            wins[idea] = Win(
                idea,
                trial.gain,
                _diff(campaign.source_of(trial.plan.parents[0]), campaign.source_of(child.id)),
            )
            if len(wins) == WINS_AT_ONCE:
                break
    return tuple(wins.values())


@lru_cache(maxsize=16)
def _diff(before: str, after: str) -> str:
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), n=1, lineterm="")
    text = "\n".join(islice(lines, 2, None))
    return text if len(text) <= _LONGEST_DIFF else ""


def _promising_tags(
    campaign: CampaignView, island: Island, backend: str, rng: random.Random
) -> tuple[str, ...]:
    idea_stats = campaign.population.idea_stats
    if not (idea_stats.wins or idea_stats.inherited or island.is_stalled):
        return ()  # with no results to go by, a draw would only pass chance off as advice
    tags = [tag for idea in ideas_for(backend) for tag in idea.tags] + list(island.tags)
    tags += [tag for trial in idea_stats.wins for tag in trial.tags if tag not in island.mutators]
    return tuple(draw_tags(idea_stats, tags, rng))[:_TAGS_SHOWN]


def _failure(campaign: CampaignView, failed: str) -> FailedAttempt:
    attempt = campaign.history.attempts[failed]
    if attempt.outcome is Outcome.REJECTED:
        return FailedAttempt(attempt.reason or "", None)
    return FailedAttempt(
        attempt.reason or "",
        campaign.store.text(campaign.history.replies[failed].text)[-_LONGEST_REPLY_SHOWN:],
    )
