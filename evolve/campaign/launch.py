"""Starts or resumes a campaign. Bad input is found before the folder is touched."""

import logging
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from evolve import library
from evolve.campaign import seeds
from evolve.campaign.budget import Budget
from evolve.campaign.interruptible import run_interruptibly
from evolve.campaign.loop import Loop
from evolve.campaign.progress import WINNER_FILE, Progress, Reporter
from evolve.campaign.request import Request
from evolve.campaign.roster import HOW_TO_ADD_AN_LLM, Roster
from evolve.campaign.state import State
from evolve.campaign.workshop import Workshop
from evolve.config import Settings
from evolve.errors import UsageError
from evolve.fitness import Judge, require_compiler
from evolve.records import Bench, Problem, Setup
from evolve.source import DEVICE_BACKENDS, fingerprint
from evolve.store import History, Store, hold_for_run

_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class Ending:
    folder: Path
    reason: str
    winner: Path | None
    wants_replies: bool  # some island's prompts are answered through ask and tell


def run(request: Request, watch: Callable[[Progress], None] | None = None) -> Ending:
    """Run until a budget is spent, nothing is left to try, or the user interrupts."""
    return run_interruptibly(lambda stop: _run(request, watch, stop))


async def _run(request: Request, watch: Callable[[Progress], None] | None, stop: threading.Event) -> Ending:
    path = library.locate(request.problem)
    problem = library.read_problem(path)
    folder = request.folder or Path("runs", problem.name)
    async with AsyncExitStack() as stack:
        earlier, known_seeds = _look_into(folder)
        if earlier:
            stack.enter_context(hold_for_run(folder))
        device = request.device_for(folder, problem, earlier)
        settings, setup = request.setup(earlier.setup if earlier else None)
        budget = Budget(request.budget(settings), earlier.seconds if earlier else 0)
        given_seeds = seeds.read(request.seed_kernels)
        roster = await stack.enter_async_context(Roster.connect(settings, budget))

        judge = stack.enter_context(Judge(problem, settings.fitness, device))
        _check_backends(settings, judge.bench)
        if not earlier and not given_seeds:
            given_seeds = _default_seeds(path, problem, judge.bench, roster)
        measured = earlier.verdicts.get(judge.bench.key, {}) if earlier else {}
        unmeasured = [seed for seed in known_seeds + given_seeds if fingerprint(seed.source) not in measured]
        planted = seeds.judged(unmeasured, judge)

        if not earlier:
            _create(folder, stack, problem, setup, judge.bench)
        store = stack.enter_context(Store.open(folder, write=True))
        store.share()
        if earlier and setup != earlier.setup:
            store.append(setup)
        if earlier and judge.bench.key != earlier.bench.key:
            store.append(judge.bench)
        state = State(store)
        roster.remember(state.history.replies.values())
        workshop = Workshop(state)
        for seed, verdict in planted:
            workshop.plant(seed.name, seed.source, verdict)
        if roster.is_empty:
            _log.warning(f"No LLM, so tune runs alone. To add one, {HOW_TO_ADD_AN_LLM}.")
        reporter = Reporter(state, budget, folder, watch)
        reason = await Loop(state, workshop, judge, roster, budget, reporter, stop).run()
        winner = folder / WINNER_FILE if state.history.best() else None
        return Ending(folder, reason, winner, roster.has_external)


def _look_into(folder: Path) -> tuple[History | None, list[seeds.Seed]]:
    """The campaign in a folder, if there is one, and its seeds."""
    if Store.exists(folder):
        with Store.open(folder) as store:
            history = History.of(store)
            return history, [seeds.Seed(seed.id, store.text(seed.source)) for seed in history.seeds]
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, but a campaign needs a folder")
    if (folder / WINNER_FILE).exists():
        raise UsageError(
            f"a new campaign would overwrite {folder / WINNER_FILE}; choose another folder with -o"
        )
    return None, []


def _default_seeds(path: Path, problem: Problem, bench: Bench, roster: Roster) -> list[seeds.Seed]:
    found = seeds.beside(path, bench.device)
    if not found and roster.is_empty:
        raise UsageError(
            f"{problem.name} has no seed for {bench.device}, and there is no LLM to write one; "
            f"pass --seed-kernel FILE, or {HOW_TO_ADD_AN_LLM}"
        )
    return found


def _check_backends(settings: Settings, bench: Bench) -> None:
    usable = DEVICE_BACKENDS[bench.device]
    for island in settings.islands:
        if island.backend and island.backend not in usable:
            raise UsageError(
                f"the island '{island.name}' has backend {island.backend}, which cannot be timed on "
                f"{bench.device}; choose {' or '.join(usable)}, or leave it out"
            )
        require_compiler(island.backend or usable[0], bench.device)


def _create(folder: Path, stack: AsyncExitStack, problem: Problem, setup: Setup, bench: Bench) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(hold_for_run(folder))
        if Store.exists(folder):
            raise UsageError(f"another `evolve run` has just started a campaign in {folder}")
        Store.create(folder, problem, setup, bench)
    except OSError as error:
        raise UsageError(f"cannot make a campaign in {folder}: {error.strerror}") from None
