"""The search: asynchronous and steady-state. Model calls and judging overlap, each under its own limit.

An attempt moves through the log: a plan with its prompt, a reply, a candidate, a verdict. The loop gives
every unfinished attempt its next step, whether it began in this run, an earlier one or `evolve tell`.
"""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from evolve.campaign.budget import Budget
from evolve.campaign.progress import Reporter
from evolve.campaign.roster import Roster
from evolve.campaign.state import State
from evolve.campaign.workshop import Workshop
from evolve.errors import UsageError
from evolve.fitness import Judge, Rival
from evolve.llm import Model, Unavailable
from evolve.population import Island
from evolve.records import Candidate, Elapsed, Plan

_POLL_SECONDS = 0.25
_ELAPSED_EVERY = 10  # seconds; at most this much running time goes uncounted after a kill
_ELITES_MEASURED_AGAIN = 4
_BASELINE = "torch.compile"
# On the CPU compiling takes the judge's only slot, which a short campaign needs for itself.
_COMPILE_AFTER_SECONDS = {"cuda": 0, "cpu": 120}


class Loop:
    def __init__(
        self,
        state: State,
        workshop: Workshop,
        judge: Judge,
        roster: Roster,
        budget: Budget,
        reporter: Reporter,
        stop: threading.Event,
    ) -> None:
        self._state = state
        self._history = state.history
        self._workshop = workshop
        self._judge = judge
        self._roster = roster
        self._budget = budget
        self._reporter = reporter
        self._stop = stop
        self._threads = ThreadPoolExecutor(judge.workers, "judge")
        self._asking: dict[str, asyncio.Task[None]] = {}  # by attempt
        self._judging: dict[str, asyncio.Task[None]] = {}
        self._error: UsageError | None = None

    async def run(self) -> str:
        """Returns why it stopped."""
        try:
            await self._measure_elites_again()
            while True:
                self._state.catch_up()
                if not self._limit():
                    self._advance_all()
                self._reporter.report()
                if not self._asking and not self._judging:
                    break
                await self._wait()
            if self._error:
                raise self._error
            reason = self._limit() or self._why_idle()
            await self._inspect_winner()
            return reason
        finally:
            for task in [*self._asking.values(), *self._judging.values()]:
                task.cancel()
            self._threads.shutdown(wait=False, cancel_futures=True)
            self._state.record(Elapsed(self._budget.seconds))

    def _advance_all(self) -> None:
        if self._compiled_is_due() and len(self._judging) < self._judge.workers:
            self._judging[_BASELINE] = asyncio.create_task(self._time_compiled())
        for plan in list(self._history.unfinished.values()):
            self._advance(plan)
        while self._has_room() and (started := self._start()):
            self._advance(started)

    def _advance(self, plan: Plan) -> None:
        if plan.id in self._asking or plan.id in self._judging:
            return
        if plan.id in self._history.replies and plan.id not in self._history.products:
            self._workshop.take_reply(plan.id)
        if candidate := self._history.products.get(plan.id):
            if self._judge_is_free():
                self._judging[plan.id] = asyncio.create_task(self._evaluate(candidate))
        elif plan.id not in self._history.replies and (model := self._ready(self._llm_of(plan))):
            self._roster.in_flight[model.name] += 1
            self._asking[plan.id] = asyncio.create_task(self._ask(plan, model))

    async def _ask(self, plan: Plan, model: Model) -> None:
        try:
            completion = await model.complete(self._state.store.text(self._history.prompts[plan.id].text))
        except Unavailable as error:
            return self._roster.put_aside(model, str(error))
        finally:
            self._roster.in_flight[model.name] -= 1
        usd = model.cost(completion)
        self._workshop.keep_reply(plan.id, completion, model.id, usd)
        return self._roster.note(model, usd, self._workshop.take_reply(plan.id))

    async def _evaluate(self, candidate: Candidate) -> None:
        members = self._state.population.home_of(candidate.plan).members
        source = self._state.source_of(candidate.id)
        while True:
            elite = members.elite
            rival = Rival(self._state.source_of(elite.id), elite.time_us) if elite else None
            judged = self._threads.submit(self._judge.evaluate, source, rival)
            verdict = await asyncio.wrap_future(judged)
            # If another took the lead meanwhile, that is the one to beat.
            now = members.elite
            if not (verdict.confirmed and now and now is not elite and (verdict.time_us or 0) < now.time_us):
                return self._workshop.settle(candidate, verdict)

    def _compiled_is_due(self) -> bool:
        waited = self._budget.seconds >= _COMPILE_AFTER_SECONDS[self._history.bench.device]
        return waited and _BASELINE not in self._judging and self._history.compiled() is None

    async def _time_compiled(self) -> None:
        self._state.record(await asyncio.wrap_future(self._threads.submit(self._judge.time_compiled)))

    async def _inspect_winner(self) -> None:
        """A winner that the sanitizer faults is deposed, and the next one is inspected."""
        bench = self._history.bench
        while bench.device == "cuda" and not self._stop.is_set() and (best := self._history.best()):
            known = self._history.inspections.get((bench.key, best.id))
            if known and not known.skipped:
                return
            source = self._state.source_of(best.id)
            inspection = await asyncio.wrap_future(self._threads.submit(self._judge.sanitize, source))
            self._state.record(inspection)
            self._reporter.report_inspection(inspection)
            if not inspection.fault:
                return

    async def _measure_elites_again(self) -> None:
        """Times from another bench do not compare, so its elites must earn their places on this one."""
        for candidate in self._history.elites_elsewhere(_ELITES_MEASURED_AGAIN):
            if not self._limit() and self._history.verdict(candidate.id) is None:
                await self._evaluate(candidate)

    def _start(self) -> Plan | None:
        islands = sorted(self._state.population.islands.values(), key=lambda island: island.attempts.total())
        return next(filter(None, map(self._start_on, islands)), None)

    def _start_on(self, island: Island) -> Plan | None:
        name = self._roster.assigned.get(island.name)
        model = self._ready(name)
        tune = name is None or island.tune_is_within_share()
        if model is None and not tune:
            return None
        plan = self._workshop.start(island, name, llm=model is not None, tune=tune)
        # A model with nothing to be asked, as in crossover with one kernel, must not hold tuning back.
        return plan or (self._workshop.start(island, name, llm=False, tune=True) if model else None)

    def _has_room(self) -> bool:
        """Work is started only just ahead of the judge, so that parents are as fresh as can be."""
        under_way = len(self._asking) + sum(one in self._history.products for one in self._history.unfinished)
        slots = self._judge.workers + sum(model.concurrency for model in self._roster.models.values())
        return under_way < min(slots, self._budget.evaluations_left(self._history))

    def _judge_is_free(self) -> bool:
        within_budget = len(self._judging.keys() - {_BASELINE}) < self._budget.evaluations_left(self._history)
        return within_budget and len(self._judging) < self._judge.workers

    def _llm_of(self, plan: Plan) -> str | None:
        return self._history.prompts[plan.id].llm

    def _ready(self, name: str | None) -> Model | None:
        return self._roster.ready(name, self._budget.dollars_left(self._history))

    async def _wait(self) -> None:
        tasks = [*self._asking.values(), *self._judging.values()]
        await asyncio.wait(tasks, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        for running in (self._asking, self._judging):
            for attempt in [attempt for attempt, task in running.items() if task.done()]:
                try:
                    running.pop(attempt).result()
                except UsageError as error:
                    self._error = self._error or error  # raised once the replies in flight are stored
        if self._budget.seconds > self._history.seconds + _ELAPSED_EVERY:
            self._state.record(Elapsed(self._budget.seconds))

    def _limit(self) -> str | None:
        return "interrupted" if self._stop.is_set() or self._error else self._budget.spent(self._history)

    def _why_idle(self) -> str:
        dollars_left = self._budget.dollars_left(self._history)
        if not all(self._roster.affords(model, dollars_left) for model in self._roster.models.values()):
            return f"the budget of ${self._budget.limits.usd:g} cannot pay for another reply"
        if self._roster.set_aside:
            return "; ".join(self._roster.set_aside.values())
        if self._roster.has_external:
            return "only unanswered prompts are left"
        tunable = any(candidate.tunable for candidate in self._history.candidates.values())
        return "every setting of the knobs has been tried" if tunable else "there is no knob to tune"
