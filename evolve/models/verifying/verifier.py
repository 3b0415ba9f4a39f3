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
from evolve.models.reports import Drift, KernelTrial, Mode, ModelTiming, Verification
from evolve.models.session import CrashMarker
from evolve.models.tracing.state import forward_set
from evolve.models.verifying.outputs import OutputChecker, WrongOutput
from evolve.models.verifying.timing import TimedModel, time_models
from evolve.models.winners import Winner
from evolve.models.workloads import Workload
from evolve.problems import user_code
from evolve.utils.text import one_line

_NOT_TRIED = "not tried"
_MIN_HARMLESS_SPEEDUP = 0.99
_MIN_SHARE_OF_PREDICTED_GAIN = 0.8  # with less, the runners-up are tried
_NOISE_MARGIN = 1.02  # between two timings
_GRAPHS: Mode = "CUDA graphs"
_log = logging.getLogger("evolve")


class _LeftOut(Exception):
    """A kernel is not to be used. The message says why."""


@dataclass
class _EagerResult:
    """How one kernel did in eager mode."""

    winner: Winner
    trial: KernelTrial
    drift: Drift | None = None

    @property
    def gain(self) -> float:
        """The model's measured speed-up with it, or 0 if it is left out."""
        return 0 if self.trial.left_out else self.trial.measured or 0

    @property
    def is_disappointing(self) -> bool:
        """Whether it gains much less than the judge's times predicted."""
        return self.gain - 1 < _MIN_SHARE_OF_PREDICTED_GAIN * (self.trial.predicted - 1)

    def beats(self, other: "_EagerResult") -> bool:
        """Return whether it gains more than another, beyond the noise."""
        return self.gain > other.gain * _NOISE_MARGIN

    def update(self, **fields: Any) -> None:
        """Set fields of its trial."""
        self.trial = replace(self.trial, **fields)


def verify(workload: Workload, folder: Path, *, compile: bool, crash_marker: CrashMarker) -> Verification:
    """Choose which of a folder's winners to keep, and time the model with them in each mode."""
    manifest = Manifest.read(folder)
    candidates = sorted(winners.read_all(folder, manifest), key=lambda winner: -winner.saved_us)
    verifier = _Verifier(workload, manifest, candidates, crash_marker)
    kept = verifier.choose()
    timings = [verifier.time_eager(kept)]
    timings += [verifier.time_compiled(kept) if compile else ModelTiming("torch.compile", skipped=_NOT_TRIED)]
    if workload.device.type == "cuda":
        timings += [verifier.time_captured(kept)]  # last, as a failed capture may break CUDA
    return Verification(
        model=manifest.subject.name,
        hardware=hardware.name(workload.device),
        kernels=tuple(verifier.trials.values()),
        predicted=winners.predicted_speedup(manifest, (winner.saved_us for winner in kept)),
        races=tuple(timings),
        drift=verifier.drift,
        tokens=workload.tokens,
    )


