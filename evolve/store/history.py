"""The log, indexed in memory."""

import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Self

from evolve.core.errors import UsageError
from evolve.core.events import EventBus, Handlers
from evolve.core.outcomes import Outcome
from evolve.core.records import (
    COMPILED,
    MAX_SLOWDOWN,
    RULES,
    Ablation,
    Attempt,
    Baseline,
    Bench,
    Candidate,
    Diagnosis,
    Disassembly,
    Elapsed,
    Evaluation,
    FailureKind,
    Inheritance,
    Inspection,
    LostRequest,
    Migration,
    Plan,
    Problem,
    Prompt,
    Recheck,
    Reply,
    Restart,
    SelfReport,
    Setup,
    Stage,
    Start,
    Stop,
    Verdict,
)
from evolve.core.roles import Role
from evolve.core.speedup import Gain, can_win, gain_over, takes_lead, why_unsettled
from evolve.store.database import Store

_ELITES_OF_AN_ISLAND = 3


class History:
    """All that a campaign's log says, indexed by attempt, candidate and bench."""

    # Every campaign starts with these three; a later one replaces the earlier.
    problem: Problem
    setup: Setup
    bench: Bench
    max_slowdown: float  # the setup's

    def __init__(self) -> None:
        self.plans: dict[str, Plan] = {}
        self.prompts: dict[str, Prompt] = {}
        self.replies: dict[str, Reply] = {}
        self.self_reports: dict[str, SelfReport] = {}  # by attempt
        self.candidate_by_attempt: dict[str, Candidate] = {}
        self.attempts: dict[str, Attempt] = {}
        self.unfinished: dict[str, Plan] = {}
        self.candidates: dict[str, Candidate] = {}
        self.seeds: list[Candidate] = []
        self.by_structure: dict[str, list[str]] = {}  # the candidates that have knobs
        self.by_essence: dict[str, str] = {}
        self.migrations: list[Migration] = []
        self.restarts: list[Restart] = []
        self.inherited_from: set[str] = set()
        self.benches: dict[str, Bench] = {}
        self.verdicts: dict[str, dict[str, Verdict]] = {}  # by bench, then by candidate
        self.baselines: dict[tuple[str, str], Baseline] = {}  # by bench and name
        self.inspections: dict[tuple[str, str], Inspection] = {}  # by bench and candidate
        self.rechecks: dict[str, Recheck] = {}  # the latest of each candidate
        self.ablations: dict[tuple[str, str], Ablation] = {}  # by candidate and change
        self.disassemblies: dict[str, Disassembly] = {}
        self.diagnoses: dict[tuple[str, str], Diagnosis] = {}  # by bench and structure
        self.evaluations = 0
        self.stall = 0  # evaluations since the best last changed; beside an LLM, tune's do not count
        self.usd = 0.0
        self.tokens = 0
        self.lost_requests: dict[str, list[LostRequest]] = {}  # by attempt
        self.lost_count = 0
        self.lost_usd = 0.0  # their estimated cost
        self.lost_tokens = 0
        self.seconds = 0.0
        self.phase: Start | Stop | None = None  # of the latest run
        self._best: dict[str, str | None] = {}  # by bench
        self._elites: dict[str, dict[str, float]] = {}  # confirmed times, by bench and then by candidate

    @classmethod
    def of(cls, store: Store) -> Self:
        """Read a store's whole log."""
        history = cls()
        EventBus(history)(store.read())
        return history

    @classmethod
    def found_in(cls, folder: Path) -> Self | None:
        """Read the campaign in a folder, if it has one."""
        if not Store.exists(folder):
            return None
        with Store.open(folder) as store:
            return cls.of(store)

    def handlers(self) -> Handlers:
        """Return the method that takes in each kind of record."""
        return {
            Problem: self._on_problem,
            Setup: self._on_setup,
            Bench: self._on_bench,
            Baseline: self._on_baseline,
            Recheck: self.on_recheck,
            Ablation: self._on_ablation,
            Disassembly: self._on_disassembly,
            Diagnosis: self._on_diagnosis,
            Migration: self._on_migration,
            Restart: self._on_restart,
            Inheritance: self._on_inheritance,
            Elapsed: self._on_elapsed,
            Start: self._on_start,
            Stop: self._on_stop,
            Plan: self._on_plan,
            Prompt: self._on_prompt,
            Reply: self._on_reply,
            SelfReport: self._on_self_report,
            LostRequest: self._on_lost_request,
            Attempt: self._on_attempt,
            Candidate: self._on_candidate,
            Evaluation: self._on_evaluation,
            Inspection: self._on_inspection,
        }

    def _on_problem(self, problem: Problem) -> None:
        self.problem = problem

    def _on_setup(self, setup: Setup) -> None:
        self.setup = setup
        self.max_slowdown = setup.settings.get("fitness", {}).get("max_slowdown", MAX_SLOWDOWN)
        for bench, verdicts in self.verdicts.items():  # the limit decides who can win
            self._elites[bench], self._best[bench] = {}, None
            for candidate, verdict in verdicts.items():
                self._rank(bench, candidate, verdict)

    def _on_bench(self, bench: Bench) -> None:
        self.bench = self.benches[bench.key] = bench
        self.verdicts.setdefault(bench.key, {})

    def _on_baseline(self, baseline: Baseline) -> None:
        self.baselines[baseline.bench, baseline.name] = baseline

    def on_recheck(self, recheck: Recheck) -> None:
        """Take in a verdict from outside the search."""
        self.rechecks[recheck.candidate] = recheck

    def _on_ablation(self, ablation: Ablation) -> None:
        self.ablations[ablation.candidate, ablation.change] = ablation

    def _on_disassembly(self, disassembly: Disassembly) -> None:
        self.disassemblies[disassembly.candidate] = disassembly

    def _on_diagnosis(self, diagnosis: Diagnosis) -> None:
        self.diagnoses[diagnosis.bench, self.candidates[diagnosis.candidate].structure] = diagnosis

    def _on_migration(self, migration: Migration) -> None:
        self.migrations.append(migration)

    def _on_restart(self, restart: Restart) -> None:
        self.restarts.append(restart)

    def _on_inheritance(self, inheritance: Inheritance) -> None:
        self.inherited_from.add(inheritance.origin)

    def _on_elapsed(self, elapsed: Elapsed) -> None:
        self.seconds = elapsed.seconds

    def _on_start(self, start: Start) -> None:
        self.phase = start
        self.lost_usd += start.lost_usd
        self.lost_tokens += start.lost_tokens

    def _on_stop(self, stop: Stop) -> None:
        self.phase = stop

    def _on_plan(self, plan: Plan) -> None:
        self.plans[plan.id] = self.unfinished[plan.id] = plan

    def _on_prompt(self, prompt: Prompt) -> None:
        self.prompts[prompt.attempt] = prompt

    def _on_reply(self, reply: Reply) -> None:
        self.replies[reply.attempt] = reply
        self.usd += reply.usd or 0
        self.tokens += reply.input_tokens + reply.output_tokens

    def _on_self_report(self, report: SelfReport) -> None:
        self.self_reports[report.attempt] = report

    def _on_lost_request(self, lost: LostRequest) -> None:
        self.lost_requests.setdefault(lost.attempt, []).append(lost)
        self.lost_count += 1
        self.lost_usd += lost.usd
        self.lost_tokens += lost.tokens

    def _on_attempt(self, attempt: Attempt) -> None:
        self.attempts[attempt.id] = attempt
        del self.unfinished[attempt.id]

    def _on_candidate(self, record: Candidate) -> None:
        self.candidates[record.id] = self.candidate_by_attempt[record.plan.id] = record
        self.plans[record.plan.id] = record.plan  # an equal one, so that only one stays in memory
        if record.plan.role is Role.SEED:
            self.seeds.append(record)
        if record.tunable:
            self.by_structure.setdefault(record.structure, []).append(record.id)
        if record.essence:
            self.by_essence.setdefault(record.essence, record.id)

    def _on_evaluation(self, record: Evaluation) -> None:
        self.evaluations += 1
        if record.candidate in self._elites.get(record.bench, {}):  # it has been measured again
            self._depose(record.bench, record.candidate)
        self.verdicts[record.bench][record.candidate] = record.verdict
        self.stall += not self.replies or self.candidates[record.candidate].plan.role is not Role.TUNE
        if self._rank(record.bench, record.candidate, record.verdict):
            self.stall = 0

    def _rank(self, bench: str, candidate: str, verdict: Verdict) -> bool:
        """Enter a kernel among a bench's elites if it can win, and return whether it is the new best."""
        if not (verdict.time_us and can_win(verdict, self.max_slowdown)):
            return False
        elites, best = self._elites.setdefault(bench, {}), self._best.get(bench)
        if leads := takes_lead(verdict, elites[best] if best else math.inf, self.max_slowdown):
            self._best[bench] = candidate
        elites[candidate] = verdict.time_us
        return leads

    def _on_inspection(self, record: Inspection) -> None:
        self.inspections[record.bench, record.candidate] = record
        if record.fault:
            rejection = Verdict(False, Stage.SANITIZER, record.fault, failure=FailureKind.WRONG)
            self.verdicts[record.bench][record.candidate] = rejection
            self._depose(record.bench, record.candidate)
            attempt = self.candidates[record.candidate].plan.id
            self.attempts[attempt] = Attempt(
                attempt, Outcome.REJECTED, f"{Stage.SANITIZER}: {record.fault}", record.candidate
            )

    def _depose(self, bench: str, candidate: str) -> None:
        elites = self._elites[bench]
        elites.pop(candidate, None)
        self._best[bench] = min(elites, key=elites.__getitem__, default=None)

    def used(self) -> dict[str, float]:
        """Return how much of each limit of a budget has been used."""
        return {
            "evals": self.evaluations,
            "minutes": self.seconds / 60,
            "usd": self.usd + self.lost_usd,
            "tokens": self.tokens + self.lost_tokens,
            "replies": len(self.replies) + self.lost_count,
        }

    def verdict(self, candidate: str) -> Verdict | None:
        """Return a candidate's verdict on the current bench. Times from other benches do not compare."""
        return self.verdicts[self.bench.key].get(candidate)

    def latest_verdict(self, candidate: str) -> Verdict | None:
        """Return a candidate's verdict on the current bench, or else on an earlier one."""
        earlier = (
            verdicts[candidate] for verdicts in reversed(self.verdicts.values()) if candidate in verdicts
        )
        return self.verdict(candidate) or next(earlier, None)

    def shown_verdict(self, candidate: str) -> Verdict | None:
        """Return a verdict to show, not to rank by. It may be from this machine under earlier rules."""
        found = (self.verdicts[bench.key].get(candidate) for bench in self._benches_here())
        return next(filter(None, found), None)

    def shown_time_us(self, candidate: str) -> float | None:
        """Return the time of `shown_verdict`."""
        return verdict.time_us if (verdict := self.shown_verdict(candidate)) else None

    def caveat(self, candidate: str) -> str | None:
        """Return why its shown time cannot be taken at face value, if it cannot."""
        if not ((verdict := self.shown_verdict(candidate)) and verdict.time_us):
            return None
        return why_unsettled(verdict) or (
            None if self.verdict(candidate) else "it was timed under earlier rules"
        )

    def current_verdict(self, candidate: str) -> Verdict | None:
        """Return its verdict under all of today's rules, from the search or from a recheck, if it has one."""
        own, recheck = self.verdict(candidate), self.rechecks.get(candidate)
        if own and own.rules == RULES and (own.confirmed or not own.ok):
            return own
        return recheck.verdict if recheck and recheck.verdict.rules == RULES else None

    def _benches_here(self) -> list[Bench]:
        """Return the current bench, and then those that differ from it only by their older rules."""
        now = self.bench
        older = (bench for bench in reversed(self.benches.values()) if bench.rules < now.rules)
        return [
            now,
            *(bench for bench in older if (bench.hardware, bench.precision) == (now.hardware, now.precision)),
        ]

    def time_us(self, candidate: str) -> float | None:
        """Return a candidate's time on the current bench."""
        verdict = self.verdict(candidate)
        return verdict.time_us if verdict else None

    def times_us(self, candidate: Candidate | None) -> tuple[float, ...]:
        """Return a candidate's time at each shape, or nothing if it was not timed."""
        verdict = candidate and self.verdict(candidate.id)
        return tuple(timing.time_us for timing in verdict.timings) if verdict else ()

    def best(self) -> Candidate | None:
        """Return the fastest confirmed candidate on the current bench."""
        best = self._best.get(self.bench.key)
        return self.candidates[best] if best else None

    def duplicate_of(self, fingerprint: str, essence: str | None) -> str | None:
        """Return the candidate with the same code, up to comments and formatting."""
        return fingerprint if fingerprint in self.candidates else self.by_essence.get(essence or "")

    def compiled(self) -> Baseline | None:
        """Return the torch.compile baseline of the current bench."""
        return self.baselines.get((self.bench.key, COMPILED))

    def seed(self) -> Candidate | None:
        """Return the seed that gains are measured against: the user's fastest, else an inherited one."""
        timed = (seed for seed in self.seeds if self.time_us(seed.id))
        return min(timed, key=lambda seed: (seed.plan.added, self.time_us(seed.id)), default=None)

    def seed_us(self) -> float | None:
        """Return the time of `seed`."""
        return self.time_us(seed.id) if (seed := self.seed()) else None

    def best_verdict(self) -> Verdict | None:
        """Return the verdict of `best`."""
        return self.verdict(best.id) if (best := self.best()) else None

    def gain(self) -> Gain | None:
        """Return the best kernel's gain over the seed."""
        best, seed = self.best(), self.seed()
        return self.gain_between(seed.id, best.id) if best and seed else None

    def gain_between(self, before: str, after: str) -> Gain | None:
        """Return one candidate's gain over another, on this machine's latest bench that timed both."""
        for bench in self._benches_here():
            theirs, ours = (self.verdicts[bench.key].get(candidate) for candidate in (before, after))
            if theirs and theirs.timings and ours and ours.timings:
                return gain_over(before, theirs, ours, bench)
        return None

    def elites(self, bench: str) -> list[Candidate]:
        """Return each island's fastest few confirmed structures on a bench, without any rejected since."""
        confirmed = self._elites.get(bench, {}).items()
        times = {id: time_us for id, time_us in confirmed if not (now := self.verdict(id)) or now.ok}
        islands: dict[str | None, dict[str, Candidate]] = {}
        for candidate in (self.candidates[id] for id in sorted(times, key=times.__getitem__)):
            structures = islands.setdefault(candidate.plan.island, {})
            if len(structures) < _ELITES_OF_AN_ISLAND:
                structures.setdefault(candidate.structure, candidate)
        return sorted(
            (elite for found in islands.values() for elite in found.values()),
            key=lambda elite: times[elite.id],
        )

    def ancestry(self, candidate: str) -> Iterator[Candidate]:
        """Yield a candidate, then its first parent, and so on back to a seed."""
        parents: tuple[str, ...] = (candidate,)
        while parents:
            yield self.candidates[parents[0]]
            parents = self.candidates[parents[0]].plan.parents

    def mutator_of(self, candidate: Candidate) -> str:
        """Return the mutator that asked for a kernel, however many turns it then spent as a draft."""
        plan = candidate.plan
        while plan.on_draft and plan.earlier:
            plan = self.plans[plan.earlier]
        return plan.mutator

    def outcome(self, attempt: str) -> Attempt:
        """Return how an attempt ended, or else what it waits for."""
        if ended := self.attempts.get(attempt):
            verdict = self.verdict(ended.candidate or "")  # a later bench may have rejected it
            if verdict and not verdict.ok and ended.outcome is not Outcome.REJECTED:
                return Attempt(
                    attempt, Outcome.REJECTED, f"{verdict.stage}: {verdict.reason}", ended.candidate
                )
            return ended
        if attempt in self.candidate_by_attempt:
            return Attempt(attempt, Outcome.PENDING, candidate=self.candidate_by_attempt[attempt].id)
        return Attempt(attempt, Outcome.PENDING if attempt in self.replies else Outcome.WAITING)

    def find_candidate(self, prefix: str | None) -> Candidate:
        """Return the candidate whose id, or whose attempt's, starts so; the best if none is given."""
        if prefix is None or prefix in ("best", "seed"):
            if found := self.seed() if prefix == "seed" else self.best():
                return found
            raise UsageError(
                f"this campaign has no correct, timed {'seed' if prefix == 'seed' else 'kernel'} yet"
            )
        if any(id.startswith(prefix) for id in self.candidates):
            return self.candidates[_complete(prefix, self.candidates, "candidate")]
        return self.candidate_by_attempt[_complete(prefix, self.candidate_by_attempt, "candidate")]

    def find_timed(self, prefix: str | None) -> Candidate:
        """Return what `find_candidate` does, or raise UsageError if that has no time."""
        candidate = self.find_candidate(prefix)
        if not self.time_us(candidate.id):
            why = self.outcome(candidate.plan.id).reason or f"it has not been timed on {self.bench.hardware}"
            raise UsageError(f"{candidate.id} is not a correct, timed kernel: {why}")
        return candidate

    def find_attempt(self, prefix: str) -> Plan:
        """Return the attempt whose id, or whose candidate's, starts so."""
        if prefix in ("best", "seed"):
            return self.find_candidate(prefix).plan
        found = _complete(prefix, [*self.plans, *self.candidates], "attempt or candidate")
        return self.plans.get(found) or self.candidates[found].plan

    def find_prompt(self, prefix: str) -> Prompt:
        """Return the prompt whose attempt's id starts so."""
        return self.prompts[_complete(prefix, self.prompts, "prompt")]


def _complete(prefix: str, ids: Collection[str], what: str) -> str:
    matches = [id for id in ids if prefix and id.startswith(prefix)]
    if not matches:
        raise UsageError(f"this campaign has no {what} '{prefix}'")
    if len(matches) > 1:
        some = ", ".join(matches[:4])
        raise UsageError(f"{len(matches)} {what} ids start with '{prefix}', such as {some}; give more of it")
    return matches[0]
