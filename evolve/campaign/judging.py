"""A campaign's calls to its judges: for each candidate, and before and after the search."""

import logging
import threading
from collections.abc import Callable

from evolve.campaign.pilot import UsageMeter
from evolve.campaign.recorder import AttemptRecorder
from evolve.campaign.setup import seeds
from evolve.campaign.state import CampaignState
from evolve.core.records import COMPILED, Candidate, Inspection
from evolve.core.source import digest
from evolve.core.speedup import costliest_shape, takes_lead
from evolve.fitness import Incumbent, Pool
from evolve.fitness.protocol import Diagnose, Sanitize, TimeBaseline

_MOST_SETTLED = 4  # at the start of a run, and again at its end
_log = logging.getLogger("evolve")


class Judging:
    """Sends work to a pool of judges, and stores the results."""

    def __init__(
        self,
        state: CampaignState,
        pool: Pool,
        recorder: AttemptRecorder,
        meter: UsageMeter,
        stop: threading.Event,
    ) -> None:
        self._state = state
        self._history = state.history
        self._pool = pool
        self._recorder = recorder
        self._meter = meter
        self._stop = stop

    async def evaluate(self, candidate: Candidate) -> None:
        """Judge a candidate against its island's elite, and store the verdict."""
        members = self._state.population.island_of(candidate.plan).members
        source = self._state.source_of(candidate.id)
        while True:
            elite, incumbent = members.elite, None
            if elite and elite.id != candidate.id:
                incumbent = Incumbent(self._state.source_of(elite.id), elite.time_us)
            seed = None if candidate is self._history.seed() else seeds.seed_baseline(self._state)
            with self._meter.judging():
                verdict = await self._pool.evaluate(source, incumbent, seed)
            # If another kernel became the elite meanwhile, a winner must beat that one too.
            is_outdated = members.elite and members.elite is not elite
            if not (is_outdated and takes_lead(verdict, members.elite_us, self._history.max_slowdown)):
                return self._recorder.record_verdict(candidate, verdict)

    async def diagnose(self, candidate: str) -> None:
        """Measure what bounds a timed kernel, for the prompts that will show it."""
        verdict = self._history.verdict(candidate)
        shape = costliest_shape(verdict, self._history.bench) if verdict and verdict.timings else 0
        with self._meter.judging(is_evaluation=False):
            self._state.record(await self._pool.ask(Diagnose(self._state.source_of(candidate), shape)))

    async def time_compiled(self) -> None:
        """Time the reference under torch.compile."""
        self._state.record(await self._pool.ask(TimeBaseline(COMPILED)))

    async def before_search(self) -> None:
        """Bring the baselines and the elites up to date for this machine and today's rules."""
        await self._time_baselines()
        await self._measure_elites_again()
        await self._settle_times()

    async def after_search(self, report: Callable[[Inspection], None]) -> None:
        """Make sure of the winner. `report` gets each finding of compute-sanitizer."""
        await self._settle_times()
        await self._sanitize_winner(report)

    async def _time_baselines(self) -> None:
        """Time the baselines that the settings name. One that fails is skipped with a warning."""
        history = self._history
        for name, source in history.setup.baselines.items():
            known = history.baselines.get((history.bench.key, name))
            if not (self._stop.is_set() or (known and known.source == digest(source))):
                self._state.record(baseline := await self._pool.ask(TimeBaseline(name, source)))
                if baseline.reason:
                    _log.warning(f"The baseline {name} has no time: {baseline.reason}")

    async def _measure_elites_again(self) -> None:
        """Judge the elites of other benches on this one, whose machine or rules differ.

        The budget does not hold this back, or the seed would stand as the winner. An elite that is now
        rejected makes way for the next of its island.
        """
        history = self._history
        for bench in [key for key in history.verdicts if key != history.bench.key]:
            while waiting := [elite for elite in history.elites(bench) if history.verdict(elite.id) is None]:
                if self._stop.is_set():
                    return
                await self.evaluate(waiting[0])

    async def _settle_times(self) -> None:
        """Judge again each kernel whose time is unsettled, if by its worker's clock it would be the best."""
        history = self._history
        verdicts = history.verdicts[history.bench.key]
        claims = {id: verdict.unsettled_us for id, verdict in verdicts.items() if verdict.unsettled_us}
        for id in sorted(claims, key=claims.__getitem__)[:_MOST_SETTLED]:
            best, candidate = history.best_verdict(), history.candidates[id]
            matters = not best or claims[id] < (best.time_us or 0) or candidate in history.seeds
            if matters and not self._stop.is_set():
                await self.evaluate(candidate)

    async def _sanitize_winner(self, report: Callable[[Inspection], None]) -> None:
        """Run compute-sanitizer on the winner. A fault deposes it, and then the next one is checked."""
        bench = self._history.bench
        while bench.device == "cuda" and not self._stop.is_set() and (best := self._history.best()):
            known = self._history.inspections.get((bench.key, best.id))
            if known and not known.skipped:
                return
            inspection = await self._pool.ask(Sanitize(self._state.source_of(best.id)))
            self._state.record(inspection)
            report(inspection)
            if not inspection.fault:
                return