class _Verifier:
    """Adds kernels to a model one at a time, and keeps each that is right and faster."""

    def __init__(
        self, workload: Workload, manifest: Manifest, candidates: Sequence[Winner], crash_marker: CrashMarker
    ) -> None:
        self.trials: dict[str, KernelTrial] = {}  # by problem
        self.drift: Drift | None = None  # with all the kernels that are kept so far
        self._manifest = manifest
        self._winners = candidates
        self._workload = workload
        self._crash_marker = crash_marker
        self._compiled_calls = 0
        self._run = workload.prepared(0)
        loosest: Precision = max(
            (winner.bench.precision for winner in candidates), key=get_args(Precision).index, default="strict"
        )
        self._checker = OutputChecker(workload, loosest)

    def choose(self) -> list[Winner]:
        """Return the winners to keep in eager mode. Each is tried with those that were kept before it."""
        kept: list[Winner] = []
        for best in self._winners:
            _log.info(f"Trying {best.problem.name} in the model.")
            chosen = self._try_eager(best, kept)
            for other in best.runners_up:
                if chosen.is_disappointing and (outcome := self._try_eager(other, kept)).beats(chosen):
                    chosen = outcome
            self.trials[best.problem.name] = chosen.trial
            if not chosen.trial.left_out:
                kept.append(chosen.winner)
                self.drift = chosen.drift
        return kept

    def time_eager(self, kept: Sequence[Winner]) -> ModelTiming:
        """Time the model in eager mode, without and with the kernels."""
        return time_models("eager", self._eager_model([])[0], self._eager_model(kept)[0] if kept else None)

    def time_captured(self, kept: Sequence[Winner]) -> ModelTiming:
        """Time the model as a CUDA graph, without and with the kernels."""
        if self._workload.driver:
            return ModelTiming(_GRAPHS, skipped="a driver's own code cannot be captured")
        if crash := self._crash_marker.crashed.get(_GRAPHS):
            return ModelTiming(_GRAPHS, skipped=crash)
        plain, (evolved, _) = self._eager_model([])[0], self._eager_model(kept)
        with self._crash_marker.blaming(_GRAPHS):
            try:
                return time_models(_GRAPHS, plain.captured(), evolved.captured() if kept else None)
            except RuntimeError as error:
                return ModelTiming(_GRAPHS, skipped=f"it cannot be captured: {_describe(error)}")

    def time_compiled(self, kept: Sequence[Winner]) -> ModelTiming:
        """Time the model under torch.compile, without and with the kernels that are faster there.

        A kernel stops the compiler's own fusion around it, so each is tried again.
        """
        mode: Mode = "torch.compile"
        _log.info("Compiling the model.")
        plain, _ = self._compiled_model([])
        try:
            plain.warm_up()
        except Exception as error:  # noqa: BLE001 - the compiler fails in many ways
            return ModelTiming(mode, skipped=f"it fails on the model itself: {_describe(error)}")
        if not self._compiled_calls:
            return ModelTiming(mode, skipped="the driver never calls the model's own forward")
        chosen: list[Kernel] = []
        best = plain

        def trial(winner: Winner) -> None:
            nonlocal best
            try:
                timed = self._compile_and_check([*chosen, kernel := Kernel(winner, in_graphs="traced")])
            except (TorchDynamoException, WrongOutput) as error:
                _log.info(f"It cannot be traced, so it is called as a whole: {_describe(error)}")
                timed = self._compile_and_check([*chosen, kernel := Kernel(winner, in_graphs="opaque")])
            # The compiler alone is a strong baseline, so only a gain beyond the noise counts.
            _require_gain(time_models(mode, best, timed), is_expected=False)
            chosen.append(kernel)
            best = timed
            if kernel.in_graphs == "traced":
                self._update_trial(winner, traced_by=str(torch.__version__))

        for winner in kept:
            _log.info(f"Compiling the model with {winner.problem.name}.")
            self._update_trial(winner, left_out_of_compile=self._why_left_out(winner, partial(trial, winner)))
        return time_models(mode, plain, best if chosen else None)

    def _update_trial(self, winner: Winner, **fields: Any) -> None:
        self.trials[winner.problem.name] = replace(self.trials[winner.problem.name], **fields)

    def _compile_and_check(self, kernels: Sequence[Kernel]) -> TimedModel:
        timed, patch = self._compiled_model(kernels)
        self._require_reached(timed, patch)
        self._checker.check(timed.context)
        return timed

    def _try_eager(self, winner: Winner, kept: Sequence[Winner]) -> _EagerResult:
        predicted = winners.predicted_speedup(self._manifest, [winner.saved_us])
        outcome = _EagerResult(
            winner, KernelTrial(winner.problem.name, winner.id, predicted, left_out_of_compile=_NOT_TRIED)
        )
        outcome.update(left_out=self._why_left_out(winner, partial(self._check_and_time, outcome, kept)))
        return outcome

    def _check_and_time(self, outcome: _EagerResult, kept: Sequence[Winner]) -> None:
        winner = outcome.winner
        timed, patch = self._eager_model([*kept, winner])
        outcome.update(reached=0.0)
        outcome.update(reached=min(1.0, self._require_reached(timed, patch) / winner.problem.calls))
        outcome.drift = self._checker.check(timed.context)
        result = time_models("eager", self._eager_model(kept)[0], timed)
        outcome.update(measured=result.speedup)
        _require_gain(result, is_expected=winner.saved_us > 0)

    def _require_reached(self, timed: TimedModel, patch: Patch) -> int:
        """Return how often one pass calls the last kernel. Raises _LeftOut if it never does."""
        timed.seconds(1)
        if not (calls := patch.kernels[-1].calls):
            raise _LeftOut(
                "; ".join(["no call reaches it", *(why for why, _ in patch.fallbacks.most_common(1))])
            )
        return calls

    def _eager_model(self, chosen: Sequence[Winner]) -> tuple[TimedModel, Patch]:
        patch = Patch(self._workload.model, [Kernel(winner, in_graphs=None) for winner in chosen])
        return TimedModel(self._run, self._workload.device, patch.on), patch

    def _compiled_model(self, kernels: Sequence[Kernel]) -> tuple[TimedModel, Patch]:
        model = self._workload.model
        with (patch := Patch(model, kernels)).on():
            forward = torch.compile(model.forward)

        @wraps(forward)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            self._compiled_calls += 1
            return forward(*args, **kwargs)

        @contextmanager
        def context() -> Iterator[None]:
            with patch.on(), forward_set(model, compiled):
                yield

        return TimedModel(self._run, self._workload.device, context), patch

    def _why_left_out(self, winner: Winner, trial: Callable[[], None]) -> str | None:
        """Run a trial of a kernel, and return why the kernel is left out, or None if it is kept."""
        if crash := self._crash_marker.crashed.get(suspect := f"{winner.problem.name} {winner.id}"):
            return crash
        with self._crash_marker.blaming(suspect):
            try:
                trial()
            except _LeftOut as reason:
                return str(reason)
            except WrongOutput as fault:
                return f"it breaks the model: {fault}"
            except Exception as error:  # noqa: BLE001 - a kernel may raise anything
                synchronize(self._workload.device)  # a fault that broke CUDA must end this process
                return f"it breaks the model: {_describe(error)}"
        return None


def _require_gain(result: ModelTiming, *, is_expected: bool) -> None:
    """Raise _LeftOut unless the kernel makes the model faster.

    If the judge measured a gain (`is_expected`), doing no harm is enough: the gain may hide in the model's
    noise, or show only under CUDA graphs.
    """
    assert result.speedup and result.interval
    (low, high), gain = result.interval, format_gain(result.speedup, result.interval)
    if high < 1:
        raise _LeftOut(f"it slows the model: {gain}")
    if (result.speedup < _MIN_HARMLESS_SPEEDUP) if is_expected else (low <= 1):
        raise _LeftOut(f"any gain is within the noise: {gain}")


def _describe(error: BaseException) -> str:
    return one_line(user_code.explain(error, ""), 300)
