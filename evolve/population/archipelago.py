"""All the islands of a campaign, derived from its log, and the migrations between them."""

from collections import Counter, defaultdict

from evolve.config import Settings
from evolve.population.island import Island
from evolve.population.members import Member
from evolve.records import (
    Attempt,
    Bench,
    Candidate,
    Evaluation,
    Inspection,
    Migration,
    Outcome,
    Plan,
    Record,
    Reply,
)
from evolve.source import DEVICE_BACKENDS


class Archipelago:
    def __init__(self, settings: Settings, bench: Bench) -> None:
        backend = DEVICE_BACKENDS[bench.device][0]
        self.islands = {
            one.name: Island(one, settings.mutators_of(one), one.backend or backend)
            for one in settings.islands
        }
        self._migration = settings.migration
        self._bench = bench.key
        self._plans: dict[str, Plan] = {}  # unfinished
        self._faulty: set[str] = set()  # attempts whose reply was blocked or cut off
        self._candidates: dict[str, Candidate] = {}
        self._timed: dict[str, Member] = {}
        self._tags: dict[str, tuple[str, ...]] = {}  # by structure
        self._arrived: dict[str, set[str]] = defaultdict(set)  # by island
        self._since_migration: Counter[str] = Counter()

    def home_of(self, plan: Plan) -> Island:
        """The first island adopts the work of any that the settings no longer have."""
        return self.islands.get(plan.island or "") or next(iter(self.islands.values()))

    def observe(self, record: Record) -> None:
        match record:
            case Plan(island=str()):
                self._plans[record.id] = record
                self.home_of(record).started(
                    record, self._timed.get(record.parents[0]) if record.parents else None
                )
            case Reply(fault=str()):
                self._faulty.add(record.attempt)
            case Candidate():
                self._candidates[record.id] = record
                self._tags.setdefault(record.structure, record.plan.idea.tags if record.plan.idea else ())
            case Evaluation() if record.bench == self._bench:
                self._observe_evaluation(record)
            case Attempt() if plan := self._plans.pop(record.id, None):
                failed = record.outcome in (Outcome.REJECTED, Outcome.UNUSABLE)
                self.home_of(plan).finished(plan, record, mendable=failed and record.id not in self._faulty)
            case Inspection(fault=str()) if record.bench == self._bench:
                self._timed.pop(record.candidate, None)
                for island in self.islands.values():
                    island.members.expel(record.candidate)
            case Migration():
                self._since_migration[record.origin] = 0
                if record.destination in self.islands and record.candidate in self._timed:
                    self._admit(self.islands[record.destination], self._timed[record.candidate])

    def _observe_evaluation(self, evaluation: Evaluation) -> None:
        candidate, verdict = self._candidates[evaluation.candidate], evaluation.verdict
        if candidate.plan.island is None:
            homes = [island for island in self.islands.values() if island.speaks(candidate.backend)]
        else:
            homes = [self.home_of(candidate.plan)]
            homes[0].evaluations += 1
            self._since_migration[homes[0].name] += 1
        if verdict.time_us:
            member = Member(candidate, verdict.time_us, verdict.confirmed, self._tags[candidate.structure])
            self._timed[candidate.id] = member
            for island in homes:
                self._admit(island, member)

    def _admit(self, island: Island, member: Member) -> None:
        self._arrived[island.name].add(member.id)
        island.members.admit(member)

    def migrations_due(self) -> list[Migration]:
        """Elites travel by reference, and stay at home too. An island with nothing new to send waits."""
        due = []
        for name, island in self.islands.items():
            if self._since_migration[name] >= self._migration.every:
                elites = [member for member in island.members if member.confirmed][: self._migration.elites]
                due += [
                    Migration(elite.id, name, destination)
                    for destination in self._neighbours(name)
                    for elite in elites
                    if elite.id not in self._arrived[destination]
                    and self.islands[destination].speaks(elite.candidate.backend)
                ]
        return due

    def _neighbours(self, name: str) -> list[str]:
        names = list(self.islands)
        index = names.index(name)
        others = names[index + 1 :] + names[:index]
        return {"ring": others[:1], "full": others, "none": []}[self._migration.topology]
