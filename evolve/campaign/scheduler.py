"""Decides what starts next: which island prompts which model, and which candidate goes to the judge."""

from collections.abc import Iterator

from evolve.campaign.budget import Budget
from evolve.campaign.llm_pool import LLMEndpoint, LLMPool
from evolve.campaign.recorder import AttemptRecorder
from evolve.campaign.replay import Replay
from evolve.campaign.state import CampaignState
from evolve.campaign.tasks import RunningTasks
from evolve.core.records import COMPILED, Candidate, Plan
from evolve.fitness import Pool
from evolve.mutators import ShapeDispatchMutator
from evolve.population import Island, Member, pick_model

# On the CPU compiling takes the judge's only slot, which a short campaign needs for itself.
_COMPILE_AFTER_SECONDS = {"cuda": 0, "cpu": 120}


class Scheduler:
    """Starts new attempts only just ahead of the judges, so that their parents are as recent as can be."""

    def __init__(
        self,
        state: CampaignState,
        recorder: AttemptRecorder,
        tasks: RunningTasks,
        llm_pool: LLMPool,
        budget: Budget,
        pool: Pool,
        replay: Replay | None,
    ) -> None:
        self._state = state
        self._history = state.history
        self._recorder = recorder
        self._tasks = tasks
        self._llm_pool = llm_pool
        self._budget = budget
        self._pool = pool
        self._replay = replay
        self._shape_dispatch = ShapeDispatchMutator()
        self._llm_slots = sum(
            endpoint.client.settings.concurrency for endpoint in llm_pool.endpoints.values()
        )
        self._drawn: dict[str, LLMEndpoint] = {}  # by island: the paid LLM that is asked next
        self._without_prompt: set[str] = set()  # islands whose LLM is ready, but that have no prompt

    def compiled_baseline_is_due(self) -> bool:
        """Return whether torch.compile should be timed now."""
        waited = self._budget.seconds >= _COMPILE_AFTER_SECONDS[self._history.bench.device]
        is_missing = self._history.compiled() is None and COMPILED not in self._tasks.evaluations
        return waited and is_missing and self._tasks.judges_busy < self._pool.workers

    def unread_replies(self) -> list[str]:
        """Return the attempts whose reply is stored, but has not been applied."""
        return [plan.id for plan in self._without_candidate() if plan.id in self._history.replies]

    def prompts_to_send(self) -> Iterator[tuple[str, LLMEndpoint]]:
        """Yield attempts to send, each with its endpoint: those with a stored prompt, and then new ones.

        A new attempt is stored as it is yielded. The caller must send each before it takes the next,
        which depends on the slots that are left.
        """
        for plan in self._without_candidate():
            if plan.id not in self._history.replies and (endpoint := self._endpoint_for_written(plan)):
                yield plan.id, endpoint
        yield from iter(self._start_with_prompt, None)

    def work_for_judges(self) -> Iterator[Candidate | Member]:
        """Yield candidates to judge and members to diagnose, while a judge is free. Start each at once.

        An LLM's next prompt needs a diagnosis soon. A prompt of `ask` comes later, so it gets that of a tuned
        kernel.
        """
        while self._judge_is_free():
            is_urgent = any(map(self._usable, self._state.population.islands.values()))
            work = (is_urgent and self._next_to_diagnose()) or self._next_candidate()
            if not (work or self._tasks.evaluations.keys() - {COMPILED}) and self._llm_pool.has_external:
                work = self._next_to_diagnose()
            if not work:
                return
            yield work

    def _next_to_diagnose(self) -> Member | None:
        islands = self._state.population.islands
        members = (member for name in self._llm_pool.assigned for member in islands[name].turns.to_diagnose())
        return next((member for member in members if member.structure not in self._tasks.diagnoses), None)

    def _without_candidate(self) -> list[Plan]:
        return [
            plan
            for plan in self._history.unfinished.values()
            if plan.id not in self._tasks.requests and plan.id not in self._history.candidate_by_attempt
        ]

    def _judge_is_free(self) -> bool:
        is_allowed = len(self._tasks.evaluations.keys() - {COMPILED}) < self._budget.evaluations_left()
        return is_allowed and self._tasks.judges_busy < self._pool.workers

    def _start_with_prompt(self) -> tuple[str, LLMEndpoint] | None:
        while self._replay and self._has_room() and self._replay.step(self._state, self._recorder):
            pass
        if self._is_replaying() or not self._has_room():
            return None
        for island in self._state.population.by_priority(prompting=True):
            if endpoint := self._endpoint_for(island):
                if plan := self._recorder.start_with_prompt(island, endpoint.name):
                    self._without_prompt.discard(island.name)
                    if self._drawn.get(island.name) is endpoint:
                        del self._drawn[island.name]
                    return plan.id, endpoint
                self._without_prompt.add(island.name)
        return None

    def _endpoint_for_written(self, plan: Plan) -> LLMEndpoint | None:
        """Return the prompt's own model; or another of its island's, if that is paused or was removed."""
        llm = self._history.prompts[plan.id].llm
        if llm is None or self._in_flight() >= self._budget.evaluations_left():
            return None
        usable = self._usable(self._state.population.island_of(plan))
        own = [endpoint for endpoint in usable if endpoint.name == llm]
        return next(filter(self._is_ready, own or usable), None)

    def _next_candidate(self) -> Candidate | None:
        """Return the next candidate to judge, and create it if need be. They go in this order:

        1. a kernel that came through `evolve tell`;
        2. a new kernel that dispatches on the shape;
        3. a new one from a mutator that needs no LLM, within the island's quota for those;
        4. the kernel that has waited longest;
        5. a new one beyond that quota.

        An island is not tuned until its told replies are judged, or its quota would go to older kernels.
        """
        made = self._history.candidate_by_attempt
        pending = [made[attempt] for attempt in self._history.unfinished if attempt in made]
        waiting = [candidate for candidate in pending if candidate.plan.id not in self._tasks.evaluations]
        if self._is_replaying() or self._in_flight() >= self._budget.evaluations_left():
            return waiting[0] if waiting else None
        if urgent := next(filter(self._was_told, waiting), None) or self._start_dispatcher():
            return urgent
        population = self._state.population
        held = {population.island_of(candidate.plan) for candidate in pending if self._was_told(candidate)}
        for island in population.by_priority(prompting=False):
            may_start = island.tuning_quota.has_credit or (not waiting and self._may_exceed_quota(island))
            if may_start and island not in held and (candidate := self._start_tuning(island)):
                return candidate
        return waiting[0] if waiting else None

    def _start_dispatcher(self) -> Candidate | None:
        while self._state.settings.dispatch and (draft := self._shape_dispatch.plan(self._state)):
            rng = self._state.rng("dispatch")
            if candidate := self._recorder.start_without_prompt(draft, self._shape_dispatch, rng):
                return candidate
        return None

    def _start_tuning(self, island: Island) -> Candidate | None:
        """Return a new candidate from one of the island's mutators that need no LLM."""
        rng = self._state.rng("tinker")  # the string seeds the search, so it must not change
        while draft := island.tuning_quota.plan(rng):
            if candidate := self._recorder.start_without_prompt(
                draft, self._recorder.mutator_for(draft), rng
            ):
                return candidate
            island.tuning_quota.give_up(draft.mutator, self._history.candidates[draft.parents[0]].structure)
        return None

    def why_idle(self) -> str | None:
        """Return why a run with nothing in flight ends, or None if waiting will bring more to do."""
        endpoints = self._llm_pool.endpoints.values()
        affordable = [endpoint for endpoint in endpoints if not self._budget.why_unaffordable(endpoint.cost)]
        if any(
            endpoint.is_awaited if endpoint.is_paused else self._budget.is_ahead(endpoint.cost, ())
            for endpoint in affordable
        ):
            return None
        troubles = (
            self._budget.why_unaffordable(endpoint.cost) or (endpoint.trouble if endpoint.is_paused else None)
            for endpoint in endpoints
        )
        if reasons := dict.fromkeys(filter(None, troubles)):
            return "; ".join(reasons)
        if self._llm_pool.has_external:
            return "only unanswered prompts are left"
        if self._replay and not endpoints:
            return "the recording has been replayed"
        if any(
            mutator.python
            for island in self._state.population.islands.values()
            for mutator in island.mutators.values()
        ):
            return "no mutator has anything new to try"
        return (
            "every setting of the knobs has been tried"
            if self._history.by_structure
            else "there is no knob to tune"
        )

    def _was_told(self, candidate: Candidate) -> bool:
        prompt = self._history.prompts.get(candidate.plan.id)
        return prompt is not None and prompt.llm is None

    def _is_replaying(self) -> bool:
        return self._replay is not None and not self._replay.is_over

    def _has_room(self) -> bool:
        return self._in_flight() < min(self._pool.workers + self._llm_slots, self._budget.evaluations_left())

    def _in_flight(self) -> int:
        """Return the number of attempts that may yet need an evaluation."""
        pending = sum(attempt in self._history.candidate_by_attempt for attempt in self._history.unfinished)
        return pending + sum(endpoint.in_flight for endpoint in self._llm_pool.endpoints.values())

    def _may_exceed_quota(self, island: Island) -> bool:
        """Return whether the mutators that need no LLM may go beyond their share."""
        if island.name not in self._llm_pool.assigned:
            return self._replay is None
        endpoints = self._llm_pool.of(island.name)
        if (endpoints and all(endpoint.is_paused for endpoint in endpoints)) or (
            island.name in self._without_prompt and not (island.is_busy or island.turns.to_diagnose())
        ):
            return True
        if not (endpoints and self._budget.is_paced):
            return False
        # While the LLM thinks, tuning must not use up evaluations that its replies could still need.
        in_flight = self._llm_pool.costs_in_flight()
        held_back = (
            self._budget.why_unaffordable(endpoint.cost) or self._budget.is_ahead(endpoint.cost, in_flight)
            for endpoint in endpoints
        )
        return self._budget.limits.evals is None or all(held_back)

    def _usable(self, island: Island) -> list[LLMEndpoint]:
        return [
            endpoint
            for endpoint in self._llm_pool.of(island.name)
            if not (endpoint.is_paused or self._budget.why_unaffordable(endpoint.cost))
        ]

    def _endpoint_for(self, island: Island) -> LLMEndpoint | None:
        """Return the LLM for an island's next prompt, if it is ready.

        A free one is asked whenever it has a slot. Paid ones are drawn by their gain per dollar, and a draw
        stands until that LLM has been asked, or whichever is idle would get all the prompts.
        """
        usable = self._usable(island)
        priced = [endpoint for endpoint in usable if not endpoint.client.is_free]
        if priced and self._drawn.get(island.name) not in priced:
            self._drawn[island.name] = self._draw(priced)
        eligible = (
            endpoint for endpoint in usable if endpoint.client.is_free or endpoint is self._drawn[island.name]
        )
        return next(filter(self._is_ready, eligible), None)

    def _draw(self, priced: list[LLMEndpoint]) -> LLMEndpoint:
        untried = [endpoint for endpoint in priced if "usd" not in endpoint.cost]
        if untried or len(priced) == 1:
            return min(untried or priced, key=lambda endpoint: endpoint.in_flight)
        usual_usd = {endpoint.name: endpoint.cost["usd"] for endpoint in priced}
        return self._llm_pool.endpoints[
            pick_model(self._state.population.idea_stats, usual_usd, self._state.rng("model"))
        ]

    def _is_ready(self, endpoint: LLMEndpoint) -> bool:
        if not endpoint.has_free_slot:
            return False
        in_flight = self._llm_pool.costs_in_flight()
        return not (
            self._budget.why_unaffordable(endpoint.cost, in_flight)
            or self._budget.is_ahead(endpoint.cost, in_flight)
        )
