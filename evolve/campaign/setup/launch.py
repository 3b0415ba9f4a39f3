"""Starts or resumes a campaign. Bad input is found before the folder is touched."""

import logging
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from evolve import fitness
from evolve.backends import DEVICE_BACKENDS, backend_of
from evolve.campaign.budget import Budget, now
from evolve.campaign.llm_pool import HOW_TO_ADD_AN_LLM, LLMPool
from evolve.campaign.loop import Loop
from evolve.campaign.pilot import Projection, pilot_limits, project
from evolve.campaign.recorder import AttemptRecorder
from evolve.campaign.replay import Replay
from evolve.campaign.reporting.hooks import Hooks
from evolve.campaign.reporting.progress import ProgressCallback, ProgressReporter
from evolve.campaign.reporting.winner_file import WinnerFile
from evolve.campaign.setup import seeds
from evolve.campaign.setup.interruptible import run_interruptibly
from evolve.campaign.setup.request import RunRequest, RunSpec
from evolve.campaign.state import CampaignState
from evolve.config import Settings
from evolve.core.errors import ProblemUnusable, UsageError
from evolve.core.records import Bench, Inheritance, Problem, Verdict
from evolve.core.source import fingerprint
from evolve.fitness import Pool
from evolve.population import IdeaStats
from evolve.problems import library
from evolve.store import History, Store, hold_for_run

OpenPool = Callable[[Problem, Settings, str | None, bytes | None], AbstractAsyncContextManager[Pool]]
_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class RunResult:
    """How a run ended, with the campaign as it then stood."""

    folder: Path
    reason: str
    winner: Path | None
    wants_replies: bool  # some island's prompts are answered through ask and tell
    is_over_budget: bool  # no model can be paid for another reply
    history: History
    idea_stats: IdeaStats
    projection: Projection | None  # of a pilot


def run(request: RunRequest | RunSpec, watch: ProgressCallback | None = None) -> RunResult:
    """Run until a budget is spent, nothing is left to try, or the user interrupts."""
    spec = request.resolve() if isinstance(request, RunRequest) else request
    return run_interruptibly(
        lambda stop: run_campaign(spec, stop, partial(fitness.open_pool, stop=stop), watch)
    )


async def run_campaign(
    spec: RunSpec, stop: threading.Event, open_pool: OpenPool, watch: ProgressCallback | None = None
) -> RunResult:
    """Connect to the LLMs and the judges, open the campaign, and run its loop."""
    async with AsyncExitStack() as stack:
        launch = _Launch(spec, stack)
        llm_pool = await stack.enter_async_context(
            LLMPool.connect(launch.settings, spec.limits, launch.plugins)
        )
        pool = await stack.enter_async_context(
            open_pool(spec.problem, launch.settings, spec.device, spec.samples)
        )
        _check_backends(launch.settings, pool, llm_pool)
        state = await launch.open_campaign(pool, has_llm=not llm_pool.is_empty)
        history = state.history
        llm_pool.remember(history)
        if llm_pool.is_empty and not launch.replay:
            _log.warning(f"No LLM, so tune runs alone. To add one, {HOW_TO_ADD_AN_LLM}.")

        limits = pilot_limits(spec.limits, history, llm_pool) if spec.pilot else spec.limits
        budget = Budget(limits, history, launch.began, pilot=spec.pilot)
        winner = WinnerFile(state)
        hooks = Hooks(launch.settings.hooks, history, winner)
        reporter = ProgressReporter(state, budget, winner, hooks, watch)
        loop = Loop(state, pool, llm_pool, budget, reporter, stop, launch.replay)
        try:
            reason = await loop.run()
        except UsageError as error:
            await hooks.announce_stop(str(error))
            raise
        await hooks.announce_stop(reason)
        return RunResult(
            folder=spec.folder,
            reason=reason,
            winner=winner.path if history.best() else None,
            wants_replies=llm_pool.has_external,
            is_over_budget=all(
                budget.why_unaffordable(endpoint.cost) for endpoint in llm_pool.endpoints.values()
            ),
            history=history,
            idea_stats=state.population.idea_stats,
            projection=project(spec.limits, state, llm_pool, budget, loop.meter) if spec.pilot else None,
        )


