"""Gathers what a prompt may see. Its size does not grow with the campaign."""

from itertools import islice

from evolve.campaign.state import State
from evolve.config import MutatorSettings
from evolve.mutators import Brief, Failure, Kernel, Trial
from evolve.population import TAGS, Island
from evolve.records import Backend, Idea, Outcome, Plan, Verdict
from evolve.source import DEVICE_BACKENDS
from evolve.store import History

_IDEAS_SHOWN = 5
_TRIALS_SHOWN = 8
_LONGEST_REPLY_SHOWN = 20_000


def brief(state: State, island: Island, plan: Plan) -> Brief:
    kernels = [_kernel(state, parent) for parent in plan.parents]
    return Brief(
        problem=state.history.problem,
        bench=state.history.bench,
        backend=_backend(state.history, island, plan),
        tags=island.settings.tags,
        known_tags=tuple(dict.fromkeys(TAGS + island.settings.tags)),
        count=island.mutators.get("ideate", MutatorSettings()).ideas,
        idea=plan.idea or Idea(""),
        parent=kernels[0] if kernels else None,
        mate=kernels[1] if len(kernels) > 1 else None,
        tried=_tried(state.history, plan.parents[0]) if plan.parents else (),
        failure=_failure(state, plan.repairs) if plan.repairs else None,
    )


def _backend(history: History, island: Island, plan: Plan) -> Backend:
    """The island's, if it names one. Otherwise a kernel stays in the language that it is in."""
    written_in = history.candidates[plan.parents[0]].backend if plan.parents else None
    follows = island.settings.backend is None and written_in in DEVICE_BACKENDS[history.bench.device]
    return written_in if written_in and follows else island.backend


def _kernel(state: State, candidate: str) -> Kernel:
    history = state.history
    verdict = history.verdict(candidate) or Verdict(ok=False)
    plans = (
        one.plan for one in history.ancestry(candidate) if one.plan.mutator not in ("seed", "tune", "repair")
    )
    ideas = list(islice((plan.idea for plan in plans if plan.idea), _IDEAS_SHOWN))
    return Kernel(
        id=candidate,
        source=state.source_of(candidate),
        time_us=verdict.time_us,
        timings=verdict.timings,
        ideas=tuple(reversed(ideas)),
        kernels=verdict.kernels,
        peak_bytes=verdict.peak_bytes,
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
