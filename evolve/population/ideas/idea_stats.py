"""Tracks what each idea cost and gained, including its repairs, follow-ups and tuning."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from evolve.core.events import Handlers
from evolve.core.records import (
    Attempt,
    Candidate,
    Evaluation,
    Idea,
    Inheritance,
    Plan,
    Reply,
    SelfReport,
    TrialStats,
    Verdict,
)
from evolve.core.roles import Role

WINDOW = 40  # the search uses only this many of the latest trials, since a good tag's gains run out
_SURE_GAIN = 1.03  # beyond the noise of a single timing
_SIBLINGS_KEPT = 8
_WINS_KEPT = 12
_ANCESTORS_SEEN = 64
_ANCESTRIES_KEPT = 32


@dataclass(slots=True, eq=False)
class Trial:
    """One implementation of an idea on one parent."""

    plan: Plan
    base: str  # the parent's structure
    model: str | None = None
    usd: float = 0.0
    in_flight: int = 0
    follow_ups: int = 0
    best: str | None = None  # the fastest candidate that came of it
    time_us: float = math.inf  # that candidate's
    gain: float = 0.0  # the parent's best time over that candidate's
    won: bool = False
    repeated: bool = False  # since it won, its idea has been tried again

    @property
    def idea(self) -> Idea:
        assert self.plan.idea
        return self.plan.idea

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags that get the credit.

        A crossover carries its parents' tags, but tries none of their ideas.
        """
        return ("crossover",) if len(self.plan.parents) > 1 else self.idea.tags


@dataclass(frozen=True)
class Ancestry:
    """The structures and ideas that led to a kernel."""

    structures: set[str]
    ideas: list[Idea]  # the latest first


def tally(trials: Iterable[Trial]) -> TrialStats:
    """Return the totals of some trials."""
    listed = list(trials)
    gains = [math.log(trial.gain) for trial in listed if trial.won]
    return TrialStats(len(listed), len(gains), sum(gains), sum(trial.usd for trial in listed))


def combined(*tallies: TrialStats) -> TrialStats:
    """Return the sum of several totals."""
    return TrialStats(
        sum(stats.trials for stats in tallies),
        sum(stats.wins for stats in tallies),
        sum(stats.log_gain for stats in tallies),
        sum(stats.usd for stats in tallies),
    )


def _is_dispatcher(plan: Plan) -> bool:
    """Return whether a plan is a shape dispatcher's, which tries no idea that an LLM could be given.

    What a user adds has one parent at most.
    """
    return plan.added and len(plan.parents) > 1


