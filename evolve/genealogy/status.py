"""A campaign in figures."""

from collections import Counter
from dataclasses import dataclass

from evolve.core.records import Baseline, Range, Stop, Timing, Verdict
from evolve.core.units import format_time
from evolve.store import History


@dataclass(frozen=True)
class Best:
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
    label: str
    weight: float
    best_us: float | None
    seed_us: float | None
    eager_us: float
    baselines_us: dict[str, float]


@dataclass(frozen=True)
class Status:
    """The times of eager, the seed and the baselines are what they take beside the best kernel."""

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
    best: Best | None
    tokens: int
    restarts: int
    stopped: str | None  # why the last run ended; None while it runs, or if it was killed
    shapes: list[ShapeTimes]
    ranges: dict[str, Range]  # with none, a winner is good for the listed shapes alone
    baselines_us: dict[str, float | None]  # those that the settings name; None if one has no time
    recorded_calls: int  # that kernels are judged on
    lost_requests: int  # that brought no reply; `usd` and `tokens` hold their estimated cost
    limits: dict[str, float]  # on dollars, tokens and replies


def status(history: History) -> Status:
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
        compiled_us=_beside(history.compiled(), eager_us),
        seed_us=gain.seed_us if (gain := history.gain()) else None,
        best=_best(history),
        tokens=history.tokens + history.lost_tokens,
        restarts=len(history.restarts),
        stopped=history.phase.reason if isinstance(history.phase, Stop) else None,
        shapes=_shapes(history, best),
        ranges=history.bench.ranges,
        baselines_us={name: _beside(one, eager_us) for name, one in _named_baselines(history).items()},
        recorded_calls=history.bench.recorded_calls,
        lost_requests=history.lost_count,
        limits=history.setup.limits,
    )


def _best(history: History) -> Best | None:
    candidate = history.best()
    verdict = history.verdict(candidate.id) if candidate else None
    if not candidate or not verdict or not verdict.time_us or not verdict.speedup:
        return None
    gain = history.gain()
    inspection = history.inspections.get((history.bench.key, candidate.id))
    return Best(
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
    if (verdict := history.current_verdict(best)) is None:
        return "it has met only earlier rules of the judge; a resume or an export judges it again"
    if fault := verdict.gaps if verdict.ok else verdict.reason:
        return f"it fails the judge's current rules: {fault}"
    if verdict is not history.verdict(best):
        again = f"{format_time(verdict.time_us)}, {verdict.speedup:.2f}× PyTorch's speed"
        where = history.rechecks[best].hardware
        return f"these times are from earlier rules; under the current ones, on {where}, it takes {again}"
    return history.caveat(best)


def _beside(baseline: Baseline | None, eager_us: float) -> float | None:
    """Return a baseline's time at a moment when eager takes this long."""
    if baseline is None:
        return None
    return eager_us / baseline.speedup if baseline.speedup else baseline.time_us


def _named_baselines(history: History) -> dict[str, Baseline | None]:
    return {name: history.baselines.get((history.bench.key, name)) for name in history.setup.baselines}


def _shapes(history: History, best: Verdict | None) -> list[ShapeTimes]:
    baselines = [
        one for one in (history.compiled(), *_named_baselines(history).values()) if one and one.times_us
    ]
    found, gain = [], history.gain()
    for index, shape in enumerate(history.bench.shapes):
        timing = best.timings[index] if best else None
        eager_us = (timing and timing.eager_us) or shape.eager_us
        others = {
            one.name: eager_us / one.speedups[index] if one.speedups else one.times_us[index]
            for one in baselines
        }
        seed_us = gain.seed_times_us[index] if gain else None
        found.append(
            ShapeTimes(
                shape.label, shape.weight, timing.time_us if timing else None, seed_us, eager_us, others
            )
        )
    return found
