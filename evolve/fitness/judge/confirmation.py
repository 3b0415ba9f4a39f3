"""A would-be elite's second timing: in a new worker, beside the incumbent, and by the judge's own clock."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from evolve.fitness.client import Rival
from evolve.fitness.judge import feedback, statistics
from evolve.fitness.judge.contestant import Contestant, Sample
from evolve.fitness.judge.entrance import Entrance
from evolve.fitness.judge.stages import Rejection, stage
from evolve.fitness.judge.timer import Timer
from evolve.fitness.judge.turn import Turn
from evolve.records import Bench, Stage, Verdict

# Two processes that run the same kernel differ by up to this share, which no number of calls averages out.
_MARGIN = {"cuda": 0.01, "cpu": 0.03}


class Confirmation:
    def __init__(self, entrance: Entrance, turn: Turn, timers: Sequence[Timer], bench: Bench) -> None:
        self._entrance = entrance
        self._turn = turn
        self._timers = timers
        self._bench = bench
        self._margin = _MARGIN[bench.device]

    def is_due(self, screened: Verdict, rival: Rival | None) -> bool:
        return bool(screened.time_us) and (self._may_lead(screened, rival) or _beats_roofline(screened))

    def confirm(self, screened: Verdict, source: str, rival: Rival | None) -> Verdict:
        with ExitStack() as stack:
            contestant = stack.enter_context(self._entrance.enter(source))
            try:
                incumbents = [stack.enter_context(self._entrance.enter(rival.source))] if rival else []
                return self._duel(screened, [contestant, *incumbents], rival)
            except Rejection:
                if contestant.has_failed:
                    raise
            note = "the elite failed when it was run again, so this is compared with its recorded time"
            return self._duel(_noted(screened, note), [contestant], rival)

    def _duel(self, screened: Verdict, contestants: list[Contestant], rival: Rival | None) -> Verdict:
        weights = [shape.weight for shape in self._bench.shapes]
        with self._turn, stage(Stage.TIMING):
            ours, *theirs = zip(*(timer.confirm(contestants) for timer in self._timers), strict=True)
            verdict = feedback.with_samples(screened, ours, self._bench)
            won = self._may_lead(verdict, rival) and all(
                statistics.wins(ours, other, weights, self._margin) for other in theirs
            )
            if won or _beats_roofline(verdict):
                claimed, verdict = verdict, self._audited(verdict, ours, contestants[0])
                # A false clock would win every later duel too, so it may lead only where there is no other.
                won = won and (verdict is claimed or rival is None)
        if _beats_roofline(verdict):
            verdict = _noted(verdict, "faster than the measured roofline, also by the judge's own clock")
        return replace(verdict, confirmed=won)

    def _audited(
        self, verdict: Verdict, samples: Sequence[Sequence[Sample]], contestant: Contestant
    ) -> Verdict:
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
