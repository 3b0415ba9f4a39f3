"""The search: asynchronous and steady-state. Model calls and judging overlap, each under its own limit.

An attempt moves through the log: a plan with its prompt, a reply, a candidate, a verdict. The loop gives
every unfinished attempt its next step, whether it began in this run, an earlier one or `evolve tell`.
"""

import asyncio
import logging
import threading

from evolve.campaign.budget import Budget
from evolve.campaign.llm_pool import LLMEndpoint, LLMPool
from evolve.campaign.llm_requests import LLMRequests
from evolve.campaign.pilot import UsageMeter
from evolve.campaign.progress import ProgressReporter
from evolve.campaign.replay import Replay
from evolve.campaign.scheduler import Scheduler
from evolve.campaign.setup import seeds
from evolve.campaign.state import CampaignState
from evolve.core.errors import UsageError
from evolve.core.records import COMPILED, Candidate, Elapsed, Plan, Start, Stop
from evolve.core.source import digest
from evolve.fitness import Incumbent, Pool
from evolve.utils.files import require_room

INTERRUPTED = "interrupted"
_POLL_SECONDS = 0.25
_MOST_SETTLED = 4  # at the start of a run, and again at its end
_ELAPSED_EVERY = 10  # seconds; at most this much running time goes uncounted after a kill
# On the CPU compiling takes the judge's only slot, which a short campaign needs for itself.
_COMPILE_AFTER_SECONDS = {"cuda": 0, "cpu": 120}
_log = logging.getLogger("evolve")


