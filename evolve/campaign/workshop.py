"""The steps of an attempt: start it, take its reply, settle its verdict. Each is stored whole."""

import random
from dataclasses import replace

from evolve.campaign.briefing import brief
from evolve.campaign.state import State
from evolve.config import MutatorSettings
from evolve.llm import Completion
from evolve.mutators import Knobs, Prompts, Tuner, Unusable, apply_reply, read_ideas
from evolve.population import Island
from evolve.records import Attempt, Candidate, Evaluation, Idea, Outcome, Plan, Prompt, Reply, Verdict
from evolve.source import backend_of, digest, fingerprint


class Workshop:
    def __init__(self, state: State) -> None:
        self._state = state
        self._history = state.history
        self._prompts = Prompts(state.history.setup.templates)
        self._tuner = Tuner(is_known=lambda source: fingerprint(source) in state.history.candidates)

    def start(self, island: Island, model: str | None, *, llm: bool, tune: bool) -> Plan | None:
        """Start an island's next attempt, if it has one. With no `model`, a prompt waits for `tell`."""
        with self._state.step():
            rng = random.Random(f"{self._state.settings.seed} {len(self._history.plans)}")
            while draft := island.plan(rng, llm=llm, tune=tune):
                plan = replace(draft, id=digest(len(self._history.plans), draft))
                if plan.mutator != "tune":
                    return self._write_prompt(island, plan, model)
                if self._tune(plan, rng):
                    return plan
                island.tuned_out.add(self._history.candidates[plan.parents[0]].structure)
        return None

    def plant(self, name: str, source: str, verdict: Verdict) -> None:
        """Add a seed that has been judged, or give one of the campaign's its verdict on a new bench."""
        with self._state.step():
            if fingerprint(source) not in self._history.candidates:
                plan = Plan(
                    digest("seed", fingerprint(source)), None, "seed", idea=Idea(f"The seed, {name}.")
                )
                self._state.record(plan, self._candidate(plan, source))
            self.settle(self._history.candidates[fingerprint(source)], verdict)

    def keep_reply(self, attempt: str, completion: Completion, model: str, usd: float | None) -> None:
        """A reply is on disk before anything is made of it."""
        with self._state.step():
            text = self._state.store.put_text(completion.text)
            tokens = completion.input_tokens, completion.output_tokens
            self._state.record(Reply(attempt, text, model, completion.fault, *tokens, usd))

    def take_reply(self, attempt: str) -> Attempt:
        """Make ideas or a candidate of a stored reply, unless another process just has."""
        with self._state.step():
            if attempt in self._history.unfinished and attempt not in self._history.products:
                try:
                    self._state.record(
                        self._read(self._history.plans[attempt], self._history.replies[attempt])
                    )
                except Unusable as error:
                    self._state.record(Attempt(attempt, Outcome.UNUSABLE, str(error)))
        return self._history.outcome(attempt)

    def settle(self, candidate: Candidate, verdict: Verdict) -> None:
        with self._state.step():
            elite = self._state.population.home_of(candidate.plan).members.elite
            self._state.record(Evaluation(candidate.id, self._history.bench.key, verdict))
            if candidate.plan.id in self._history.unfinished:
                leads = verdict.confirmed and (elite is None or (verdict.time_us or 0) < elite.time_us)
                if not verdict.ok:
                    outcome, reason = Outcome.REJECTED, f"{verdict.stage}: {verdict.reason}"
                else:
                    outcome, reason = (
                        Outcome.IMPROVED if leads and candidate.plan.island else Outcome.CORRECT,
                        None,
                    )
                self._state.record(Attempt(candidate.plan.id, outcome, reason, candidate.id))
            self._state.record(*self._state.population.migrations_due())

    def _write_prompt(self, island: Island, plan: Plan, model: str | None) -> Plan:
        settings = island.mutators.get(plan.mutator, MutatorSettings())
        own_words = settings.prompt and not self._prompts.shows_idea(settings.prompt)
        if own_words and plan.mutator not in ("ideate", "crossover", "repair"):
            # The lineage must not credit an idea that the model never saw.
            plan = replace(plan, idea=Idea(f"The prompt of the mutator {plan.mutator}.", (plan.mutator,)))
        text, template = self._prompts.render(plan.mutator, settings, brief(self._state, island, plan))
        self._state.record(plan, Prompt(plan.id, self._state.store.put_text(text), template, model))
        return plan

    def _tune(self, plan: Plan, rng: random.Random) -> bool:
        parent, *mates = map(self._state.source_of, plan.parents)
        proposal = self._tuner.propose(parent, mates[0] if mates else None, rng)
        if proposal is None:
            return False
        source, idea = proposal
        plan = replace(plan, idea=idea)
        self._state.record(plan, self._candidate(plan, source))
        return True

    def _read(self, plan: Plan, reply: Reply) -> Attempt | Candidate:
        if reply.fault:
            raise Unusable(reply.fault)
        text = self._state.store.text(reply.text)
        if plan.mutator == "ideate":
            settings = self._state.population.home_of(plan).mutators.get("ideate", MutatorSettings())
            return Attempt(plan.id, Outcome.IDEAS, ideas=read_ideas(text, settings.ideas))
        source = apply_reply(text, self._state.source_of(plan.parents[0]) if plan.parents else None)
        if (twin := fingerprint(source)) in self._history.candidates:
            whose = "its parent" if twin in plan.parents else twin
            return Attempt(
                plan.id, Outcome.DUPLICATE, f"the same code as {whose}, up to comments and formatting"
            )
        return self._candidate(plan, source)

    def _candidate(self, plan: Plan, source: str) -> Candidate:
        knobs = Knobs(source)
        text = self._state.store.put_text(source)
        return Candidate(
            fingerprint(source), plan, text, backend_of(source), knobs.structure, bool(knobs.knobs)
        )
