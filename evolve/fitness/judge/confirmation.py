"""A would-be elite's second timing: in a new worker, beside the incumbent, and by the judge's own clock."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from evolve.fitness.client import Rival, Yardstick
from evolve.fitness.judge import feedback, statistics
from evolve.fitness.judge.contestant import Contestant
from evolve.fitness.judge.entrance import Entrance
from evolve.fitness.judge.load import Lookout
from evolve.fitness.judge.probing import Prober
from evolve.fitness.judge.stages import Rejection, stage
from evolve.fitness.judge.statistics import Calls, Sample
from evolve.fitness.judge.timer import Timer
from evolve.fitness.judge.turn import Turn
from evolve.records import Bench, Stage, Verdict
from evolve.source import fingerprint
from evolve.standing import MARGIN, too_slow

# How far a time may have moved since the seed was timed. Within this, only a duel with the seed can tell.
_DRIFT = {"cuda": 1.1, "cpu": 1.6}


class Confirmation:
    def __init__(
        self,
        entrance: Entrance,
        turn: Turn,
        lookout: Lookout,
        timers: Sequence[Timer],
        prober: Prober,
        bench: Bench,
        max_slowdown: float,
    ) -> None:
        self._entrance = entrance
        self._turn = turn
        self._lookout = lookout
        self._timers = timers
        self._prober = prober
        self._bench = bench
        self._margin = MARGIN[bench.device]
        self._max_slowdown = max_slowdown

    def is_due(self, screened: Verdict, rival: Rival | None) -> bool:
        hopeless = too_slow(screened, self._max_slowdown * _DRIFT[self._bench.device])
        may_win = self._may_lead(screened, rival) and not hopeless
        return bool(screened.time_us) and (may_win or _beats_roofline(screened))

    def confirm(
        self, screened: Verdict, source: str, rival: Rival | None, seed: Yardstick | None, beside_eager: bool
    ) -> Verdict:
        def duel(verdict: Verdict, others: dict[str | None, Contestant]) -> Verdict:
            with self._turn, stage(Stage.TIMING):
                return self._lookout.undisturbed(lambda: self._duel(verdict, contestant, others, rival, seed))

        with ExitStack() as stack:
            contestant = stack.enter_context(self._entrance.enter(source))
            try:
                kernels = dict.fromkeys(one.source for one in (rival, seed) if one)
                sources: list[str | None] = [*kernels, None] if beside_eager else [*kernels]
                others = {one: stack.enter_context(self._entrance.enter(one)) for one in sources}
                verdict = duel(screened, others)
            except Rejection:
                if contestant.has_failed:
                    raise
                who = "eager" if beside_eager else "the elite or the seed" if seed else "the elite"
                note = f"{who} failed when it was run again, so this is compared with its recorded time"
                verdict = duel(_noted(screened, note), {})
            if not verdict.confirmed:
                return verdict
            with self._turn:
                return replace(verdict, probes=verdict.probes + self._prober.sweep(contestant, source))

    def _duel(
        self,
        screened: Verdict,
        contestant: Contestant,
        others: dict[str | None, Contestant],
        rival: Rival | None,
        seed: Yardstick | None,
    ) -> Verdict:
        """`others` are by their source, and eager has none. Recorded times stand in for a missing one."""
        weights = [shape.weight for shape in self._bench.shapes]
        runs = (timer.confirm([contestant, *others.values()]) for timer in self._timers)
        ours, *rest = zip(*runs, strict=True)
        theirs = dict(zip(others, rest, strict=True))
        verdict = feedback.with_samples(screened, ours, self._bench)
        won = self._may_lead(verdict, rival)
        if won and rival and theirs:
            won = statistics.wins(ours, theirs[rival.source], weights, self._margin)
        if won or _beats_roofline(verdict):
            claimed, verdict = verdict, self._audited(verdict, ours, contestant)
            # A false clock would win every later duel too, so it may lead only where there is no other.
            won = won and (verdict is claimed or rival is None)
        if None in theirs and verdict.time_us:
            speedup = statistics.speedup(ours, theirs[None], weights, verdict.time_us)
            verdict = replace(verdict, speedup=speedup)
        if seed and theirs:
            beside = feedback.with_samples(verdict, theirs[seed.source], self._bench).timings
            verdict = replace(verdict, seed=fingerprint(seed.source), seed_timings=beside)
        if seed:
            verdict = feedback.against_seed(
                verdict, [one.time_us for one in verdict.seed_timings] or seed.times_us
            )
        if _beats_roofline(verdict):
            verdict = _noted(verdict, "faster than the measured roofline, also by the judge's own clock")
        return replace(verdict, confirmed=won and not too_slow(verdict, self._max_slowdown))

    def _audited(self, verdict: Verdict, samples: Calls, contestant: Contestant) -> Verdict:
        """The same verdict, unless the judge's clock refutes the worker's. Then the judge's time stands."""
        samples = list(samples)
        for index, (timer, claim) in enumerate(zip(self._timers, verdict.timings, strict=True)):
            if true_us := timer.audit(contestant, claim.time_us, self._turn):
                samples[index] = [Sample(true_us, claim.launch_us)]
                note = f"the worker's clock said {claim.time_us:.1f} µs, but the judge's {true_us:.1f} µs"
                verdict = feedback.with_samples(_noted(verdict, note), samples, self._bench)
        return verdict

    def _may_lead(self, verdict: Verdict, rival: Rival | None) -> bool:
        return rival is None or (verdict.time_us or 0) < (1 - self._margin) * rival.time_us


def _beats_roofline(verdict: Verdict) -> bool:
    return any((timing.roofline_share or 0) > 1 for timing in verdict.timings)


def _noted(verdict: Verdict, note: str) -> Verdict:
    return replace(verdict, notes=(*verdict.notes, note))
