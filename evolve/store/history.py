"""The log, indexed in memory."""

from collections.abc import Collection, Iterator
from typing import Self

from evolve.errors import UsageError
from evolve.records import (
    SEED,
    Attempt,
    Baseline,
    Bench,
    Candidate,
    Elapsed,
    Evaluation,
    Inheritance,
    Inspection,
    Migration,
    Outcome,
    Plan,
    Problem,
    Prompt,
    Record,
    Reply,
    Restart,
    Setup,
    Stage,
    Start,
    Stop,
    Verdict,
)
from evolve.store.database import Store, bulk_loading

_ELITES_OF_AN_ISLAND = 3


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
        self.by_structure: dict[str, list[str]] = {}  # the candidates that have knobs
        self.by_essence: dict[str, str] = {}
        self.migrations: list[Migration] = []
        self.restarts: list[Restart] = []
        self.inherited_from: set[str] = set()
        self.verdicts: dict[str, dict[str, Verdict]] = {}  # by bench, then by candidate
        self.baselines: dict[tuple[str, str], Baseline] = {}  # by bench and name
        self.inspections: dict[tuple[str, str], Inspection] = {}  # by bench and candidate
        self.evaluations = 0
        self.stall = 0  # evaluations since the best last changed; beside an LLM, tune's do not count
        self.usd = 0.0
        self.tokens = 0
        self.lost_usd = 0.0  # the estimated cost of calls that were in flight when a run was killed
        self.lost_tokens = 0
        self.seconds = 0.0
        self.phase: Start | Stop | None = None  # of the latest run
        self._best: dict[str, str | None] = {}  # by bench
        self._elites: dict[str, dict[str, float]] = {}  # confirmed times, by bench and then by candidate

    @classmethod
    def of(cls, store: Store) -> Self:
        history = cls()
        with bulk_loading():
            for _, record in store.read():
                history.observe(record)
        return history

    def observe(self, record: Record) -> None:
        match record:
            case Plan():
                self.plans[record.id] = self.unfinished[record.id] = record
            case Candidate():
                self._observe_candidate(record)
            case Evaluation():
                self._observe_evaluation(record)
            case Attempt():
                self.attempts[record.id] = record
                del self.unfinished[record.id]
            case Prompt():
                self.prompts[record.attempt] = record
            case Reply():
                self.replies[record.attempt] = record
                self.usd += record.usd or 0
                self.tokens += record.input_tokens + record.output_tokens
            case _:
                self._observe_event(record)

    def _observe_event(self, record: Record) -> None:
        match record:
            case Problem():
                self.problem = record
            case Setup():
                self.setup = record
            case Bench():
                self.bench = record
                self.verdicts.setdefault(record.key, {})
            case Baseline():
                self.baselines[record.bench, record.name] = record
            case Inspection():
                self._observe_inspection(record)
            case Migration():
                self.migrations.append(record)
            case Restart():
                self.restarts.append(record)
            case Inheritance():
                self.inherited_from.add(record.origin)
            case Elapsed():
                self.seconds = record.seconds
            case Start():
                self.phase = record
                self.lost_usd += record.lost_usd
                self.lost_tokens += record.lost_tokens
            case Stop():
                self.phase = record

    def _observe_candidate(self, record: Candidate) -> None:
        self.candidates[record.id] = self.products[record.plan.id] = record
        if record.plan.mutator == SEED:
            self.seeds.append(record)
        if record.tunable:
            self.by_structure.setdefault(record.structure, []).append(record.id)
        if record.essence:
            self.by_essence.setdefault(record.essence, record.id)

    def _observe_evaluation(self, record: Evaluation) -> None:
        self.evaluations += 1
        self.verdicts[record.bench][record.candidate] = record.verdict
        self.stall += not self.replies or self.candidates[record.candidate].plan.mutator != "tune"
        if record.verdict.confirmed and record.verdict.time_us:
            elites, best = self._elites.setdefault(record.bench, {}), self._best.get(record.bench)
            elites[record.candidate] = record.verdict.time_us
            if best is None or record.verdict.time_us < elites[best]:
                self._best[record.bench], self.stall = record.candidate, 0

    def _observe_inspection(self, record: Inspection) -> None:
        self.inspections[record.bench, record.candidate] = record
        if record.fault:
            self.verdicts[record.bench][record.candidate] = Verdict(False, Stage.SANITIZER, record.fault)
            elites = self._elites[record.bench]
            del elites[record.candidate]
            self._best[record.bench] = min(elites, key=elites.__getitem__, default=None)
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
        best = self._best.get(self.bench.key)
        return self.candidates[best] if best else None

    def twin_of(self, fingerprint: str, essence: str | None) -> str | None:
        """The candidate with the same code, up to comments and formatting."""
        return fingerprint if fingerprint in self.candidates else self.by_essence.get(essence or "")

    def compiled(self) -> Baseline | None:
        return self.baselines.get((self.bench.key, "torch.compile"))

    def seed_us(self) -> float | None:
        """The time of the fastest seed."""
        return min(filter(None, (self.time_us(seed.id) for seed in self.seeds)), default=None)

    def elites(self, bench: str) -> list[Candidate]:
        """The fastest few confirmed structures of each island on a bench, fastest first."""
        times = self._elites.get(bench, {})
        islands: dict[str | None, dict[str, Candidate]] = {}
        for candidate in (self.candidates[one] for one in sorted(times, key=times.__getitem__)):
            structures = islands.setdefault(candidate.plan.island, {})
            if len(structures) < _ELITES_OF_AN_ISLAND:
                structures.setdefault(candidate.structure, candidate)
        return sorted(
            (one for found in islands.values() for one in found.values()), key=lambda one: times[one.id]
        )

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
