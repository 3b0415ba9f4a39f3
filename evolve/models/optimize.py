"""Runs the campaigns of a model's problems under one budget. All that it knows lies in their folders."""

import logging
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from evolve import campaign, config
from evolve.campaign import ProgressCallback, RunRequest, RunSpec
from evolve.config import BudgetSettings
from evolve.core.errors import NoStart, UsageError, read_text
from evolve.core.source import fingerprint
from evolve.models import schedule, session, winners
from evolve.models.manifest import Bottleneck, Manifest, Subject
from evolve.models.reports import EXHAUSTED, NEEDS_LLM, Optimization, ProblemProgress
from evolve.models.schedule import Standing
from evolve.store import History
from evolve.store.run_dirs import MODEL_FILE

_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class OptimizeOptions:
    settings: Path | None
    device: str | None
    limits: Mapping[str, float | None]


def prepare(subject: Subject, out: Path | None, terms: OptimizeOptions, top: int | None) -> Path:
    """The model's folder. Its problems are extracted, unless it has them."""
    config.validate({"budget": dict(terms.limits)}, "")
    folder = out or Path("runs", subject.name)
    if not (folder / MODEL_FILE).is_file():
        session.extract(subject, folder, terms.device, top)
        return folder
    manifest, wanted = Manifest.read(folder), subject.moved(Path(), folder)
    stored = manifest.subject
    if stored.is_lost(folder) and Path(stored.location).name == Path(wanted.location).name:
        stored = replace(stored, location=wanted.location)
    if stored != wanted or top not in (None, manifest.top):
        raise UsageError(
            f"{folder} is for another model, or other options; "
            f"go on with `evolve optimize {shlex.quote(str(folder))}`, or choose another folder with -o"
        )
    if stored != manifest.subject:
        replace(manifest, subject=stored).write(folder)
    return folder


def optimize(folder: Path, terms: OptimizeOptions, watch: ProgressCallback | None = None) -> Optimization:
    return _Optimizer(folder, terms, watch).run()


class _Optimizer:
    def __init__(self, folder: Path, terms: OptimizeOptions, watch: ProgressCallback | None) -> None:
        self._folder = folder
        self._manifest = Manifest.read(folder)
        self._watch = watch
        self._standings = {
            one.name: Standing(one, History.found_in(folder / one.name)) for one in self._manifest.problems
        }
        self._set_aside = {  # for this run, with the reason
            one.name: fault for one in self._manifest.problems if (fault := _fault_in(folder, one))
        }
        self._orders = self._read_orders(terms)
        self._limits: BudgetSettings = next(iter(self._orders.values())).limits
        self._have_run: set[str] = set()
        self._wanting_replies: set[str] = set()

    def run(self) -> Optimization:
        while not (reason := self._why_over()):
            open_ones = self._open()
            chosen = schedule.choose(open_ones)
            remaining = schedule.left(self._limits, list(self._standings.values()))
            if not self._run_slice(chosen, schedule.slice_for(chosen, open_ones, remaining)):
                reason = campaign.INTERRUPTED
                break
        return Optimization(
            self._manifest.subject.name,
            reason,
            self._predicted(),
            tuple(map(self._part, self._standings.values())),
        )

    def _read_orders(self, terms: OptimizeOptions) -> dict[str, RunSpec]:
        """A campaign that begins late takes the settings of one that has begun."""
        device = self._manifest.device_for(terms.device)
        orders = {
            name: RunRequest(
                self._folder / name, self._folder / name, terms.settings, (), device, terms.limits
            ).resolve()
            for name in self._standings
            if name not in self._set_aside
        }
        if not orders:
            raise UsageError(f"no problem in {self._folder} is left: {'; '.join(self._set_aside.values())}")
        begun = [self._standings[name] for name in orders if self._standings[name].history]
        lead = orders[max(begun, key=lambda one: one.problem.time_us).problem.name] if begun else None
        if not lead:
            return orders
        for spec in orders.values():
            campaign.keep_limits(spec.folder, lead.limits)
        return {name: replace(spec, config=lead.config, limits=lead.limits) for name, spec in orders.items()}

    def _run_slice(self, chosen: Standing, limits: BudgetSettings) -> bool:
        """False if the user interrupts it."""
        name, share = chosen.problem.name, chosen.problem.time_us / self._manifest.time_us
        _log.info(f"{name}, which was {share:.0%} of the model's time, gets the next slice.")
        try:
            ending = campaign.run(replace(self._orders[name], limits=limits), self._watch)
        except NoStart as error:
            self._set_aside[name] = NEEDS_LLM if error.cause == "no seed" else str(error)
            _log.warning(f"Going on without {name}: {self._set_aside[name]}")
            return True
        now = self._standings[name] = Standing(chosen.problem, ending.history)
        self._have_run.add(name)
        if ending.wants_replies:
            self._wanting_replies.add(name)
        has_spent = (
            now.used[one] >= limit > chosen.used[one]
            for one in ("evals", "minutes")
            if (limit := getattr(limits, one))
        )
        has_paid = ending.out_of_funds and now.used["replies"] > chosen.used["replies"]
        if not (any(has_spent) or has_paid):
            self._set_aside[name] = ending.reason
        return ending.reason != campaign.INTERRUPTED

    def _why_over(self) -> str | None:
        limits = self._limits
        remaining = schedule.left(limits, list(self._standings.values()))
        if limits.speedup and self._predicted() >= limits.speedup:
            return f"the target of {limits.speedup:g}× for the model is predicted"
        if remaining.get("evals") == 0:
            return f"the budget of {limits.evals} evaluations is spent"
        if remaining.get("minutes") == 0:
            return f"the budget of {limits.minutes:g} min is spent"
        return None if self._open() else EXHAUSTED

    def _open(self) -> list[Standing]:
        return [one for one in self._standings.values() if not self._why_done(one)]

    def _why_done(self, standing: Standing) -> str | None:
        name = standing.problem.name
        return standing.why_done(self._limits.stall, has_run=name in self._have_run) or self._set_aside.get(
            name
        )

    def _predicted(self) -> float:
        return winners.predicted_speedup(self._manifest, (one.saved_us for one in self._standings.values()))

    def _part(self, standing: Standing) -> ProblemProgress:
        problem, used = standing.problem, standing.used
        return ProblemProgress(
            problem=problem.name,
            share=problem.time_us / self._manifest.time_us,
            speedup=standing.speedup,
            evaluations=int(used["evals"]),
            minutes=used["minutes"],
            usd=used["usd"],
            done=self._why_done(standing),
            wants_replies=problem.name in self._wanting_replies,
        )


def _fault_in(folder: Path, problem: Bottleneck) -> str | None:
    """Kernels for another function would never fit the model."""
    if not (path := folder / problem.name / "problem.py").is_file():
        return f"{path} is gone"
    with suppress(SyntaxError):
        if fingerprint(read_text(path, "problem file")) == problem.problem:
            return None
    return f"{path} has changed in more than its comments"
