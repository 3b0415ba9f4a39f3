"""All the islands of a campaign, derived from its log, with the migrations and restarts between them."""

import random
from collections import Counter, defaultdict

from evolve.backends import DEVICE_BACKENDS
from evolve.config import Settings
from evolve.core.events import Handlers
from evolve.core.outcomes import Outcome
from evolve.core.records import (
    Attempt,
    Bench,
    Candidate,
    Evaluation,
    Inspection,
    Migration,
    Plan,
    Prompt,
    Reply,
    Restart,
)
from evolve.core.speedup import can_win
from evolve.population.bandit import draw_tags
from evolve.population.idea_stats import IdeaStats
from evolve.population.island import Island
from evolve.population.members import Member
from evolve.population.playbook import ideas_for
from evolve.population.round_robin import WeightedRoundRobin
from evolve.population.selection import Selector
from evolve.utils.plugins import Plugins

_TAGS_AFTER_RESTART = 3
_FAILURES = (Outcome.REJECTED, Outcome.UNUSABLE)


class Population:
    """The islands and what passes between them. Each record must reach `idea_stats` before it comes here."""

    def __init__(self, settings: Settings, bench: Bench, plugins: Plugins) -> None:
        backend = DEVICE_BACKENDS[bench.device][0]
        self.idea_stats = IdeaStats()
        self.islands = {
            island.name: Island(
                island,
                settings.mutators_of(island),
                island.backend or backend,
                self.idea_stats,
                Selector(island.selection, island.lexicase, plugins),
                has_ranges=bool(bench.ranges),
            )
            for island in settings.islands
        }
        self.has_isolated_islands = settings.migration.topology == "none"
        self._migration = settings.migration
        self._max_slowdown = settings.fitness.max_slowdown
        self._bench = bench.key
        self._prompting = WeightedRoundRobin(dict.fromkeys(self.islands, 1))
        self._tuning = WeightedRoundRobin(dict.fromkeys(self.islands, 1))
        self._plans: dict[str, Plan] = {}  # unfinished
        self._blocked: set[str] = set()  # attempts whose reply no repair can help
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
            Candidate: self._on_candidate,
            Inspection: self._on_inspection,
            Migration: self._on_migration,
            Plan: self._on_plan,
            Attempt: self._on_attempt,
            Evaluation: self._on_evaluation,
            Restart: self._on_restart,
        }

    def _on_prompt(self, prompt: Prompt) -> None:
        if prompt.llm is None:
            self.island_of(self._plans[prompt.attempt]).mark_external(prompt.attempt)

    def _on_reply(self, reply: Reply) -> None:
        if not reply.is_repairable:
            self._blocked.add(reply.attempt)

    def _on_candidate(self, candidate: Candidate) -> None:
        self._candidates[candidate.id] = candidate
        self._tags.setdefault(candidate.structure, candidate.plan.idea.tags if candidate.plan.idea else ())

    def _on_inspection(self, inspection: Inspection) -> None:
        if inspection.fault and inspection.bench == self._bench:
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
            if not plan.added:
                (self._tuning if plan.mutator in home.tuning_quota else self._prompting).advance(home.name)

    def _on_attempt(self, attempt: Attempt) -> None:
        if plan := self._plans.pop(attempt.id, None):
            repairable = attempt.outcome in _FAILURES and attempt.id not in self._blocked
            self.island_of(plan).finished(plan, attempt, self._parent_of(plan), repairable=repairable)

    def _on_evaluation(self, evaluation: Evaluation) -> None:
        if evaluation.bench != self._bench:
            return
        candidate, verdict = self._candidates[evaluation.candidate], evaluation.verdict
        if candidate.plan.island is None:
            homes = [island for island in self.islands.values() if island.accepts(candidate.backend)]
        else:
            homes = [self.island_of(candidate.plan)]
            homes[0].evaluations += 1
            self._since_migration[homes[0].name] += 1
        if verdict.time_us:
            tags = self._tags[candidate.structure]
            times = tuple(timing.time_us for timing in verdict.timings) if len(verdict.timings) > 1 else ()
            confirmed = can_win(verdict, self._max_slowdown)
            member = Member(
                candidate.id, candidate.structure, verdict.time_us, confirmed, tags, candidate, times
            )
            self._timed[candidate.id] = member
            for island in homes:
                self._admit(island, member)

    def _on_restart(self, restart: Restart) -> None:
        island = self.islands.get(restart.island)
        if island is None:
            return
        island.stall = 0
        if restart.declared == island.settings.tags:
            island.tags = restart.tags
        if founder := self._timed.get(restart.candidate):
            # It may have adopted a faster kernel since, from an island that the settings have dropped.
            elite = island.members.elite
            island.members.restart(elite if elite and elite.time_us < founder.time_us else founder)
            self._arrived[island.name].add(founder.id)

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

        It starts from the fastest elite within reach. That may be its own, which must not be thrown away.
        """
        settings, own = island.settings, island.members.elite
        if settings.strategy != "evolve" or not 0 < settings.restart <= island.stall or own is None:
            return None
        foreign = (
            [] if self.has_isolated_islands else [other.members.elite for other in self.islands.values()]
        )
        elites = [own, *(elite for elite in foreign if elite and island.accepts(elite.candidate.backend))]
        other_tags = (
            tag for idea in ideas_for(island.backend) for tag in idea.tags if tag not in island.tags
        )
        tags = tuple(draw_tags(self.idea_stats, other_tags, rng))[:_TAGS_AFTER_RESTART]
        return Restart(island.name, min(elites, key=lambda elite: elite.time_us).id, tags, settings.tags)

    def _neighbours(self, name: str) -> list[str]:
        names = list(self.islands)
        index = names.index(name)
        others = names[index + 1 :] + names[:index]
        return {"ring": others[:1], "full": others, "none": []}[self._migration.topology]
