"""Takes an attempt through its steps, and stores each step whole before the next begins."""

import random
from dataclasses import replace

from evolve.backends import backend_of
from evolve.campaign.state import CampaignState
from evolve.config import MutatorSettings
from evolve.core.knobs import Knobs
from evolve.core.outcomes import Outcome
from evolve.core.records import (
    Attempt,
    Candidate,
    Evaluation,
    Idea,
    Plan,
    Prompt,
    Record,
    Reply,
    SelfReport,
    Verdict,
)
from evolve.core.roles import SEED
from evolve.core.source import digest, essence, fingerprint
from evolve.core.speedup import takes_lead, why_cannot_win
from evolve.llm import Completion
from evolve.mutators import (
    Mutation,
    MutationContext,
    Mutator,
    NewIdeas,
    RenderedPrompt,
    UnusableReply,
    create_mutator,
)
from evolve.population import Island


class AttemptRecorder:
    """Stores an attempt's steps: a plan, a prompt, a reply, a candidate, and a verdict with its outcome."""

    def __init__(self, state: CampaignState) -> None:
        self._state = state
        self._history = state.history
        self._mutators: dict[tuple[str, MutatorSettings], Mutator] = {}

    def mutator_for(self, plan: Plan) -> Mutator:
        """Return a plan's mutator. One that the settings have dropped since can still read its reply."""
        settings = self._state.population.island_of(plan).mutators.get(plan.mutator)
        if settings is None or (settings.python and plan.id in self._history.prompts):
            settings = MutatorSettings()
        if (key := (plan.mutator, settings)) not in self._mutators:
            self._mutators[key] = create_mutator(*key)
        return self._mutators[key]

    def start_with_prompt(self, island: Island, llm: str | None) -> Plan | None:
        """Store an island's next plan with its prompt, if it has one. With no `llm`, it waits for `tell`."""
        settings = self._state.settings
        others = [name for name in settings.llms_of(island.settings) if name != llm]
        with self._state.step():
            draft = island.plan(self._state.rng("prompt"), external=llm is None, other_llms=others)
            return draft and self._store_prompt(draft, llm)

    def start_next_turn(self, attempt: str) -> Plan | None:
        """Store the turn that follows an attempt, if it has one, for `tell` to hand back at once."""
        with self._state.step():
            draft = self._state.population.island_of(self._history.plans[attempt]).conversations.after(
                attempt
            )
            return draft and self._store_prompt(draft, None)

    def start_without_prompt(self, draft: Plan, mutator: Mutator, rng: random.Random) -> Candidate | None:
        """Store the kernel of a mutator that needs no LLM, if it has a new one.

        The store is not locked while the mutator works, which may take long.
        """
        plan = self.numbered(draft)
        if not isinstance(mutation := mutator.mutate(self._context(plan, rng)), Mutation):
            return None
        plan = replace(plan, idea=mutation.idea or plan.idea)
        with self._state.step():
            if not isinstance(candidate := self.candidate_or_duplicate(plan, mutation.source), Candidate):
                return None  # another process has just added the same code
            self._state.record(plan, candidate)
        return candidate

    def store_reply(
        self,
        attempt: str,
        completion: Completion,
        model: str,
        usd: float | None = 0.0,
        llm: str | None = None,
    ) -> Reply:
        """Add a reply to the log, before anything is made of it."""
        store, tokens = self._state.store, (completion.input_tokens, completion.output_tokens)
        with store.transaction():
            reply = Reply(
                attempt, store.put_text(completion.text), model, completion.fault, *tokens, usd, llm
            )
            store.append(reply)
        return reply

    def receive_reply(
        self, attempt: str, completion: Completion, model: str, usd: float | None, llm: str
    ) -> Attempt:
        """Store an LLM's reply and apply it, with one write to the disk. If that fails, store it alone."""
        try:
            with self._state.step():
                self.store_reply(attempt, completion, model, usd, llm)
                return self.apply_reply(attempt)
        except BaseException:
            self.store_reply(attempt, completion, model, usd, llm)
            raise

    def read_reply(self, attempt: str) -> tuple[SelfReport | None, Attempt | str]:
        """Return what a stored reply says of itself, and its kernel's source or else the attempt's end."""
        plan, reply = self._history.plans[attempt], self._history.replies[attempt]
        draft = self._history.outcome(plan.earlier or "").draft  # it outlasts a useless reply
        if reply.fault:
            return None, Attempt(plan.id, Outcome.UNUSABLE, reply.fault, draft=draft)
        context = self._context(plan, self._state.rng("reply"), self._state.store.text(reply.text))
        mutator, report = self.mutator_for(plan), None
        try:
            report = mutator.self_report(context)
            result = mutator.mutate(context)
        except UnusableReply as error:
            return report, Attempt(plan.id, Outcome.UNUSABLE, str(error), draft=draft)
        if isinstance(result, NewIdeas):
            return report, Attempt(plan.id, Outcome.IDEAS, ideas=result.ideas)
        if isinstance(result, Mutation):
            return report, result.source
        return report, Attempt(plan.id, Outcome.SKIPPED, "the model had no further change")

    def apply_reply(self, attempt: str, held: Attempt | None = None) -> Attempt:
        """Turn a stored reply into ideas or a candidate, unless another process just has.

        With `held`, the attempt ends that way, and its kernel becomes a draft for the next turn.
        """
        with self._state.step():
            if attempt in self._history.unfinished and attempt not in self._history.candidate_by_attempt:
                plan, (report, result) = self._history.plans[attempt], self.read_reply(attempt)
                if isinstance(result, Attempt):
                    step: Attempt | Candidate = result
                elif held:
                    step = replace(held, id=attempt, draft=self._state.store.put_text(result))
                else:
                    credited = replace(plan, idea=report.idea) if report and report.idea else plan
                    step = self.candidate_or_duplicate(credited, result)
                self._state.record(*filter(None, [report, step]))
        return self._history.outcome(attempt)

    def record_verdict(self, candidate: Candidate, verdict: Verdict) -> None:
        """Store a verdict, with the attempt's outcome and any migration or restart that falls due."""
        population = self._state.population
        with self._state.step():
            home = population.island_of(candidate.plan)
            records: list[Record] = [Evaluation(candidate.id, self._history.bench.key, verdict)]
            if candidate.plan.id in self._history.unfinished:
                records.append(_outcome(candidate, verdict, home, self._history.max_slowdown))
            self._state.record(*records)
            self._state.record(*population.migrations_due())
            if restart := population.restart_due(home, self._state.rng("restart")):
                self._state.record(restart)

    def record_seed(self, description: str, source: str, verdict: Verdict, *, inherited: bool) -> None:
        """Add a seed that has been judged, or give one of the campaign's its verdict on a new bench."""
        with self._state.step():
            if fingerprint(source) not in self._history.candidates:
                plan = Plan(
                    digest(SEED, fingerprint(source)), None, SEED, idea=Idea(description), added=inherited
                )
                self._state.record(plan, self._new_candidate(plan, source))
            self.record_verdict(self._history.candidates[fingerprint(source)], verdict)

    def numbered(self, draft: Plan) -> Plan:
        """Return a plan with its id."""
        return replace(draft, id=digest(len(self._history.plans), draft))

    def candidate_or_duplicate(self, plan: Plan, source: str) -> Candidate | Attempt:
        """Return a new candidate, or the attempt's end if the campaign has that code already."""
        if twin := self._history.duplicate_of(fingerprint(source), essence(source)):
            whose = "its parent" if twin in plan.parents else twin
            reason, verdict = (
                f"the same code as {whose}, up to comments and formatting",
                self._history.verdict(twin),
            )
            reason += f"; that was rejected at {verdict.stage}" if verdict and not verdict.ok else ""
            return Attempt(plan.id, Outcome.DUPLICATE, reason)
        return self._new_candidate(plan, source)

    def _context(self, plan: Plan, rng: random.Random, reply: str | None = None) -> MutationContext:
        return MutationContext(self._state, self._state.population.island_of(plan), plan, rng, reply)

    def _store_prompt(self, draft: Plan, llm: str | None) -> Plan:
        mutator = self.mutator_for(draft)
        plan = self.numbered(replace(draft, idea=mutator.credited_idea(self._state, draft.idea)))
        prompt = mutator.mutate(self._context(plan, self._state.rng("context")))
        assert isinstance(prompt, RenderedPrompt)
        text, earlier = self._state.store.put_text(prompt.text), plan.earlier if prompt.continues else None
        self._state.record(plan, Prompt(plan.id, text, prompt.template, llm, prompt.stable, earlier))
        return plan

    def _new_candidate(self, plan: Plan, source: str) -> Candidate:
        knobs = Knobs(source)
        return Candidate(
            id=fingerprint(source),
            plan=plan,
            source=self._state.store.put_text(source),
            backend=backend_of(source).name,
            structure=knobs.structure,
            tunable=bool(knobs.knobs),
            essence=essence(source),
        )


def _outcome(candidate: Candidate, verdict: Verdict, home: Island, max_slowdown: float) -> Attempt:
    """Return how a judged attempt ends, going by its island's elite before this verdict."""
    attempt, elite_us = candidate.plan.id, home.members.elite_us
    if not verdict.ok:
        return Attempt(attempt, Outcome.REJECTED, f"{verdict.stage}: {verdict.reason}", candidate.id)
    if candidate.plan.island and takes_lead(verdict, elite_us, max_slowdown):
        return Attempt(attempt, Outcome.IMPROVED, candidate=candidate.id)
    barred = why_cannot_win(verdict, max_slowdown) if (verdict.time_us or 0) < elite_us else None
    return Attempt(attempt, Outcome.CORRECT, barred and f"cannot win: {barred}", candidate.id)
