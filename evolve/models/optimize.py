"""Runs the campaigns of a model's problems under one budget. All of its state is in their folders."""

import logging
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from evolve import campaign, config
from evolve.campaign import ProgressCallback, RunRequest, RunSpec
from evolve.config import BudgetSettings
from evolve.core.errors import ProblemUnusable, UsageError, read_text
from evolve.core.source import fingerprint
from evolve.models import schedule, session, winners
from evolve.models.manifest import Bottleneck, Manifest, Subject
from evolve.models.reports import EXHAUSTED, NEEDS_LLM, Optimization, ProblemProgress
from evolve.models.schedule import ProblemState
from evolve.store import History
from evolve.store.run_dirs import MODEL_FILE
from evolve.utils.plurals import counted

_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class OptimizeOptions:
    """The options of `evolve optimize` that apply to its campaigns."""

    settings: Path | None
    device: str | None
    limits: Mapping[str, float | None]


def prepare(subject: Subject, out: Path | None, options: OptimizeOptions, top: int | None) -> Path:
    """Return the model's folder, after extracting its problems unless it already has them."""
    config.validate({"budget": dict(options.limits)}, "")
    folder = out or Path("runs", subject.name)
    if not (folder / MODEL_FILE).is_file():
        session.extract(subject, folder, options.device, top)
        return folder
    manifest, wanted = Manifest.read(folder), subject.moved(Path(), folder)
    stored = manifest.subject
    if stored.is_missing(folder) and Path(stored.location).name == Path(wanted.location).name:
        stored = replace(stored, location=wanted.location)
    if stored != wanted or top not in (None, manifest.top):
        raise UsageError(
            f"{folder} is for another model, or other options; "
            f"resume with `evolve optimize {shlex.quote(str(folder))}`, or choose another folder with -o"
        )
    if stored != manifest.subject:
        replace(manifest, subject=stored).write(folder)
    return folder


def optimize(
    folder: Path, options: OptimizeOptions, on_progress: ProgressCallback | None = None
) -> Optimization:
    """Give slices of the budget to a model's problems until it is spent, or no problem can gain more."""
    return _Optimizer(folder, options, on_progress).run()


class _Optimizer:
    """The state of one `optimize` call."""

    def __init__(self, folder: Path, options: OptimizeOptions, on_progress: ProgressCallback | None) -> None:
        self._folder = folder
        self._manifest = Manifest.read(folder)
        self._on_progress = on_progress
        self._states = {
            problem.name: ProblemState(problem, History.found_in(folder / problem.name))
            for problem in self._manifest.problems
        }
        self._skipped = {  # for this run, with the reason
            problem.name: reason
            for problem in self._manifest.problems
            if (reason := _why_unusable(folder, problem))
        }
        self._specs = self._resolve_specs(options)
        self._limits: BudgetSettings = next(iter(self._specs.values())).limits
        self._have_run: set[str] = set()
        self._awaiting_replies: set[str] = set()

    def run(self) -> Optimization:
        """Run slices until there is a reason to stop, and return where each problem stands."""
        while not (reason := self._why_stop()):
            active = self._active()
            chosen = schedule.choose(active)
            remaining = schedule.remaining_budget(self._limits, list(self._states.values()))
            if not self._run_slice(chosen, schedule.slice_for(chosen, active, remaining)):
                reason = campaign.INTERRUPTED
                break
        return Optimization(
            self._manifest.subject.name,
            reason,
            self._predicted(),
            tuple(map(self._progress, self._states.values())),
        )

    def _resolve_specs(self, options: OptimizeOptions) -> dict[str, RunSpec]:
        """Return each problem's run. All take the settings of the largest problem that has started."""
        device = self._manifest.device_for(options.device)
        specs = {
            name: RunRequest(
                self._folder / name, self._folder / name, options.settings, (), device, options.limits
            ).resolve()
            for name in self._states
            if name not in self._skipped
        }
        if not specs:
            raise UsageError(f"no problem in {self._folder} is left: {'; '.join(self._skipped.values())}")
        if not (started := [self._states[name].problem for name in specs if self._states[name].history]):
            return specs
        largest = specs[max(started, key=lambda problem: problem.time_us).name]
        for spec in specs.values():
            campaign.keep_limits(spec.folder, largest.limits)
        return {
            name: replace(spec, config=largest.config, limits=largest.limits) for name, spec in specs.items()
        }

    def _run_slice(self, chosen: ProblemState, limits: BudgetSettings) -> bool:
        """Run one campaign up to these limits. Return False if the user interrupts it."""
        name, share = chosen.problem.name, self._manifest.share_of(chosen.problem)
        _log.info(f"{name}, which was {share:.0%} of the model's time, gets the next slice.")
        try:
            result = campaign.run(replace(self._specs[name], limits=limits), self._on_progress)
        except ProblemUnusable as error:
            self._skipped[name] = NEEDS_LLM if error.cause == "no seed" else str(error)
            _log.warning(f"Continuing without {name}: {self._skipped[name]}")
            return True
        now = self._states[name] = ProblemState(chosen.problem, result.history)
        self._have_run.add(name)
        if result.wants_replies:
            self._awaiting_replies.add(name)
        reached_limits = (
            now.used[limit_name] >= limit > chosen.used[limit_name]
            for limit_name in ("evals", "minutes")
            if (limit := getattr(limits, limit_name))
        )
        ran_out_of_funds = result.is_over_budget and now.used["replies"] > chosen.used["replies"]
        if not (any(reached_limits) or ran_out_of_funds):
            self._skipped[name] = result.reason
        return result.reason != campaign.INTERRUPTED

    def _why_stop(self) -> str | None:
        limits = self._limits
        remaining = schedule.remaining_budget(limits, list(self._states.values()))
        if limits.speedup and self._predicted() >= limits.speedup:
            return f"the target of {limits.speedup:g}× for the model is predicted"
        if remaining.get("evals") == 0:
            return f"the budget of {counted(limits.evals or 0, 'evaluation')} is spent"
        if remaining.get("minutes") == 0:
            return f"the budget of {limits.minutes:g} min is spent"
        return None if self._active() else EXHAUSTED

    def _active(self) -> list[ProblemState]:
        return [state for state in self._states.values() if not self._why_done(state)]

    def _why_done(self, state: ProblemState) -> str | None:
        name = state.problem.name
        return state.why_done(self._limits.stall, has_run=name in self._have_run) or self._skipped.get(name)

    def _predicted(self) -> float:
        return winners.predicted_speedup(self._manifest, (state.saved_us for state in self._states.values()))

    def _progress(self, state: ProblemState) -> ProblemProgress:
        problem, used = state.problem, state.used
        return ProblemProgress(
            problem=problem.name,
            share=self._manifest.share_of(problem),
            speedup=state.speedup,
            evaluations=int(used["evals"]),
            minutes=used["minutes"],
            usd=used["usd"],
            done=self._why_done(state),
            wants_replies=problem.name in self._awaiting_replies,
        )


def _why_unusable(folder: Path, problem: Bottleneck) -> str | None:
    """Return why a problem file is unusable, or None. Kernels for an edited one would not fit the model."""
    if not (path := folder / problem.name / "problem.py").is_file():
        return f"{path} is gone"
    with suppress(SyntaxError):
        if fingerprint(read_text(path, "problem file")) == problem.problem:
            return None
    return f"{path} has changed in more than its comments"
