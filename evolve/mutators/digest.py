"""Sums up a whole campaign for a prompt. Every list has a limit, so prompts do not grow with the campaign."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from evolve.backends import BACKENDS
from evolve.core.outcomes import Outcome
from evolve.core.records import Idea, Plan
from evolve.core.roles import Role
from evolve.core.speedup import why_cannot_win
from evolve.core.units import format_time
from evolve.mutators.base import MutationContext
from evolve.mutators.llm.variables import DesignSummary, Digest, Lesson, Note, Sibling
from evolve.population import Design, Trial
from evolve.store import History
from evolve.utils.text import one_line, summarise_failure

_FASTEST_DESIGNS, _FAILED_DESIGNS = 5, 3
_TRIALS_ELSEWHERE = 4
_IN_FLIGHT = 12
_NOTES_OF_ANCESTORS, _LATEST_NOTES = 3, 5
_LOOKED_AT = 32  # of the latest trials, notes or ancestors
_LONGEST_IDEA = 400


def build_digest(context: MutationContext) -> Digest:
    """Return what the campaign knows, as far as the island may see it."""
    lessons = tuple(Lesson(*lesson) for lesson in context.campaign.population.lessons.recurring())
    if not context.island.strategy.shows_others:
        return Digest(lessons=lessons)
    view = _View(context)
    in_flight = () if context.plan.repairs else view.in_flight()  # a repair must keep to its own idea
    return Digest(view.designs(), view.trials(), in_flight, view.notes(), lessons)


def describe_result(history: History, trial: Trial) -> str:
    """Return what came of a trial, in a sentence."""
    if trial.best:
        verdict = history.verdict(trial.best)
        barred = verdict and why_cannot_win(verdict, history.max_slowdown)
        return f"{trial.gain:.2f} times the speed{f', but it cannot win: {barred}' if barred else ''}."
    return _describe_attempt(history, trial.plan.id)


def _describe_attempt(history: History, attempt: str) -> str:
    ended = history.outcome(attempt)
    if caveat := history.caveat(ended.candidate or ""):
        return f"correct, but {caveat}."
    if time_us := history.time_us(ended.candidate or ""):
        return f"{format_time(time_us)}."
    if ended.reason and ended.outcome is not Outcome.BUILT:
        return f"{ended.outcome} ({summarise_failure(ended.reason, 200)})."
    return "not known yet."


class _View:
    """The campaign as one attempt sees it. With no migration, that is its own island alone."""

    def __init__(self, context: MutationContext) -> None:
        self._history, self._population = context.campaign.history, context.campaign.population
        self._island, self._plan = context.island, context.plan
        self._parent = self._history.candidates[self._plan.parents[0]] if self._plan.parents else None
        self._design = self._population.designs.of(self._parent.id) if self._parent else None

    def designs(self) -> tuple[DesignSummary, ...]:
        """Return the fastest designs, and the latest that never ran."""
        designs = self._population.designs
        fastest = (design for design in designs.fastest if self._sees(design.first.plan))
        failed = (
            design
            for design in reversed(designs.latest)
            if not design.best
            and self._sees(design.first.plan)
            and design.first.plan.id in self._history.attempts
        )
        shown = [*islice(fastest, _FASTEST_DESIGNS), *islice(failed, _FAILED_DESIGNS)]
        return tuple(map(self._summarise, shown))

    def trials(self) -> tuple[Sibling, ...]:
        """Return finished trials on the parent's design, and a few on others, but for those on the parent."""
        stats = self._population.idea_stats
        on_parent = stats.latest_on.get(self._parent.structure, []) if self._parent else []
        own = list(self._design.trials) if self._design else []

        def are_news(trials: Iterable[Trial]) -> list[Trial]:
            finished = (trial for trial in trials if not (trial.in_flight or trial.plan.is_new_design))
            return [trial for trial in finished if trial not in on_parent and self._sees(trial.plan)]

        others = [trial for trial in are_news(stats.trials[-_LOOKED_AT:]) if trial not in own]
        return tuple(
            Sibling(_shortened(trial.idea), describe_result(self._history, trial))
            for trial in others[-_TRIALS_ELSEWHERE:] + are_news(own)
        )

    def in_flight(self) -> tuple[str, ...]:
        """Return what other attempts are doing, and the ideas that wait for one."""
        islands = (
            [self._island] if self._population.has_isolated_islands else self._population.islands.values()
        )
        plans = [turn.plan for island in islands for turn in island.conversations.in_flight.values()]
        lines = [f"{self._place(plan)}: {_shortened(plan.idea).text}" for plan in plans if plan.idea]
        waiting = (branch.idea for island in islands for branch in island.idea_queue.branches)
        lines += [f"Waiting: {_shortened(idea).text}" for idea in waiting if idea != self._plan.idea]
        return tuple(lines[-_IN_FLIGHT:])

    def notes(self) -> tuple[Note, ...]:
        """Return the notes that came with the parent's ancestors, and the latest of any others."""
        reports = self._history.self_reports
        ancestors = self._history.ancestry(self._parent.id) if self._parent else ()

        def with_notes(attempts: Iterable[str]) -> Iterator[str]:
            noted = (id for id in islice(attempts, _LOOKED_AT) if id in reports and reports[id].note)
            return (id for id in noted if self._sees(self._history.plans[id]))

        attempts = chain(
            islice(with_notes(ancestor.plan.id for ancestor in ancestors), _NOTES_OF_ANCESTORS),
            islice(with_notes(id for id in reversed(reports) if not self._was_draft(id)), _LATEST_NOTES),
        )
        return tuple(
            Note(reports[id].note or "", _describe_attempt(self._history, id))
            for id in dict.fromkeys(attempts)
        )

    def _sees(self, plan: Plan) -> bool:
        return not self._population.has_isolated_islands or plan.island in (None, self._island.name)

    def _was_draft(self, attempt: str) -> bool:
        """Return whether an attempt's kernel went on to another turn, whose note replaces its own."""
        return self._history.outcome(attempt).draft is not None

    def _place(self, plan: Plan) -> str:
        if plan.is_new_design or not plan.parents:
            return "A new design"
        if plan.role is Role.REPAIR:
            return "A repair"
        is_same = (
            self._parent and self._history.candidates[plan.parents[0]].structure == self._parent.structure
        )
        return "On the current kernel" if is_same else "On another kernel"

    def _summarise(self, design: Design) -> DesignSummary:
        plan, best = design.first.plan, design.best
        return DesignSummary(
            idea=plan.idea or Idea(""),
            language=BACKENDS[design.first.backend].title or "PyTorch",
            time_us=best.time_us if best else None,
            is_confirmed=bool(best and best.confirmed),
            failure=None if best else _describe_attempt(self._history, plan.id),
            trials=design.trial_count,
            is_current=design is self._design,
        )


def _shortened(idea: Idea) -> Idea:
    return idea if len(idea.text) <= _LONGEST_IDEA else Idea(one_line(idea.text, _LONGEST_IDEA), idea.tags)
