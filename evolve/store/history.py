"""The log, indexed in memory."""

from collections.abc import Collection, Iterator
from typing import Self

from evolve.errors import UsageError
from evolve.records import (
    Attempt,
    Baseline,
    Bench,
    Candidate,
    Elapsed,
    Evaluation,
    Inspection,
    Migration,
    Outcome,
    Plan,
    Problem,
    Prompt,
    Record,
    Reply,
    Setup,
    Stage,
    Verdict,
)
from evolve.store.database import Store


class History:
    # Every campaign starts with these three; a later one replaces the earlier.
    problem: Problem
    setup: Setup
    bench: Bench

    def __init__(self) -> None:
        self.plans: dict[str, Plan] = {}
        self.prompts: dict[str, Prompt] = {}
        self.replies: dict[str, Reply] = {}
        self.products: dict[str, Candidate] = {}  # by the attempt that made them
        self.attempts: dict[str, Attempt] = {}
        self.unfinished: dict[str, Plan] = {}
        self.candidates: dict[str, Candidate] = {}
        self.seeds: list[Candidate] = []
        self.children: dict[str, list[Plan]] = {}
        self.migrations: list[Migration] = []
        self.verdicts: dict[str, dict[str, Verdict]] = {}  # by bench, then by candidate
        self.baselines: dict[tuple[str, str], Baseline] = {}  # by bench and name
        self.inspections: dict[tuple[str, str], Inspection] = {}  # by bench and candidate
        self.evaluations = 0
        self.usd = 0.0
        self.seconds = 0.0
        self._elites: dict[str, dict[str, float]] = {}  # confirmed times, by bench and then by candidate

    @classmethod
    def of(cls, store: Store) -> Self:
        history = cls()
        for _, record in store.read():
            history.observe(record)
        return history

    def observe(self, record: Record) -> None:
        match record:
            case Problem():
                self.problem = record
            case Setup():
                self.setup = record
            case Bench():
                self.bench = record
                self.verdicts.setdefault(record.key, {})
            case Plan():
                self.plans[record.id] = self.unfinished[record.id] = record
                for parent in record.parents[:1]:
                    self.children.setdefault(parent, []).append(record)
            case Prompt():
                self.prompts[record.attempt] = record
            case Reply():
                self.replies[record.attempt] = record
                self.usd += record.usd or 0
            case Candidate():
                self.candidates[record.id] = self.products[record.plan.id] = record
                if record.plan.mutator == "seed":
                    self.seeds.append(record)
            case Evaluation():
                self._observe_evaluation(record)
            case Baseline():
                self.baselines[record.bench, record.name] = record
            case Inspection():
                self._observe_inspection(record)
            case Attempt():
                self.attempts[record.id] = record
                del self.unfinished[record.id]
            case Migration():
                self.migrations.append(record)
            case Elapsed():
                self.seconds = record.seconds

    def _observe_evaluation(self, record: Evaluation) -> None:
        self.evaluations += 1
        self.verdicts[record.bench][record.candidate] = record.verdict
        if record.verdict.confirmed and record.verdict.time_us:
            self._elites.setdefault(record.bench, {})[record.candidate] = record.verdict.time_us

    def _observe_inspection(self, record: Inspection) -> None:
        self.inspections[record.bench, record.candidate] = record
        if record.fault:
            self.verdicts[record.bench][record.candidate] = Verdict(False, Stage.SANITIZER, record.fault)
            del self._elites[record.bench][record.candidate]
            attempt = self.candidates[record.candidate].plan.id
            self.attempts[attempt] = Attempt(
                attempt, Outcome.REJECTED, f"{Stage.SANITIZER}: {record.fault}", record.candidate
            )

    def verdict(self, candidate: str) -> Verdict | None:
        """A candidate's verdict on the current bench. Times from other benches do not compare."""
        return self.verdicts[self.bench.key].get(candidate)

    def time_us(self, candidate: str) -> float | None:
        verdict = self.verdict(candidate)
        return verdict.time_us if verdict else None

    def best(self) -> Candidate | None:
        """The fastest confirmed candidate on the current bench."""
        elites = self._elites.get(self.bench.key)
        return self.candidates[min(elites, key=elites.__getitem__)] if elites else None

    def compiled(self) -> Baseline | None:
        return self.baselines.get((self.bench.key, "torch.compile"))

    def seed_us(self) -> float | None:
        """The time of the fastest seed."""
        return min(filter(None, (self.time_us(seed.id) for seed in self.seeds)), default=None)

    def elites_elsewhere(self, count: int) -> list[Candidate]:
        """The fastest confirmed candidates of each other bench."""
        others = (times for key, times in self._elites.items() if key != self.bench.key)
        return [
            self.candidates[one] for times in others for one in sorted(times, key=times.__getitem__)[:count]
        ]

    def ancestry(self, candidate: str) -> Iterator[Candidate]:
        """A candidate, then its first parent, and so on back to a seed."""
        parents: tuple[str, ...] = (candidate,)
        while parents:
            yield self.candidates[parents[0]]
            parents = self.candidates[parents[0]].plan.parents

    def outcome(self, attempt: str) -> Attempt:
        """How an attempt ended, or else what it waits for."""
        if attempt in self.attempts:
            return self.attempts[attempt]
        if attempt in self.products:
            return Attempt(attempt, Outcome.PENDING, candidate=self.products[attempt].id)
        return Attempt(attempt, Outcome.PENDING if attempt in self.replies else Outcome.WAITING)

    def find_candidate(self, prefix: str | None) -> Candidate:
        """The candidate whose id starts so; the best if no id is given."""
        if prefix is not None:
            return self.candidates[_complete(prefix, self.candidates, "candidate")]
        if best := self.best():
            return best
        raise UsageError("this campaign has no correct, timed kernel yet")

    def find_prompt(self, prefix: str) -> Prompt:
        return self.prompts[_complete(prefix, self.prompts, "prompt")]


def _complete(prefix: str, ids: Collection[str], what: str) -> str:
    matches = [one for one in ids if prefix and one.startswith(prefix)]
    if not matches:
        raise UsageError(f"this campaign has no {what} '{prefix}'")
    if len(matches) > 1:
        raise UsageError(f"'{prefix}' starts the ids of {len(matches)} {what}s; give more of it")
    return matches[0]
