"""Gathers what a prompt may see. Its size does not grow with the campaign."""

from itertools import islice

from evolve.campaign.state import State
from evolve.config import MutatorSettings
from evolve.mutators import Brief, Failure, Kernel, Trial
from evolve.population import TAGS, Island
from evolve.records import Idea, Outcome, Plan
from evolve.store import History

_IDEAS_SHOWN = 5
_TRIALS_SHOWN = 8
_LONGEST_REPLY_SHOWN = 20_000


def brief(state: State, island: Island, plan: Plan) -> Brief:
    kernels = [_kernel(state, parent) for parent in plan.parents]
    return Brief(
        problem=state.history.problem,
        bench=state.history.bench,
        backend=island.backend,
        tags=island.settings.tags,
        known_tags=tuple(dict.fromkeys(TAGS + island.settings.tags)),
        count=island.mutators.get("ideate", MutatorSettings()).ideas,
        idea=plan.idea or Idea(""),
        parent=kernels[0] if kernels else None,
        mate=kernels[1] if len(kernels) > 1 else None,
        tried=_tried(state.history, plan.parents[0]) if plan.parents else (),
        failure=_failure(state, plan.repairs) if plan.repairs else None,
    )


def _kernel(state: State, candidate: str) -> Kernel:
    history = state.history
    verdict = history.verdict(candidate)
    plans = (
        one.plan for one in history.ancestry(candidate) if one.plan.mutator not in ("seed", "tune", "repair")
    )
    ideas = list(islice((plan.idea for plan in plans if plan.idea), _IDEAS_SHOWN))
    timings = verdict.timings if verdict else ()
    return Kernel(
        candidate, state.source_of(candidate), history.time_us(candidate), timings, tuple(reversed(ideas))
    )


def _tried(history: History, parent: str) -> tuple[Trial, ...]:
    """The latest ideas that were tried on the parent, or on the kernels that it was tuned from."""
    structure = history.candidates[parent].structure
    trials: list[Trial] = []
    for ancestor in history.ancestry(parent):
        if ancestor.structure != structure:
            break
        plans = (plan for plan in reversed(history.children.get(ancestor.id, [])) if plan.mutator != "tune")
        found = (
            Trial(plan.idea, result) for plan in plans if plan.idea and (result := _result(history, plan))
        )
        trials += islice(found, _TRIALS_SHOWN - len(trials))
    return tuple(reversed(trials))


def _result(history: History, plan: Plan) -> str | None:
    attempt = history.outcome(plan.id)
    if attempt.outcome in (Outcome.WAITING, Outcome.PENDING):
        return "not known yet."
    if attempt.outcome is Outcome.REJECTED:
        return f"rejected ({(attempt.reason or '').splitlines()[0][:200]})."
    time_us = history.time_us(attempt.candidate) if attempt.candidate else None
    return f"{time_us:.1f} µs before tuning." if time_us else None


def _failure(state: State, failed: str) -> Failure:
    attempt = state.history.attempts[failed]
    if attempt.outcome is Outcome.REJECTED:
        return Failure(attempt.reason or "", None)
    return Failure(
        attempt.reason or "", state.store.text(state.history.replies[failed].text)[-_LONGEST_REPLY_SHOWN:]
    )
