"""Keeps the winners that are right and faster in the model, first in eager mode and then in torch.compile."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, get_args

import torch
from torch._dynamo.exc import TorchDynamoException

from evolve.core.records import Precision
from evolve.core.units import format_gain
from evolve.fitness.arena import synchronize
from evolve.fitness.judge import hardware
from evolve.models import winners
from evolve.models.applying import Kernel, Patch
from evolve.models.manifest import Manifest
from evolve.models.reports import Drift, KernelTrial, Mode, Race, Verification
from evolve.models.session import Suspicion
from evolve.models.tracing.state import forward_set
from evolve.models.verifying.outputs import Checker, Wrong
from evolve.models.verifying.racing import TimedModel, race
from evolve.models.winners import Winner
from evolve.models.workloads import Workload
from evolve.problems import user_code
from evolve.utils.text import one_line

_NOT_TRIED = "not tried"
_HARMLESS = 0.99
_ENOUGH_OF_THE_GAIN = 0.8  # that was predicted; with less, the runners-up are tried
_BEYOND_NOISE = 1.02  # between two races
_GRAPHS: Mode = "CUDA graphs"
_log = logging.getLogger("evolve")


class _LeftOut(Exception):
    pass


@dataclass
class _EagerResult:
    """Of one kernel in eager mode."""

    winner: Winner
    trial: KernelTrial
    drift: Drift | None = None

    @property
    def gain(self) -> float:
        return 0 if self.trial.left_out else self.trial.measured or 0

    @property
    def is_disappointing(self) -> bool:
        return self.gain - 1 < _ENOUGH_OF_THE_GAIN * (self.trial.predicted - 1)

    def beats(self, other: "_EagerResult") -> bool:
        return self.gain > other.gain * _BEYOND_NOISE

    def note(self, **findings: Any) -> None:
        self.trial = replace(self.trial, **findings)


def verify(workload: Workload, folder: Path, *, compile: bool, suspicion: Suspicion) -> Verification:
    manifest = Manifest.read(folder)
    found = sorted(winners.of(folder, manifest), key=lambda one: -one.saved_us)
    verifier = _Verifier(workload, manifest, found, suspicion)
    kept = verifier.choose()
    races = [verifier.race_eagerly(kept)]
    races += [verifier.race_compiled(kept) if compile else Race("torch.compile", skipped=_NOT_TRIED)]
    if workload.device.type == "cuda":
        races += [verifier.race_captured(kept)]  # last, for a failed capture leaves CUDA in doubt
    return Verification(
        model=manifest.subject.name,
        hardware=hardware.name(workload.device),
        kernels=tuple(verifier.trials.values()),
        predicted=winners.predicted_speedup(manifest, (one.saved_us for one in kept)),
        races=tuple(races),
        drift=verifier.drift,
        tokens=workload.tokens,
    )


class _Verifier:
    def __init__(
        self, workload: Workload, manifest: Manifest, found: Sequence[Winner], suspicion: Suspicion
    ) -> None:
        self.trials: dict[str, KernelTrial] = {}  # by problem
        self.drift: Drift | None = None  # with all that are kept so far
        self._manifest = manifest
        self._winners = found
        self._workload = workload
        self._suspicion = suspicion
        self._compiled_calls = 0
        self._run = workload.prepared(0)
        loosest: Precision = max(
            (one.bench.precision for one in found), key=get_args(Precision).index, default="strict"
        )
        self._checker = Checker(workload, loosest)

    def choose(self) -> list[Winner]:
        """The most promising first. Each is tried in the model that has those before it."""
        kept: list[Winner] = []
        for best in self._winners:
            _log.info(f"Trying {best.problem.name} in the model.")
            lead = self._outcome(best, kept)
            for other in best.runners_up:
                if lead.is_disappointing and (outcome := self._outcome(other, kept)).beats(lead):
                    lead = outcome
            self.trials[best.problem.name] = lead.trial
            if not lead.trial.left_out:
                kept.append(lead.winner)
                self.drift = lead.drift
        return kept

    def race_eagerly(self, kept: Sequence[Winner]) -> Race:
        return race("eager", self._runner([])[0], self._runner(kept)[0] if kept else None)

    def race_captured(self, kept: Sequence[Winner]) -> Race:
        if self._workload.driver:
            return Race(_GRAPHS, skipped="a driver's own code cannot be captured")
        if crash := self._suspicion.crashed.get(_GRAPHS):
            return Race(_GRAPHS, skipped=crash)
        plain, (evolved, _) = self._runner([])[0], self._runner(kept)
        with self._suspicion.of(_GRAPHS):
            try:
                return race(_GRAPHS, plain.captured(), evolved.captured() if kept else None)
            except RuntimeError as error:
                return Race(_GRAPHS, skipped=f"it cannot be captured: {_brief(error)}")

    def race_compiled(self, kept: Sequence[Winner]) -> Race:
        """A kernel ends the compiler's own fusion around it, and so may not pay there."""
        mode: Mode = "torch.compile"
        _log.info("Compiling the model.")
        plain, _ = self._compiled([])
        try:
            plain.warm()
        except Exception as error:  # noqa: BLE001 - the compiler fails in many ways, and that is no fault of ours
            return Race(mode, skipped=f"it fails on the model itself: {_brief(error)}")
        if not self._compiled_calls:
            return Race(mode, skipped="the driver never calls the model's own forward")
        chosen: list[Kernel] = []
        best = plain

        def trial(winner: Winner) -> None:
            nonlocal best
            try:
                runner = self._checked([*chosen, kernel := Kernel(winner, in_graphs="traced")])
            except (TorchDynamoException, Wrong) as error:
                _log.info(f"It cannot be traced, so it is called as a whole: {_brief(error)}")
                runner = self._checked([*chosen, kernel := Kernel(winner, in_graphs="opaque")])
            # The compiler alone is a strong rival, so only a gain beyond doubt counts.
            _require_gain(race(mode, best, runner), is_expected=False)
            chosen.append(kernel)
            best = runner
            if kernel.in_graphs == "traced":
                self._note(winner, traced_by=str(torch.__version__))

        for winner in kept:
            _log.info(f"Compiling the model with {winner.problem.name}.")
            self._note(winner, left_out_of_compile=self._objection(winner, partial(trial, winner)))
        return race(mode, plain, best if chosen else None)

    def _note(self, winner: Winner, **findings: Any) -> None:
        self.trials[winner.problem.name] = replace(self.trials[winner.problem.name], **findings)

    def _checked(self, kernels: Sequence[Kernel]) -> TimedModel:
        runner, patch = self._compiled(kernels)
        self._require_reached(runner, patch)
        self._checker.check(runner.setting)
        return runner

    def _outcome(self, winner: Winner, kept: Sequence[Winner]) -> _EagerResult:
        predicted = winners.predicted_speedup(self._manifest, [winner.saved_us])
        outcome = _EagerResult(
            winner, KernelTrial(winner.problem.name, winner.id, predicted, left_out_of_compile=_NOT_TRIED)
        )
        outcome.note(left_out=self._objection(winner, partial(self._try, outcome, kept)))
        return outcome

    def _try(self, outcome: _EagerResult, kept: Sequence[Winner]) -> None:
        winner = outcome.winner
        runner, patch = self._runner([*kept, winner])
        outcome.note(reached=0.0)
        outcome.note(reached=min(1.0, self._require_reached(runner, patch) / winner.problem.calls))
        outcome.drift = self._checker.check(runner.setting)
        result = race("eager", self._runner(kept)[0], runner)
        outcome.note(measured=result.speedup)
        _require_gain(result, is_expected=winner.saved_us > 0)

    def _require_reached(self, runner: TimedModel, patch: Patch) -> int:
        """The calls of the last kernel in one pass."""
        runner.seconds(1)
        if not (calls := patch.kernels[-1].calls):
            raise _LeftOut(
                "; ".join(["no call reaches it", *(why for why, _ in patch.fallbacks.most_common(1))])
            )
        return calls

    def _runner(self, chosen: Sequence[Winner]) -> tuple[TimedModel, Patch]:
        patch = Patch(self._workload.model, [Kernel(one, in_graphs=None) for one in chosen])
        return TimedModel(self._run, self._workload.device, patch.on), patch

    def _compiled(self, kernels: Sequence[Kernel]) -> tuple[TimedModel, Patch]:
        model = self._workload.model
        with (patch := Patch(model, kernels)).on():
            forward = torch.compile(model.forward)

        @wraps(forward)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            self._compiled_calls += 1
            return forward(*args, **kwargs)

        @contextmanager
        def setting() -> Iterator[None]:
            with patch.on(), forward_set(model, compiled):
                yield

        return TimedModel(self._run, self._workload.device, setting), patch

    def _objection(self, winner: Winner, trial: Callable[[], None]) -> str | None:
        """Why a trial leaves it out, if it does."""
        if crash := self._suspicion.crashed.get(suspect := f"{winner.problem.name} {winner.id}"):
            return crash
        with self._suspicion.of(suspect):
            try:
                trial()
            except _LeftOut as reason:
                return str(reason)
            except Wrong as fault:
                return f"it breaks the model: {fault}"
            except Exception as error:  # noqa: BLE001 - a kernel may raise anything
                synchronize(self._workload.device)  # a fault that has spoilt CUDA must end this process
                return f"it breaks the model: {_brief(error)}"
        return None


def _require_gain(result: Race, *, is_expected: bool) -> None:
    """A gain that the judge has measured may hide in the model's noise, or show only under CUDA graphs."""
    assert result.speedup and result.interval
    (low, high), gain = result.interval, format_gain(result.speedup, result.interval)
    if high < 1:
        raise _LeftOut(f"it slows the model: {gain}")
    if (result.speedup < _HARMLESS) if is_expected else (low <= 1):
        raise _LeftOut(f"any gain is within the noise: {gain}")


def _brief(error: BaseException) -> str:
    return one_line(user_code.explain(error, ""), 300)