class IdeaStats:
    """The trials of all ideas, derived from the log.

    Gains are ratios of speed-ups over eager on one bench, so they hold on another bench, and under drift.
    """

    def __init__(self) -> None:
        self.trials: list[Trial] = []
        self.inherited: dict[str, TrialStats] = {}  # by tag
        self.wins: deque[Trial] = deque(maxlen=_WINS_KEPT)
        self.latest_by_tag: dict[str, deque[Trial]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self.latest_by_llm: dict[str, deque[Trial]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self.latest_on: dict[str, list[Trial]] = {}  # by the parent's structure
        self.ancestry = lru_cache(_ANCESTRIES_KEPT)(self._ancestry)  # a prompt asks for the same few
        self._by_attempt: dict[str, Trial] = {}
        self._by_structure: dict[str, Trial | None] = {}  # the trial that first made it
        self._candidates: dict[str, Candidate] = {}
        self._speedups: dict[str, dict[str, float]] = defaultdict(dict)  # the best, by bench and structure

    def trial_of(self, attempt: str) -> Trial | None:
        """Return the trial that an attempt belongs to, if any."""
        return self._by_attempt.get(attempt)

    def structure_of(self, candidate: str) -> str:
        """Return a kernel's structure."""
        return self._candidates[candidate].structure

    def has_won(self, structure: str) -> bool:
        """Return whether the trial that made a structure beat its parent."""
        return bool((trial := self._by_structure.get(structure)) and trial.won)

    def _ancestry(self, candidate: str) -> Ancestry:
        """Return what went into a kernel, over its most recent ancestors."""
        lineage = [self._candidates[candidate]]
        while lineage[-1].plan.parents and len(lineage) < _ANCESTORS_SEEN:
            lineage.append(self._candidates[lineage[-1].plan.parents[0]])
        ideas = [
            ancestor.plan.idea
            for ancestor in lineage
            if ancestor.plan.idea and ancestor.plan.role not in (Role.SEED, Role.TUNE)
        ]
        mates = [self._candidates[mate] for ancestor in lineage for mate in ancestor.plan.parents[1:]]
        # A repair has the idea of the kernel that it mends.
        return Ancestry({ancestor.structure for ancestor in lineage + mates}, [*dict.fromkeys(ideas)])

    def by_tag(self) -> dict[str, TrialStats]:
        """Return each tag's totals over the whole campaign, with what it inherited."""
        groups = defaultdict(list)
        for trial in self.trials:
            for tag in trial.tags:
                groups[tag].append(trial)
        return {
            tag: combined(tally(groups[tag]), self.inherited.get(tag, TrialStats()))
            for tag in [*groups, *self.inherited]
        }

    def handlers(self) -> Handlers:
        """Return the method that takes in each kind of record."""
        return {
            Inheritance: self._on_inheritance,
            Candidate: self._on_candidate,
            Attempt: self._on_attempt,
            Plan: self._on_plan,
            Reply: self._on_reply,
            SelfReport: self._on_self_report,
            Evaluation: self._on_evaluation,
        }

    def _on_inheritance(self, inheritance: Inheritance) -> None:
        for tag, learnt in inheritance.tags.items():
            self.inherited[tag] = combined(learnt, self.inherited.get(tag, TrialStats()))

    def _on_candidate(self, candidate: Candidate) -> None:
        trial = self._by_attempt.get(candidate.plan.id)
        self._candidates[candidate.id] = candidate
        self._by_structure.setdefault(candidate.structure, trial)
        if trial and trial.plan.id == candidate.plan.id:
            trial.plan = candidate.plan  # an equal one, so that only one stays in memory

    def _on_self_report(self, report: SelfReport) -> None:
        """Give the credit to the idea that the reply says it carried out."""
        trial = self._by_attempt.get(report.attempt)
        if trial and report.idea and trial.plan.id == report.attempt:
            for tag in trial.tags:
                if trial in self.latest_by_tag[tag]:
                    self.latest_by_tag[tag].remove(trial)
            trial.plan = replace(trial.plan, idea=report.idea)
            for tag in trial.tags:
                self.latest_by_tag[tag].append(trial)

    def _on_attempt(self, attempt: Attempt) -> None:
        if trial := self._by_attempt.get(attempt.id):
            trial.in_flight -= 1

    def _on_plan(self, plan: Plan) -> None:
        if earlier := plan.repairs or plan.follows or (plan.on_draft and plan.continues):
            trial = self._by_attempt.get(earlier)
        elif plan.parents and plan.idea and plan.role is not Role.TUNE and not _is_dispatcher(plan):
            trial = self._start_trial(plan)
        else:
            return
        if trial:
            self._by_attempt[plan.id] = trial
            trial.in_flight += 1
            trial.follow_ups += plan.follows is not None

    def _start_trial(self, plan: Plan) -> Trial:
        trial = Trial(plan, self._candidates[plan.parents[0]].structure)
        self.trials.append(trial)
        for win in self.wins:
            if not win.repeated and win.idea.text in trial.idea.text:
                win.repeated = True
        for tag in trial.tags:
            self.latest_by_tag[tag].append(trial)
        siblings = self.latest_on.setdefault(trial.base, [])
        siblings.append(trial)
        del siblings[:-_SIBLINGS_KEPT]
        return trial

    def _on_reply(self, reply: Reply) -> None:
        trial = self._by_attempt.get(reply.attempt)
        if trial is None:
            return
        trial.usd += reply.usd or 0
        if reply.attempt == trial.plan.id:
            trial.model = reply.model
            if reply.llm:
                self.latest_by_llm[reply.llm].append(trial)

    def _on_evaluation(self, evaluation: Evaluation) -> None:
        verdict = evaluation.verdict
        if not (verdict.time_us and verdict.speedup) or verdict.unsettled_us:
            return
        candidate, speedups = self._candidates[evaluation.candidate], self._speedups[evaluation.bench]
        trial = self._by_attempt.get(candidate.plan.id)
        if candidate.plan.role is Role.TUNE:
            trial = self._by_structure[candidate.structure]
        if trial and (gain := self._gain(verdict, trial.base, speedups)) > trial.gain:
            trial.best, trial.time_us, trial.gain = candidate.id, verdict.time_us, gain
            if not trial.won and gain > (1 if verdict.confirmed else _SURE_GAIN):
                trial.won = True
                self.wins.append(trial)
        speedups[candidate.structure] = max(verdict.speedup, speedups.get(candidate.structure, 0))

    def _gain(self, verdict: Verdict, base: str, speedups: dict[str, float]) -> float:
        """Return the gain over a structure's best setting; from a paired timing, if that was the elite."""
        for gain in verdict.gains[-1:]:
            if gain.kernel in self._candidates and self._candidates[gain.kernel].structure == base:
                return gain.ratio
        return (verdict.speedup or 0) / speedups.get(base, math.inf)
