"""A would-be elite's second trial: a paired timing in a new worker, an audit of its clock, and hard cases."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from evolve.core.records import Bench, PairedGain, Stage, Verdict
from evolve.core.source import fingerprint
from evolve.core.speedup import MARGIN, why_cannot_win
from evolve.fitness.judge import feedback
from evolve.fitness.judge.failures import Rejection, stage
from evolve.fitness.judge.remote.factory import WorkerFactory
from evolve.fitness.judge.remote.runner import CandidateRunner
from evolve.fitness.judge.stages import Stages
from evolve.fitness.judge.timing import statistics
from evolve.fitness.judge.timing.contention import ContentionMonitor
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.fitness.judge.timing.paired_calls import PairedCalls
from evolve.fitness.judge.timing.statistics import Calls
from evolve.fitness.judge.timing.timer import Timer
from evolve.fitness.protocol import Incumbent, SeedBaseline

# How far a screening may be off beside the seed's. Within this, only a paired timing can tell.
_DRIFT = {"cuda": 1.1, "cpu": 1.6}
_TRIES_TO_SETTLE = 3
_MOST_BATCHES = 4  # of paired calls, each in new workers
_MARGINS_OF_A_CLEAR_WIN = 3  # a first batch that shows this many times the margin needs no second


class Confirmation:
    """Decides whether a kernel that looked fast in screening really beats the incumbent."""

    def __init__(
        self,
        workers: WorkerFactory,
        lock: DeviceLock,
        contention: ContentionMonitor,
        timers: Sequence[Timer],
        stages: Stages,
        bench: Bench,
        max_slowdown: float,
    ) -> None:
        self._workers = workers
        self._lock = lock
        self._contention = contention
        self._timers = timers
        self._weights = [timer.weight for timer in timers]
        self._stages = stages
        self._bench = bench
        self._margin = MARGIN[bench.device]
        self._max_slowdown = max_slowdown

    def is_due(self, screened: Verdict, incumbent: Incumbent | None, seed: SeedBaseline | None) -> bool:
        """Return whether a screened kernel may win, or is so fast that its clock needs an audit."""
        if not screened.time_us:
            return False
        # It must trail the seed both by way of eager and by its bare times, since either can be noisy.
        seed_times_us = [timing.time_us for timing in seed.timings] if seed else []
        bare = feedback.with_slowdowns(screened, seed_times_us) if seed_times_us else screened
        limit = self._max_slowdown * _DRIFT[self._bench.device]
        is_hopeless = why_cannot_win(screened, limit) and why_cannot_win(bare, limit)
        return (
            incumbent is None
            or (self._may_win(screened, incumbent) and not is_hopeless)
            or _beats_roofline(screened)
        )

    def confirm(
        self, screened: Verdict, source: str, incumbent: Incumbent | None, seed: SeedBaseline | None
    ) -> Verdict:
        """Time a kernel again, check it on the hard cases if it wins, and return its final verdict."""
        calls, batch = None, 0
        while True:
            batch += 1
            with self._workers.start(source) as runner:
                verdict, calls = self._time_beside_others(screened, runner, incumbent, seed, calls)
                may_go_on = batch < _MOST_BATCHES and not verdict.unsettled_us
                if not (may_go_on and self._is_in_doubt(calls, incumbent, is_first=batch == 1)):
                    is_winner = verdict.confirmed or not incumbent
                    return self._after_hard_cases(verdict, runner, source) if is_winner else verdict

    def _after_hard_cases(self, verdict: Verdict, runner: CandidateRunner, source: str) -> Verdict:
        with self._lock:
            probes = verdict.probes + self._stages.check_would_be_elite(runner, source)
        verdict = replace(feedback.with_findings(verdict, runner), probes=probes)
        return replace(
            verdict, confirmed=verdict.confirmed and not verdict.gaps, assumptions=self._bench.assumptions
        )

    def _time_beside_others(
        self,
        screened: Verdict,
        runner: CandidateRunner,
        incumbent: Incumbent | None,
        seed: SeedBaseline | None,
        earlier: PairedCalls | None,
    ) -> tuple[Verdict, PairedCalls]:
        """Time it beside the elite and the seed. If one of those fails, its recorded time stands in."""
        names = {
            other.source: name
            for other, name in ((seed, "seed"), (incumbent, "elite"))
            if other and other.source
        }
        others: dict[str, CandidateRunner] = {}
        try:
            with ExitStack() as stack:
                for other in names:
                    others[other] = stack.enter_context(self._workers.start(other, is_baseline=True))
                return self._time_until_settled(screened, runner, others, incumbent, seed, earlier)
        except Rejection:
            failing = [other for other in names if other not in others or others[other].has_failed]
            if runner.has_failed or not failing:
                raise
        failed = failing[0]
        note = f"the {names[failed]} failed when it was run again, so this is compared with its recorded time"
        incumbent = replace(incumbent, source="") if incumbent and incumbent.source == failed else incumbent
        seed = None if seed and seed.source == failed else seed
        return self._time_beside_others(_with_note(screened, note), runner, incumbent, seed, earlier)

    def _time_until_settled(
        self,
        screened: Verdict,
        runner: CandidateRunner,
        others: dict[str, CandidateRunner],
        incumbent: Incumbent | None,
        seed: SeedBaseline | None,
        earlier: PairedCalls | None,
    ) -> tuple[Verdict, PairedCalls]:
        """Repeat the paired timing while the worker's clock and the judge's disagree, as under load."""
        for _ in range(_TRIES_TO_SETTLE):
            with self._lock, stage(Stage.TIMING):
                verdict, calls = self._contention.undisturbed(
                    partial(self._paired_timing, screened, runner, others, incumbent, seed, earlier)
                )
            if not verdict.unsettled_us:
                break
        return verdict, calls

    def _paired_timing(
        self,
        screened: Verdict,
        runner: CandidateRunner,
        others: dict[str, CandidateRunner],
        incumbent: Incumbent | None,
        seed: SeedBaseline | None,
        earlier: PairedCalls | None,
    ) -> tuple[Verdict, PairedCalls]:
        """Time the kernel interleaved with eager and with `others`, which are keyed by their source."""
        runs = (timer.confirm([runner, *others.values()]) for timer in self._timers)
        new_ours, *rest, new_eager = zip(*runs, strict=True)
        paired = PairedCalls(new_ours, dict(zip(others, rest, strict=True)), new_eager).pooled_with(earlier)
        ours, theirs, eager = paired.ours, paired.theirs, paired.eager
        verdict = feedback.with_timings(screened, ours, eager, self._bench)
        if incumbent and incumbent.source in theirs:
            # Only the paired calls must show the margin. The elite's recorded time may have been a lucky one.
            won = statistics.wins(ours, theirs[incumbent.source], self._weights, self._margin)
            won = won and (verdict.time_us or 0) < incumbent.time_us
        else:
            won = self._may_win(verdict, incumbent)
        if (won or _beats_roofline(verdict)) and (audited := self._audited(ours, runner)):
            ours, claimed_us = audited, verdict.time_us
            verdict = replace(
                feedback.with_timings(screened, ours, eager, self._bench), unsettled_us=claimed_us
            )
            # A false clock would win every later paired timing, so it leads only where no other kernel can.
            won = incumbent is None
        gains = (
            PairedGain(fingerprint(other), *statistics.paired_gain(ours, calls, self._weights))
            for other, calls in theirs.items()
        )
        verdict = replace(verdict, gains=tuple(gains))
        if seed:
            verdict = feedback.with_seed_timings(
                verdict, fingerprint(seed.source), ours, theirs[seed.source], self._bench
            )
        if _beats_roofline(verdict):
            verdict = _with_note(verdict, "faster than the measured roofline, also by the judge's own clock")
        return replace(verdict, confirmed=won and not why_cannot_win(verdict, self._max_slowdown)), paired

    def _is_in_doubt(self, calls: PairedCalls, incumbent: Incumbent | None, *, is_first: bool) -> bool:
        """Return whether a kernel looks faster than the elite by the margin, but these calls do not show it.

        Two processes can differ by the margin, so a narrow win must hold in a second pair of workers.
        """
        if not (incumbent and (elite := calls.theirs.get(incumbent.source))):
            return False
        looks_faster = statistics.paired_gain(calls.ours, elite, self._weights).value > 1 / (1 - self._margin)
        needed = self._margin * (_MARGINS_OF_A_CLEAR_WIN if is_first else 1)
        return looks_faster and not statistics.wins(calls.ours, elite, self._weights, needed)

    def _audited(self, samples: Calls, runner: CandidateRunner) -> Calls | None:
        """Return the calls as the judge's clock has them, if that refutes the worker's."""
        pairs = list(zip(self._timers, samples, strict=True))
        factors = [timer.audit(runner, calls, self._lock) for timer, calls in pairs]
        if not any(factors):
            return None
        return [
            [replace(call, time_us=call.time_us * (factor or 1)) for call in calls]
            for calls, factor in zip(samples, factors, strict=True)
        ]

    def _may_win(self, verdict: Verdict, incumbent: Incumbent | None) -> bool:
        return incumbent is None or (verdict.time_us or 0) < (1 - self._margin) * incumbent.time_us


def _beats_roofline(verdict: Verdict) -> bool:
    return any((timing.roofline_share or 0) > 1 for timing in verdict.timings)


def _with_note(verdict: Verdict, note: str) -> Verdict:
    return replace(verdict, notes=(*verdict.notes, note))
