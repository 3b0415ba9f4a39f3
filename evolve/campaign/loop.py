"""The search loop. Start reading at `Loop._search`.

An attempt moves through the log as a plan with its prompt, a reply, a candidate and a verdict. The loop gives
every unfinished attempt its next step, whether it began in this run, an earlier one or `evolve tell`.
"""

import asyncio
import threading

from evolve.campaign.budget import Budget
from evolve.campaign.judging import Judging
from evolve.campaign.llm_pool import LLMPool
from evolve.campaign.llm_requests import LLMRequests
from evolve.campaign.pilot import UsageMeter
from evolve.campaign.recorder import AttemptRecorder
from evolve.campaign.replay import Replay
from evolve.campaign.reporting.progress import ProgressReporter
from evolve.campaign.scheduler import Scheduler
from evolve.campaign.state import CampaignState
from evolve.campaign.tasks import RunningTasks
from evolve.core.records import COMPILED, Candidate, Elapsed, Start, Stop
from evolve.fitness import Pool
from evolve.utils.files import require_disk_space

INTERRUPTED = "interrupted"
_ELAPSED_EVERY = 10  # seconds; at most this much running time goes uncounted after a kill


class Loop:
    """One run of a campaign. Requests to LLMs and evaluations overlap, each under its own limit."""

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
        self._llm_pool = llm_pool
        self._budget = budget
        self._reporter = reporter
        self._stop = stop
        self._tasks = RunningTasks()
        self._recorder = AttemptRecorder(state)
        self._scheduler = Scheduler(state, self._recorder, self._tasks, llm_pool, budget, pool, replay)
        self._requests = LLMRequests(state, self._recorder, llm_pool, self.meter)
        self._judging = Judging(state, pool, self._recorder, self.meter, stop)

    async def run(self) -> str:
        """Run the search with the checks around it, and return why it stopped."""
        self._state.record(*self._requests.lost_in_a_kill(), Start())
        reason = "an error"
        try:
            await self._judging.before_search()
            ending = await self._search()
            await self._judging.after_search(self._reporter.report_inspection)
            return (reason := ending)
        except asyncio.CancelledError:
            reason = INTERRUPTED
            raise
        finally:
            self._tasks.cancel()
            self._state.record(*self._requests.abandoned(), Elapsed(self._budget.seconds), Stop(reason))

    async def _search(self) -> str:
        """Start all that can start, and wait for some of it, until a limit is reached or nothing is left."""
        while True:
            with self._tasks.holding_back_errors():
                self._state.catch_up()
                if not self._limit_reached():
                    require_disk_space(self._state.store.folder)
                    self._advance_attempts()
                self._report()
            if reason := self._why_stop():
                return reason
            await self._tasks.wait()

    def _advance_attempts(self) -> None:
        """Turn replies into candidates, send prompts to the LLMs, and send candidates to the judges."""
        if self._scheduler.compiled_baseline_is_due():
            self._tasks.start_evaluation(COMPILED, self._judging.time_compiled())
        for attempt in self._scheduler.unread_replies():
            self._recorder.apply_reply(attempt)
        for attempt, endpoint in self._scheduler.prompts_to_send():
            self._tasks.start_request(attempt, self._requests.send(attempt, endpoint))
        for work in self._scheduler.work_for_judges():
            if isinstance(work, Candidate):
                self._tasks.start_evaluation(work.plan.id, self._judging.evaluate(work))
            else:
                self._tasks.start_diagnosis(work.structure, self._judging.diagnose(work.id))

    def _report(self) -> None:
        self._reporter.report()
        if self._budget.seconds > self._state.history.seconds + _ELAPSED_EVERY:
            self._state.record(Elapsed(self._budget.seconds))

    def _limit_reached(self) -> str | None:
        return INTERRUPTED if self._stop.is_set() or self._tasks.error else self._budget.why_spent()

    def _why_stop(self) -> str | None:
        """Return why the run ends now, if it does. It first waits for all that is in flight."""
        if limit := self._limit_reached():
            self._llm_pool.stop_retrying()
        if self._tasks:
            return None
        if self._tasks.error:
            raise self._tasks.error
        return limit or self._scheduler.why_idle()