class _Launch:
    """Reads all that a run needs before it writes anything, and then opens the campaign."""

    def __init__(self, spec: RunSpec, stack: AsyncExitStack) -> None:
        self.began = now()
        self.settings = spec.config.settings
        self.plugins = spec.config.plugins()
        self.replay: Replay | None = None
        self._spec = spec
        self._stack = stack
        self._resumes = Store.exists(spec.folder)
        if self._resumes:
            stack.enter_context(hold_for_run(spec.folder))
        self._recorded_seeds: list[seeds.Seed] = []
        if recording := spec.config.recording():
            store = stack.enter_context(Store.open(recording))
            recorded = History.of(store)
            self.replay, self._recorded_seeds = Replay(store, recorded), seeds.stored(store, recorded)
        self._inherited = seeds.inherit_from(spec.start_from, spec.problem) if spec.start_from else None

    async def open_campaign(self, pool: Pool, *, has_llm: bool) -> CampaignState:
        """Judge the seeds, and then store them with the settings and the bench in one step."""
        state = self._open_state(pool.bench) if self._resumes else None
        inheritance, elites = self._inherited or (None, [])
        if state and inheritance and inheritance.origin in state.history.inherited_from:
            inheritance, elites = None, []
        wanted = elites + self._wanted_seeds(state, pool.bench, has_llm or bool(elites))
        measured = state.history.verdicts.get(pool.bench.key, {}) if state else {}
        new = [seed for seed in wanted if fingerprint(seed.source) not in measured]
        judged_seeds = await seeds.judged(
            new,
            pool,
            seeds.seed_baseline(state) if state and state.history.bench.key == pool.bench.key else None,
        )
        if state is None:
            self._create(pool.bench)
            state = self._open_state(pool.bench)
        self._store_start(state, pool.bench, judged_seeds, inheritance)
        return state

    def _wanted_seeds(
        self, state: CampaignState | None, bench: Bench, can_do_without: bool
    ) -> list[seeds.Seed]:
        spec = self._spec
        named = [*self._recorded_seeds, *spec.given_seeds]
        if state and state.history.plans:
            return seeds.stored(state.store, state.history) + named
        found = named or seeds.by_default(spec.default_seeds, bench.device)
        if spec.is_from_library and not (named or self.replay):
            found += seeds.library_best(spec.problem.name, bench)
        if not (found or can_do_without or self.replay):
            others = [
                f" ({seed.name} is {backend_of(seed.source).name})" for seed in seeds.read(spec.default_seeds)
            ]
            raise ProblemUnusable(
                f"{spec.problem.name} has no seed for {bench.device}{''.join(others)}, "
                "and there is no LLM to write one; "
                f"pass --seed-kernel FILE, or {HOW_TO_ADD_AN_LLM}",
                "no seed",
            )
        return found

    def _store_start(
        self,
        state: CampaignState,
        bench: Bench,
        judged_seeds: list[tuple[seeds.Seed, Verdict]],
        inheritance: Inheritance | None,
    ) -> None:
        with state.step():
            if self._spec.config.setup != state.history.setup:
                state.record(self._spec.config.setup)
            if _bench_identity(bench) != _bench_identity(state.history.bench):
                state.record(bench)
            if inheritance:
                state.record(inheritance)
            recorder = AttemptRecorder(state)
            for seed, verdict in judged_seeds:
                recorder.record_seed(
                    f"The seed, {seed.name}.", seed.source, verdict, inherited=seed.inherited
                )

    def _open_state(self, bench: Bench) -> CampaignState:
        store = self._stack.enter_context(Store.open(self._spec.folder, write=True))
        return CampaignState(store, self.settings, bench, self.plugins)

    def _create(self, bench: Bench) -> None:
        folder = self._spec.folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._stack.enter_context(hold_for_run(folder))
            if Store.exists(folder):
                raise UsageError(f"another `evolve run` has just started a campaign in {folder}")
            if self._spec.samples != library.read_samples(folder):
                (draft := folder / f".{library.SAMPLES_FILE}.draft").write_bytes(self._spec.samples or b"")
                draft.replace(folder / library.SAMPLES_FILE)
            Store.create(folder, self._spec.problem, self._spec.config.setup, bench)
        except OSError as error:
            raise UsageError(f"cannot make a campaign in {folder}: {error.strerror}") from None


def _bench_identity(bench: Bench) -> object:
    """Return what decides whether a bench is stored again. Older campaigns hold less under the same key."""
    shapes = [(shape.traits, shape.overwrites, bool(shape.cold_read_us)) for shape in bench.shapes]
    return bench.key, bench.untimed_shapes, shapes


def _check_backends(settings: Settings, pool: Pool, llm_pool: LLMPool) -> None:
    """Raise UsageError unless every language that an island may ask for can be built and timed."""
    usable = DEVICE_BACKENDS[pool.bench.device]
    for island in settings.islands:
        if island.backend and island.backend not in usable:
            raise UsageError(
                f"the island '{island.name}' has backend {island.backend}, which cannot be timed on "
                f"{pool.bench.device}; choose {' or '.join(usable)}, or leave it out"
            )
        pool.require(island.backend or usable[0])
        for other in usable[1:] if island.name in llm_pool.assigned and not island.backend else ():
            try:
                pool.require(other)
            except UsageError as error:
                raise UsageError(f"{error}; or give each island `backend: {usable[0]}`") from None
