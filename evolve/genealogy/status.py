"""A campaign in figures."""

from collections import Counter
from dataclasses import dataclass

from evolve.records import Baseline, Range, Stop, Timing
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


def status(history: History) -> Status:
    return Status(
        problem=history.problem.name,
        hardware=history.bench.hardware,
        attempts=len(history.plans),
        replies=len(history.replies),
        evaluations=history.evaluations,
        migrations=len(history.migrations),
        usd=history.usd,
        unpriced_replies=sum(reply.usd is None for reply in history.replies.values()),
        minutes=history.seconds / 60,
        outcomes=dict(Counter(history.outcome(plan).outcome.value for plan in history.plans).most_common()),
        eager_us=history.bench.eager_us,
        compiled_us=compiled.time_us if (compiled := history.compiled()) else None,
        seed_us=gain.seed_us if (gain := history.gain()) else None,
        best=_best(history),
        tokens=history.tokens,
        restarts=len(history.restarts),
        stopped=history.phase.reason if isinstance(history.phase, Stop) else None,
        shapes=_shapes(history),
        ranges=history.bench.ranges,
        baselines_us={name: one.time_us if one else None for name, one in _named_baselines(history).items()},
    )


def _best(history: History) -> Best | None:
    candidate = history.best()
    verdict = history.verdict(candidate.id) if candidate else None
    if not candidate or not verdict or not verdict.time_us:
        return None
    gain = history.gain()
    inspection = history.inspections.get((history.bench.key, candidate.id))
    return Best(
        id=candidate.id,
        time_us=verdict.time_us,
        speedup=history.bench.eager_us / verdict.time_us,
        speedup_over_seed=gain.ratio if gain else None,
        timings=verdict.timings,
        own_share=verdict.own_share,
        sanitized=inspection is not None and not inspection.skipped,
        interval_over_seed=gain.interval if gain else None,
        probes=verdict.probes,
    )


def _named_baselines(history: History) -> dict[str, Baseline | None]:
    return {name: history.baselines.get((history.bench.key, name)) for name in history.setup.baselines}


def _shapes(history: History) -> list[ShapeTimes]:
    baselines = filter(None, [history.compiled(), *_named_baselines(history).values()])
    others = {one.name: one.times_us for one in baselines if one.times_us}
    best, gain = history.times_us(history.best()), history.gain()
    return [
        ShapeTimes(
            shape.label,
            shape.weight,
            best[index] if best else None,
            gain.seed_times_us[index] if gain else None,
            shape.eager_us,
            {name: times[index] for name, times in others.items()},
        )
        for index, shape in enumerate(history.bench.shapes)
    ]
