"""Sums up a campaign: its counts, its cost and its best kernel."""

from collections import Counter
from dataclasses import dataclass

from evolve.core.records import Baseline, Range, Stop, Timing, Verdict
from evolve.core.units import format_time
from evolve.store import History


@dataclass(frozen=True)
class BestKernel:
    """A campaign's best kernel, with its speed and what was checked."""

    id: str
    time_us: float
    speedup: float  # over eager PyTorch
    speedup_over_seed: float | None
    timings: tuple[Timing, ...]
    own_share: float | None
    sanitized: bool  # compute-sanitizer ran it, and found no fault
    interval_over_seed: tuple[float, float] | None
    probes: int  # the unlisted shapes that it was checked at
    unlisted_timings: tuple[Timing, ...]
    assumptions: tuple[str, ...]  # what it may rely on in the inputs' values
    caveat: str | None  # why it, or its time, cannot be taken at face value


@dataclass(frozen=True)
class ShapeTimes:
    """The times of the best kernel, the seed and the baselines at one shape."""

    label: str
    weight: float
    best_us: float | None
    seed_us: float | None
    eager_us: float
    baselines_us: dict[str, float]


@dataclass(frozen=True)
class Status:
    """A campaign's summary. Eager's, the seed's and the baselines' times are corrected for drift.

    They are the times that each would have taken at the moment when the best kernel was timed.
    """

    problem: str
    hardware: str
    attempts: int  # seeds and unfinished attempts included
    replies: int
    evaluations: int
    migrations: int
    usd: float
    unpriced_replies: int  # not counted in `usd`
    minutes: float
    outcomes: dict[str, int]
    eager_us: float
    compiled_us: float | None  # torch.compile, once it has been timed
    seed_us: float | None
    best: BestKernel | None
    tokens: int
    restarts: int
    stopped: str | None  # why the last run ended; None while it runs, or if it was killed
    shapes: list[ShapeTimes]
    ranges: dict[str, Range]  # if empty, a winner is checked only at the listed shapes
    baselines_us: dict[str, float | None]  # those that the settings name; None if one has no time
    recorded_calls: int  # the number that kernels are judged on
    lost_requests: int  # got no reply; `usd` and `tokens` include their estimated cost
    limits: dict[str, float]  # on dollars, tokens and replies


def status(history: History) -> Status:
    """Return a campaign's summary."""
    best = history.best_verdict()
    eager_us = (
        best.time_us * best.speedup if best and best.time_us and best.speedup else history.bench.eager_us
    )
    return Status(
        problem=history.problem.name,
        hardware=history.bench.hardware,
        attempts=len(history.plans),
        replies=len(history.replies),
        evaluations=history.evaluations,
        migrations=len(history.migrations),
        usd=history.used()["usd"],
        unpriced_replies=sum(reply.usd is None for reply in history.replies.values()),
        minutes=history.seconds / 60,
        outcomes=dict(Counter(history.outcome(plan).outcome.value for plan in history.plans).most_common()),
        eager_us=eager_us,
        compiled_us=_scaled_time_us(history.compiled(), eager_us),
        seed_us=gain.seed_us if (gain := history.gain()) else None,
        best=_best(history),
        tokens=history.tokens + history.lost_tokens,
        restarts=len(history.restarts),
        stopped=history.phase.reason if isinstance(history.phase, Stop) else None,
        shapes=_shapes(history, best),
        ranges=history.bench.ranges,
        baselines_us={
            name: _scaled_time_us(baseline, eager_us) for name, baseline in _named_baselines(history).items()
        },
        recorded_calls=history.bench.recorded_calls,
        lost_requests=history.lost_count,
        limits=history.setup.limits,
    )


def _best(history: History) -> BestKernel | None:
    candidate = history.best()
    verdict = history.verdict(candidate.id) if candidate else None
    if not candidate or not verdict or not verdict.time_us or not verdict.speedup:
        return None
    gain = history.gain()
    inspection = history.inspections.get((history.bench.key, candidate.id))
    return BestKernel(
        id=candidate.id,
        time_us=verdict.time_us,
        speedup=verdict.speedup,
        speedup_over_seed=gain.ratio if gain else None,
        timings=verdict.timings,
        own_share=verdict.own_share,
        sanitized=inspection is not None and not inspection.skipped,
        interval_over_seed=gain.interval if gain else None,
        probes=verdict.probes,
        unlisted_timings=verdict.unlisted_timings,
        assumptions=(history.current_verdict(candidate.id) or verdict).assumptions,
        caveat=_caveat(history, candidate.id),
    )


def _caveat(history: History, best: str) -> str | None:
    """Return why the best kernel or its time cannot be taken at face value, or None."""
    if (verdict := history.current_verdict(best)) is None:
        return "it has met only earlier rules of the judge; a resume or an export judges it again"
    if fault := verdict.gaps if verdict.ok else verdict.reason:
        return f"it fails the judge's current rules: {fault}"
    if verdict is not history.verdict(best):
        speed = f"{format_time(verdict.time_us)}, {verdict.speedup:.2f}× PyTorch's speed"
        hardware = history.rechecks[best].hardware
        return f"these times are from earlier rules; under the current ones, on {hardware}, it takes {speed}"
    return history.caveat(best)


def _scaled_time_us(baseline: Baseline | None, eager_us: float) -> float | None:
    """Return a baseline's time at a moment when eager takes this long."""
    if baseline is None:
        return None
    return eager_us / baseline.speedup if baseline.speedup else baseline.time_us


def _named_baselines(history: History) -> dict[str, Baseline | None]:
    return {name: history.baselines.get((history.bench.key, name)) for name in history.setup.baselines}


def _shapes(history: History, best: Verdict | None) -> list[ShapeTimes]:
    baselines = list(filter(None, [history.compiled(), *_named_baselines(history).values()]))
    rows, gain = [], history.gain()
    for index, shape in enumerate(history.bench.shapes):
        timing = best.timings[index] if best else None
        best_us = timing.time_us if timing else None
        eager_us = (timing and timing.eager_us) or shape.eager_us
        baselines_us = {
            other.name: eager_us / other.speedups[index] if other.speedups else other.times_us[index]
            for other in baselines
            if other.times_us
        }
        seed_us = gain.seed_times_us[index] if gain else None
        rows.append(ShapeTimes(shape.label, shape.weight, best_us, seed_us, eager_us, baselines_us))
    return rows
