"""The steps of an attempt: write its prompt, take its reply, settle its verdict. Each is stored whole."""

from dataclasses import replace

from evolve.backends import backend_of
from evolve.campaign.briefing import brief
from evolve.campaign.state import CampaignState
from evolve.config import MutatorSettings, implements_ideas
from evolve.core.outcomes import Outcome
from evolve.core.records import SEED, Attempt, Candidate, Evaluation, Idea, Plan, Prompt, Reply, Verdict
from evolve.core.source import digest, essence, fingerprint
from evolve.core.speedup import why_barred
from evolve.llm import Completion
from evolve.mutators import Knobs, PromptRenderer, UnusableReply, apply_reply, read_ideas
from evolve.population import Island


class AttemptRecorder:
    def __init__(self, state: CampaignState) -> None:
        self._state = state
        self._history = state.history
        self._prompts = PromptRenderer(state.history.setup.templates)

    def start(self, island: Island, llm: str | None) -> Plan | None:
        """Write an island's next prompt, if it has one. With no `llm`, the prompt waits for `tell`."""
        with self._state.step():
            rng = self._state.rng("prompt")
            draft = island.plan(rng, by_hand=llm is None)
            if draft is None:
                return None
            settings = island.mutators.get(draft.mutator, MutatorSettings())
            plan = self.numbered(self._credited(draft, settings))
            prompt = self._prompts.render(plan.mutator, settings, brief(self._state, island, plan, rng))
            text = self._state.store.put_text(prompt.text)
            self._state.record(plan, Prompt(plan.id, text, prompt.template, llm, prompt.stable))
            return plan

    def numbered(self, draft: Plan) -> Plan:
        return replace(draft, id=digest(len(self._history.plans), draft))

    def plant(self, description: str, source: str, verdict: Verdict, *, inherited: bool) -> None:
        """Add a seed that has been judged, or give one of the campaign's its verdict on a new bench."""
        with self._state.step():
            if fingerprint(source) not in self._history.candidates:
                plan = Plan(
                    digest(SEED, fingerprint(source)), None, SEED, idea=Idea(description), added=inherited
                )
                self._state.record(plan, self._candidate(plan, source))
            self.settle(self._history.candidates[fingerprint(source)], verdict)

    def keep_reply(
        self,
        attempt: str,
        completion: Completion,
        model: str,
        usd: float | None = 0.0,
        llm: str | None = None,
    ) -> Reply:
        """A reply is on disk before anything is made of it, and even if nothing else can be decided."""
        store, tokens = self._state.store, (completion.input_tokens, completion.output_tokens)
        with store.transaction():
            reply = Reply(
                attempt, store.put_text(completion.text), model, completion.fault, *tokens, usd, llm
            )
            store.append(reply)
        return reply

    def take_reply(self, attempt: str) -> Attempt:
        """Make ideas or a candidate of a stored reply, unless another process just has."""
        with self._state.step():
            if attempt in self._history.unfinished and attempt not in self._history.products:
                try:
                    self._state.record(
                        self._read(self._history.plans[attempt], self._history.replies[attempt])
                    )
                except UnusableReply as error:
                    self._state.record(Attempt(attempt, Outcome.UNUSABLE, str(error)))
        return self._history.outcome(attempt)

    def product(self, plan: Plan, source: str) -> Candidate | Attempt:
        """A new candidate, or the attempt's end if the campaign has that code already."""
        if twin := self.twin_of(source):
            whose = "its parent" if twin in plan.parents else twin
            return Attempt(
                plan.id, Outcome.DUPLICATE, f"the same code as {whose}, up to comments and formatting"
            )
        return self._candidate(plan, source)

    def offer(self, draft: Plan, source: str) -> Candidate | None:
        """Store a kernel that was made with no reply, unless the campaign has it already."""
        with self._state.step():
            plan = self.numbered(draft)
            if isinstance(product := self.product(plan, source), Candidate):
                self._state.record(plan, product)
                return product
        return None

    def twin_of(self, source: str) -> str | None:
        return self._history.twin_of(fingerprint(source), essence(source))

    def settle(self, candidate: Candidate, verdict: Verdict) -> None:
        population = self._state.population
        with self._state.step():
            home = population.home_of(candidate.plan)
            records: list[Evaluation | Attempt] = [Evaluation(candidate.id, self._history.bench.key, verdict)]
            if candidate.plan.id in self._history.unfinished:
                records.append(_ending(candidate, verdict, home, self._history.max_slowdown))
            self._state.record(*records)
            self._state.record(*population.migrations_due())
            if restart := population.restart_due(home, self._state.rng("restart")):
                self._state.record(restart)

    def _credited(self, draft: Plan, settings: MutatorSettings) -> Plan:
        """The lineage must not credit an idea that the model never saw."""
        own_words = settings.prompt and not self._prompts.shows_idea(settings.prompt)
        if own_words and implements_ideas(draft.mutator):
            idea = Idea(f"The prompt of the mutator {draft.mutator}.", (draft.mutator,))
            return replace(draft, idea=idea)
        return draft

    def _read(self, plan: Plan, reply: Reply) -> Attempt | Candidate:
        if reply.fault:
            raise UnusableReply(reply.fault)
        text = self._state.store.text(reply.text)
        if plan.mutator == "ideate":
            settings = self._state.population.home_of(plan).mutators.get("ideate", MutatorSettings())
            return Attempt(plan.id, Outcome.IDEAS, ideas=read_ideas(text, settings.ideas))
        return self.product(
            plan, apply_reply(text, self._state.source_of(plan.parents[0]) if plan.parents else None)
        )

    def _candidate(self, plan: Plan, source: str) -> Candidate:
        knobs = Knobs(source)
        text = self._state.store.put_text(source)
        return Candidate(
            fingerprint(source),
            plan,
            text,
            backend_of(source).name,
            knobs.structure,
            bool(knobs.knobs),
            essence(source),
        )


def _ending(candidate: Candidate, verdict: Verdict, home: Island, max_slowdown: float) -> Attempt:
    if not verdict.ok:
        return Attempt(
            candidate.plan.id, Outcome.REJECTED, f"{verdict.stage}: {verdict.reason}", candidate.id
        )
    elite = home.members.elite
    is_faster = elite is None or (verdict.time_us or 0) < elite.time_us
    if is_faster and (bar := why_barred(verdict, max_slowdown)):
        return Attempt(candidate.plan.id, Outcome.CORRECT, f"cannot win: {bar}", candidate.id)
    leads = verdict.confirmed and is_faster
    outcome = Outcome.IMPROVED if leads and candidate.plan.island else Outcome.CORRECT
    return Attempt(candidate.plan.id, outcome, candidate=candidate.id)
