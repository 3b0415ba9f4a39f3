"""All the islands of a campaign, derived from its log, with the migrations and restarts between them."""

import random
from collections import Counter, defaultdict
from dataclasses import replace

from evolve.backends import DEVICE_BACKENDS
from evolve.config import Settings
from evolve.core.events import Handlers
from evolve.core.floors import share_of_floor
from evolve.core.outcomes import Outcome
from evolve.core.records import (
    Attempt,
    Bench,
    Candidate,
    Diagnosis,
    Evaluation,
    FailureKind,
    Inheritance,
    Inspection,
    Migration,
    Plan,
    Prompt,
    Reply,
    Restart,
    SelfReport,
    Verdict,
)
from evolve.core.speedup import can_win
from evolve.population.designs import Designs
from evolve.population.ideas.bandit import draw_tags
from evolve.population.ideas.idea_stats import IdeaStats
from evolve.population.ideas.playbook import ideas_for
from evolve.population.island import Island
from evolve.population.lessons import Lessons
from evolve.population.members import Member
from evolve.population.round_robin import WeightedRoundRobin
from evolve.population.selection import Selector
from evolve.population.turns import Turn
from evolve.utils.plugins import Plugins

_TAGS_AFTER_RESTART = 3


class Population:
    """The islands and what passes between them. Each record must reach `idea_stats` before it comes here."""

    def __init__(self, settings: Settings, bench: Bench, plugins: Plugins) -> None:
        self.idea_stats = IdeaStats()
        self.designs = Designs()
        self.lessons = Lessons()
        self.has_isolated_islands = settings.migration.topology == "none"
        self.islands = {
            island.name: Island(
                island,
                settings.mutators_of(island),
                [island.backend] if island.backend else DEVICE_BACKENDS[bench.device],
                self.idea_stats,
                self.designs,
                Selector(island.selection, island.lexicase, plugins),
                has_ranges=bool(bench.ranges),
                is_isolated=self.has_isolated_islands,
            )
            for island in settings.islands
        }
        self._migration = settings.migration
        self._max_slowdown = settings.fitness.max_slowdown
        self._bench = bench
        self._prompting = WeightedRoundRobin(dict.fromkeys(self.islands, 1))
        self._tuning = WeightedRoundRobin(dict.fromkeys(self.islands, 1))
        self._plans: dict[str, Plan] = {}  # unfinished
        self._candidates: dict[str, Candidate] = {}
        self._timed: dict[str, Member] = {}
        self._tags: dict[str, tuple[str, ...]] = {}  # by structure
        self._arrived: dict[str, set[str]] = defaultdict(set)  # elites, by island
        self._since_migration: Counter[str] = Counter()

    def island_of(self, plan: Plan) -> Island:
        """Return a plan's island. The first island adopts the work of any that the settings have dropped."""
        return self.islands.get(plan.island or "") or next(iter(self.islands.values()))

    def by_priority(self, *, prompting: bool) -> list[Island]:
        """Return the islands, starting with the next one due a prompt, or else a mutator that needs none."""
        return [self.islands[name] for name in (self._prompting if prompting else self._tuning).order()]

    def handlers(self) -> Handlers:
        """Return the method that takes in each kind of record."""
        return {
            Prompt: self._on_prompt,
            Reply: self._on_reply,
            SelfReport: self._on_self_report,
            Candidate: self._on_candidate,
            Diagnosis: self._on_diagnosis,
            Inheritance: self._on_inheritance,
            Inspection: self._on_inspection,
            Migration: self._on_migration,
            Plan: self._on_plan,
            Attempt: self._on_attempt,
            Evaluation: self._on_evaluation,
            Restart: self._on_restart,
        }

    def _turn(self, attempt: str) -> Turn | None:
        plan = self._plans.get(attempt)
        return self.island_of(plan).conversations.in_flight.get(attempt) if plan else None

    def _on_prompt(self, prompt: Prompt) -> None:
        if turn := self._turn(prompt.attempt):
            turn.llm, turn.is_external = prompt.llm, prompt.llm is None

    def _on_reply(self, reply: Reply) -> None:
        if turn := self._turn(reply.attempt):
            turn.llm, turn.is_repairable = reply.llm, reply.is_repairable

    def _on_self_report(self, report: SelfReport) -> None:
        if turn := self._turn(report.attempt):
            turn.plan, turn.tool = replace(turn.plan, idea=report.idea or turn.plan.idea), report.tool

    def _on_candidate(self, candidate: Candidate) -> None:
        self._candidates[candidate.id] = candidate
        self._tags.setdefault(candidate.structure, candidate.plan.idea.tags if candidate.plan.idea else ())
        self.designs.add(candidate)

    def _on_diagnosis(self, diagnosis: Diagnosis) -> None:
        if diagnosis.bench == self._bench.key:
            self.designs.diagnosed.add(self._candidates[diagnosis.candidate].structure)

    def _on_inheritance(self, inheritance: Inheritance) -> None:
        self.lessons.inherit(inheritance.lessons)

    def _on_inspection(self, inspection: Inspection) -> None:
        if inspection.fault and inspection.bench == self._bench.key:
            self.designs.expel(inspection.candidate)
            self._timed.pop(inspection.candidate, None)
            for island in self.islands.values():
                island.members.expel(inspection.candidate)

    def _on_migration(self, migration: Migration) -> None:
        self._since_migration[migration.origin] = 0
        if migration.destination in self.islands and migration.candidate in self._timed:
            self._admit(self.islands[migration.destination], self._timed[migration.candidate])

    def _on_plan(self, plan: Plan) -> None:
        if plan.island is not None:
            self._plans[plan.id] = plan
            home = self.island_of(plan)
            home.started(plan, self._parent_of(plan))
            if (trial := self.idea_stats.trial_of(plan.id)) and trial.plan is plan and not plan.is_new_design:
                self.designs.started(trial)
            if not (plan.added or plan.on_draft):
                (self._tuning if plan.mutator in home.tuning_quota else self._prompting).advance(home.name)

    def _on_attempt(self, attempt: Attempt) -> None:
        if plan := self._plans.pop(attempt.id, None):
            self.island_of(plan).finished(plan, attempt, self._parent_of(plan))
        if attempt.draft and attempt.outcome is Outcome.REJECTED:
            self.lessons.learn(attempt.reason or "")

    def _on_evaluation(self, evaluation: Evaluation) -> None:
        candidate, verdict = self._candidates[evaluation.candidate], evaluation.verdict
        if verdict.failure is FailureKind.ERROR and self._turn(candidate.plan.id):
            self.lessons.learn(verdict.reason or "")
        if evaluation.bench != self._bench.key:
            return
        if candidate.plan.island is None:
            homes = [island for island in self.islands.values() if island.accepts(candidate.backend)]
        else:
            homes = [home := self.island_of(candidate.plan)]
            home.evaluations += 1
            self._since_migration[home.name] += 1
            if candidate.plan.mutator in home.tuning_quota and (parent := self._parent_of(candidate.plan)):
                home.tuning_quota.judged(parent.time_us / verdict.time_us if verdict.time_us else 0)
        if verdict.time_us:
            member = self._timed[candidate.id] = self._as_member(candidate, verdict, verdict.time_us)
            self.designs.timed(member)
            for island in homes:
                self._admit(island, member)

    def _as_member(self, candidate: Candidate, verdict: Verdict, time_us: float) -> Member:
        times_us = tuple(timing.time_us for timing in verdict.timings)
        return Member(
            id=candidate.id,
            structure=candidate.structure,
            time_us=time_us,
            confirmed=can_win(verdict, self._max_slowdown),
            tags=self._tags[candidate.structure],
            candidate=candidate,
            design=self.designs.of(candidate.id).id,
            times_us=times_us if len(times_us) > 1 else (),
            floor_share=min(1, share_of_floor(self._bench, times_us) or 0),
        )

    def _on_restart(self, restart: Restart) -> None:
        island = self.islands.get(restart.island)
        if island is None:
            return
        island.stall = 0
        if restart.declared == island.settings.tags:
            island.tags = restart.tags
        if founder := self._timed.get(restart.candidate):
            self._admit(island, founder)
            island.idea_queue.drop_proposed_ideas()
            island.parents.focus = founder.design

    def _parent_of(self, plan: Plan) -> Member | None:
        return self._timed.get(plan.parents[0]) if plan.parents else None

    def _admit(self, island: Island, member: Member) -> None:
        if member.confirmed:
            self._arrived[island.name].add(member.id)
        island.admit(member)

    def migrations_due(self) -> list[Migration]:
        """Return the migrations that are due. An island with nothing new to send waits.

        An elite travels by reference, and stays at home too.
        """
        due = []
        for name, island in self.islands.items():
            if self._since_migration[name] >= self._migration.every:
                elites = [member for member in island.members if member.confirmed][: self._migration.elites]
                due += [
                    Migration(elite.id, name, destination)
                    for destination in self._neighbours(name)
                    for elite in elites
                    if elite.id not in self._arrived[destination]
                    and self.islands[destination].accepts(elite.candidate.backend)
                ]
        return due

    def restart_due(self, island: Island, rng: random.Random) -> Restart | None:
        """Return a restart, if an island has stalled for long enough.

        It starts from the most promising design within reach other than its elite's, if there is one.
        """
        settings, own = island.settings, island.members.elite
        if settings.strategy != "evolve" or not 0 < settings.restart <= island.stall or own is None:
            return None
        foreign = [] if self.has_isolated_islands else [design.best for design in self.designs.fastest]
        others = [
            member
            for member in [*island.members, *foreign]
            if member and member.design != own.design and island.accepts(member.candidate.backend)
        ]
        other_tags = (
            tag for idea in ideas_for(island.backends[0]) for tag in idea.tags if tag not in island.tags
        )
        tags = tuple(draw_tags(self.idea_stats, other_tags, rng))[:_TAGS_AFTER_RESTART]
        return Restart(
            island.name, min(others, key=island.parents.hoped_us, default=own).id, tags, settings.tags
        )

    def _neighbours(self, name: str) -> list[str]:
        names = list(self.islands)
        index = names.index(name)
        others = names[index + 1 :] + names[:index]
        return {"ring": others[:1], "full": others, "none": []}[self._migration.topology]