class Loop:
    def __init__(
        self,
        state: CampaignState,
        pool: Pool,
        llm_pool: LLMPool,
        budget: Budget,
        reporter: ProgressReporter,
        stop: threading.Event,
        replay: Replay | None,
    ) -> None:
        self.meter = UsageMeter(state.history)
        self._state = state
        self._history = state.history
        self._pool = pool
        self._llm_pool = llm_pool
        self._budget = budget
        self._reporter = reporter
        self._stop = stop
        self._dispatcher = Scheduler(state, llm_pool, budget, pool, replay)
        self._recorder = self._dispatcher.recorder
        self._requests = LLMRequests(state, self._recorder, llm_pool, self.meter)
        self._asking: dict[str, asyncio.Task[None]] = {}  # by attempt
        self._judging: dict[str, asyncio.Task[None]] = {}
        self._error: UsageError | None = None

    async def run(self) -> str:
        """Returns why it stopped."""
        self._state.record(*self._requests.lost_in_a_kill(), Start())
        reason = "an error"
        try:
            await self._time_baselines()
            await self._measure_elites_again()
            await self._settle_times()
            while not (ending := self._turn()):
                await self._wait()
            if self._error:
                raise self._error
            await self._settle_times()
            await self._inspect_winner()
            return (reason := ending)
        except asyncio.CancelledError:
            reason = INTERRUPTED
            raise
        finally:
            for task in [*self._asking.values(), *self._judging.values()]:
                task.cancel()
            self._state.record(*self._requests.abandoned(), Elapsed(self._budget.seconds), Stop(reason))

    def _turn(self) -> str | None:
        """Start all that can start. An error is kept until the replies in flight are stored."""
        try:
            self._state.catch_up()
            if not self._limit():
                require_room(self._state.store.folder)
                self._advance_all()
            self._reporter.report()
            if self._budget.seconds > self._history.seconds + _ELAPSED_EVERY:
                self._state.record(Elapsed(self._budget.seconds))
        except UsageError as error:
            self._error = self._error or error
        if limit := self._limit():
            self._llm_pool.stop_retrying()
        return None if self._asking or self._judging else limit or self._dispatcher.why_idle()

    def _advance_all(self) -> None:
        if self._compiled_is_due() and len(self._judging) < self._pool.workers:
            self._judging[COMPILED] = asyncio.create_task(self._time_compiled())
        for plan in list(self._history.unfinished.values()):
            if plan.id not in self._asking and plan.id not in self._history.products:
                if plan.id in self._history.replies:
                    self._recorder.take_reply(plan.id)
                elif endpoint := self._dispatcher.endpoint_for_written(plan):
                    self._send(plan, endpoint)
        while started := self._dispatcher.next_prompt():
            self._send(*started)
        while self._judge_is_free() and (candidate := self._dispatcher.next_candidate(self._judging)):
            self._judging[candidate.plan.id] = asyncio.create_task(self._evaluate(candidate))

    def _send(self, plan: Plan, endpoint: LLMEndpoint) -> None:
        endpoint.in_flight += 1
        self._asking[plan.id] = asyncio.create_task(self._requests.send(plan.id, endpoint))

    async def _evaluate(self, candidate: Candidate) -> None:
        members = self._state.population.home_of(candidate.plan).members
        source = self._state.source_of(candidate.id)
        while True:
            elite = members.elite
            is_incumbent = elite and elite.id != candidate.id
            incumbent = (
                Incumbent(self._state.source_of(elite.id), elite.time_us) if elite and is_incumbent else None
            )
            seed = None if candidate is self._history.seed() else seeds.seed_baseline(self._state)
            with self.meter.judging():
                verdict = await self._pool.evaluate(source, incumbent, seed)
            # If another took the lead meanwhile, that is the one to beat.
            new = members.elite
            if not (verdict.confirmed and new and new is not elite and (verdict.time_us or 0) < new.time_us):
                return self._recorder.settle(candidate, verdict)

    def _compiled_is_due(self) -> bool:
        waited = self._budget.seconds >= _COMPILE_AFTER_SECONDS[self._history.bench.device]
        return waited and COMPILED not in self._judging and self._history.compiled() is None

    async def _time_compiled(self) -> None:
        self._state.record(await self._pool.time_baseline(COMPILED, None))

    async def _time_baselines(self) -> None:
        """The user's. One that fails is left out, with its reason."""
        history = self._history
        for name, source in history.setup.baselines.items():
            known = history.baselines.get((history.bench.key, name))
            if not (self._stop.is_set() or (known and known.source == digest(source))):
                self._state.record(baseline := await self._pool.time_baseline(name, source))
                if baseline.reason:
                    _log.warning(f"The baseline {name} has no time: {baseline.reason}")

    async def _inspect_winner(self) -> None:
        """A winner that the sanitizer faults is deposed, and the next one is inspected."""
        bench = self._history.bench
        while bench.device == "cuda" and not self._stop.is_set() and (best := self._history.best()):
            known = self._history.inspections.get((bench.key, best.id))
            if known and not known.skipped:
                return
            inspection = await self._pool.sanitize(self._state.source_of(best.id))
            self._state.record(inspection)
            self._reporter.report_inspection(inspection)
            if not inspection.fault:
                return

    async def _measure_elites_again(self) -> None:
        """Make the elites of other benches earn their places on this one, whose machine or rules differ.

        The budget does not hold this back, or the seed would stand as the winner. An elite that is now
        rejected makes way for the next of its island.
        """
        history = self._history
        for bench in [key for key in history.verdicts if key != history.bench.key]:
            while waiting := [one for one in history.elites(bench) if history.verdict(one.id) is None]:
                if self._stop.is_set():
                    return
                await self._evaluate(waiting[0])

    async def _settle_times(self) -> None:
        """Judge again each kernel whose time is unsettled, if by its worker's clock it would be the best."""
        history = self._history
        verdicts = history.verdicts[history.bench.key]
        claims = {one: verdict.unsettled_us for one, verdict in verdicts.items() if verdict.unsettled_us}
        for candidate in sorted(claims, key=claims.__getitem__)[:_MOST_SETTLED]:
            best = history.best_verdict()
            matters = (
                not best
                or claims[candidate] < (best.time_us or 0)
                or history.candidates[candidate] in history.seeds
            )
            if matters and not self._stop.is_set():
                await self._evaluate(history.candidates[candidate])

    def _judge_is_free(self) -> bool:
        within_budget = len(self._judging.keys() - {COMPILED}) < self._budget.evaluations_left()
        return within_budget and len(self._judging) < self._pool.workers

    async def _wait(self) -> None:
        if tasks := [*self._asking.values(), *self._judging.values()]:
            await asyncio.wait(tasks, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(_POLL_SECONDS)
        for running in (self._asking, self._judging):
            for attempt in [attempt for attempt, task in running.items() if task.done()]:
                try:
                    running.pop(attempt).result()
                except UsageError as error:
                    self._error = self._error or error

    def _limit(self) -> str | None:
        return INTERRUPTED if self._stop.is_set() or self._error else self._budget.spent()
