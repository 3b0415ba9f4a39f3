"""Reports how a run is going: log lines, snapshots for a live view, and the winner's file."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from evolve.campaign.budget import Budget, now
from evolve.campaign.reporting.hooks import Hooks
from evolve.campaign.reporting.winner_file import WinnerFile
from evolve.campaign.state import CampaignState
from evolve.core.records import Attempt, Idea, Inspection
from evolve.core.speedup import Gain
from evolve.core.units import format_time
from evolve.utils.text import summarise_failure

_SECONDS_BETWEEN_SNAPSHOTS = 0.2
_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class IslandProgress:
    """One island's row in a live view."""

    name: str
    members: int
    evaluations: int
    best_us: float | None
    idea: Idea | None


@dataclass(frozen=True)
class Progress:
    """A snapshot of a running campaign."""

    islands: tuple[IslandProgress, ...]
    best_us: float | None
    speedup: float | None  # of the best, over eager PyTorch
    evaluations: int
    replies: int
    migrations: int
    usd: float
    seconds: float
    share_of_budget: float
    gain: Gain | None  # over the seed
    shapes: tuple[str, ...]
    best_times_us: tuple[float, ...]  # by shape


ProgressCallback = Callable[[Progress], None]


class ProgressReporter:
    """Reports each new record of a run once."""

    def __init__(
        self,
        state: CampaignState,
        budget: Budget,
        winner: WinnerFile,
        hooks: Hooks,
        watch: ProgressCallback | None,
    ) -> None:
        self._state = state
        self._history = history = state.history
        self._budget = budget
        self._winner = winner
        self._hooks = hooks
        self._watch = watch
        self._next_snapshot = now()
        self._attempts_logged = len(history.attempts)
        self._migrations_logged = len(history.migrations)
        self._restarts_logged = len(history.restarts)
        self._written: str | None = None
        _log.info(
            f"{history.problem.name} on {history.bench.hardware}: "
            f"PyTorch takes {format_time(history.bench.eager_us)}"
            + (f", the seed {format_time(history.seed_us())}" if history.seed_us() else "")
        )
        if len(history.seeds) > 1 and not history.phase:
            for seed in history.seeds:
                idea = seed.plan.idea or Idea(seed.id)
                _log.info(f"{format_time(history.time_us(seed.id)):>9}  {idea.text}")

    def report(self) -> None:
        """Log what is new, update the winner's file, and send a snapshot if one is due."""
        history = self._history
        news = list(
            islice(reversed(history.attempts.values()), len(history.attempts) - self._attempts_logged)
        )
        for attempt in reversed(news):
            _log.info(self._line(attempt))
        for move in history.migrations[self._migrations_logged :]:
            _log.info(f"{move.candidate} migrates from {move.origin} to {move.destination}")
        for restart in history.restarts[self._restarts_logged :]:
            _log.info(f"{restart.island} restarts from {restart.candidate}, with {', '.join(restart.tags)}")
        self._attempts_logged, self._migrations_logged = len(history.attempts), len(history.migrations)
        self._restarts_logged = len(history.restarts)
        self._write_winner()
        if self._watch and now() >= self._next_snapshot:
            self._next_snapshot = now() + _SECONDS_BETWEEN_SNAPSHOTS
            self._watch(self._snapshot())

    def report_inspection(self, inspection: Inspection) -> None:
        """Log compute-sanitizer's finding, and replace the winner's file if it found a fault."""
        if inspection.fault:
            _log.warning(f"compute-sanitizer rejects {inspection.candidate}: {inspection.fault}")
            self._winner.remove()
        else:
            _log.info(inspection.skipped or f"compute-sanitizer finds no fault in {inspection.candidate}")
        self.report()

    def _line(self, attempt: Attempt) -> str:
        plan = self._history.plans[attempt.id]
        time_us = self._history.time_us(attempt.candidate) if attempt.candidate else None
        ideas = attempt.ideas or ([plan.idea] if plan.idea else [])
        caveat = self._history.caveat(attempt.candidate or "")
        detail = summarise_failure(attempt.reason or caveat or " | ".join(idea.text for idea in ideas), 160)
        columns = f"{plan.island:<8} {plan.mutator:<9} {attempt.outcome:<9} {format_time(time_us):>9}"
        times = self._history.times_us(self._history.candidates.get(attempt.candidate or ""))
        by_shape = f" ({', '.join(map(format_time, times))})" if len(times) > 1 else ""
        return f"{columns}{by_shape}  {detail}"

    def _write_winner(self) -> None:
        best = self._history.best()
        if best and best.id != self._written:
            self._winner.write(best.id)
            self._written = best.id
            self._hooks.announce_best()
        elif not best and self._history.evaluations and self._written is None:
            self._winner.remove()  # it may hold a winner that is now rejected
            self._written = ""

    def _snapshot(self) -> Progress:
        history, best = self._history, self._history.best()
        islands = tuple(
            IslandProgress(
                name,
                len(island.members),
                island.evaluations,
                island.members.elite.time_us if island.members.elite else None,
                island.latest_idea,
            )
            for name, island in self._state.population.islands.items()
        )
        return Progress(
            islands=islands,
            best_us=history.time_us(best.id) if best else None,
            speedup=verdict.speedup if (verdict := history.best_verdict()) else None,
            evaluations=history.evaluations,
            replies=len(history.replies),
            migrations=len(history.migrations),
            usd=history.used()["usd"],
            seconds=self._budget.seconds,
            share_of_budget=self._budget.share_used(),
            gain=history.gain(),
            shapes=tuple(shape.label for shape in history.bench.shapes),
            best_times_us=history.times_us(best),
        )
