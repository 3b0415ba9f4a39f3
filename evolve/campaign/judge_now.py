"""Gets one waiting kernel its verdict at once, for `tell --judge` and `add --judge`. It calls no LLM."""

import asyncio
import threading
from pathlib import Path

from evolve import fitness
from evolve.campaign.ask_tell import Receipt, next_turn
from evolve.campaign.judging import Judging
from evolve.campaign.pilot import UsageMeter
from evolve.campaign.recorder import AttemptRecorder
from evolve.campaign.reporting.winner_file import WinnerFile
from evolve.campaign.setup.interruptible import run_interruptibly
from evolve.campaign.state import CampaignState
from evolve.core.errors import RunInProgress, UsageError
from evolve.core.outcomes import Outcome
from evolve.core.records import Candidate
from evolve.problems import library
from evolve.store import Store, hold_for_run

_POLL_SECONDS = 0.25


def judge_now(folder: Path, receipt: Receipt, device: str | None) -> Receipt:
    """Return a receipt with its kernel's verdict. If a run is working in the folder, that one judges it."""
    if (candidate := receipt.candidate) is None:
        return receipt
    return run_interruptibly(lambda stop: _await_verdict(folder, candidate, device, stop))


async def _await_verdict(folder: Path, id: str, device: str | None, stop: threading.Event) -> Receipt:
    with Store.open(folder, write=True) as store:
        state = CampaignState.as_stored(store)
        candidate = state.history.candidates[id]
        while candidate.plan.id in state.history.unfinished and not stop.is_set():
            try:
                with hold_for_run(folder):
                    state.catch_up()
                    if candidate.plan.id in state.history.unfinished:
                        await _judge(state, candidate, device, stop)
            except RunInProgress:
                await asyncio.sleep(_POLL_SECONDS)
                state.catch_up()
        result = state.history.outcome(candidate.plan.id)
        is_failed_reply = result.outcome is Outcome.REJECTED and not candidate.plan.added
        turn = next_turn(state, result.id) if is_failed_reply else None
        return Receipt.of(result, state.history.verdict(id), turn)


async def _judge(
    state: CampaignState, candidate: Candidate, device: str | None, stop: threading.Event
) -> None:
    """Judge the kernel, and diagnose what the next prompts will show."""
    history, samples = state.history, library.read_samples(state.store.folder)
    device = device or history.bench.device
    async with fitness.open_pool(history.problem, state.settings, device, samples, stop=stop) as pool:
        if pool.bench.key != history.bench.key:
            raise UsageError(
                f"{candidate.id} is stored, but the campaign's times are from another machine, PyTorch or "
                "release; `evolve run` measures the elites again here, and then judges it"
            )
        judging = Judging(state, pool, AttemptRecorder(state), UsageMeter(history), stop)
        await judging.evaluate(candidate)
        if history.best() is candidate:
            WinnerFile(state).write(candidate.id)
        if candidate.id in [
            member.id for member in state.population.island_of(candidate.plan).turns.to_diagnose()
        ]:
            await judging.diagnose(candidate.id)
