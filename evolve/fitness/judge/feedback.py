"""Adds times, rates and a profile to a correct kernel's verdict."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from evolve.core.records import Bench, Shape, Timing, UnlistedShape, Verdict
from evolve.core.speedup import timed_shapes, weighted_mean
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.failures import CandidateFailure
from evolve.fitness.judge.remote.runner import CandidateRunner
from evolve.fitness.judge.timing.statistics import Calls, TimedCall, mean_time, paired_gain, time_by_group
from evolve.fitness.worker_protocol import RunProfiled

_LONGEST_WARNING = 300
_KERNELS_KEPT = 8
_LONGEST_NAME = 100
_NOTABLE_SPREAD = 1.05  # of the slowest scale's time over the fastest one's


def with_findings(verdict: Verdict, runner: CandidateRunner) -> Verdict:
    """Return the verdict with what a worker's checked calls have shown so far."""
    tolerance_used = max(verdict.tolerance_used or 0, runner.tolerance_used)
    return replace(verdict, tolerance_used=tolerance_used, gaps=verdict.gaps or runner.gaps)


def with_timings(verdict: Verdict, samples: Calls, eager: Calls, bench: Bench) -> Verdict:
    """Return the verdict with the times of these calls, which were interleaved with eager's."""
    shapes = timed_shapes(bench)
    timings = [
        replace(
            timing := _timing(shape, ours), eager_us=timing.time_us * paired_gain([ours], [theirs], [1]).value
        )
        for shape, ours, theirs in zip(shapes, samples, eager, strict=True)
    ]
    time_us = weighted_mean([timing.time_us for timing in timings], shapes)
    return replace(
        verdict,
        time_us=time_us,
        speedup=weighted_mean([timing.eager_us or 0 for timing in timings], shapes) / time_us,
        timings=tuple(timings[: len(bench.shapes)]),
        unlisted_timings=tuple(timings[len(bench.shapes) :]),
    )


def with_slowdowns(verdict: Verdict, seed_times_us: Sequence[float]) -> Verdict:
    """Return the verdict with its slowdowns. A lone listed shape needs none: whatever wins beats the seed."""
    pairs = zip(verdict.timings + verdict.unlisted_timings, seed_times_us, strict=True)
    timings = tuple(replace(timing, slowdown=timing.time_us / seed_us) for timing, seed_us in pairs)
    listed = len(verdict.timings)
    return replace(
        verdict,
        timings=timings[:listed] if listed > 1 else verdict.timings,
        unlisted_timings=timings[listed:],
    )


def with_seed_timings(verdict: Verdict, seed: str, ours: Calls, theirs: Calls, bench: Bench) -> Verdict:
    """Return the verdict with the seed's times, from calls that were interleaved with the kernel's."""
    timings = []
    for shape, our_calls, their_calls in zip(timed_shapes(bench), ours, theirs, strict=True):
        paired_us = mean_time(our_calls).value * paired_gain([our_calls], [their_calls], [1]).value
        factor = paired_us / mean_time(their_calls).value
        timings.append(_timing(shape, [replace(call, time_us=call.time_us * factor) for call in their_calls]))
    verdict = with_slowdowns(verdict, [timing.time_us for timing in timings])
    return replace(verdict, seed=seed, seed_timings=tuple(timings[: len(bench.shapes)]))


def _by_scale(samples: Sequence[TimedCall]) -> tuple[tuple[float, float], ...]:
    """Return each scale of the inputs with its time, or nothing if the scale hardly matters."""
    by_group = time_by_group(samples)
    times = {sample.scale: by_group[sample.group] for sample in samples if sample.scale}
    return tuple(sorted(times.items())) if max(times.values()) > _NOTABLE_SPREAD * min(times.values()) else ()


def _timing(shape: Shape | UnlistedShape, samples: Sequence[TimedCall]) -> Timing:
    launch_us = median(sample.launch_us for sample in samples)
    time_us, low_us, high_us = mean_time(samples)
    timing = Timing(
        shape.label, time_us, low_us, high_us, launch_us, len(samples), by_scale=_by_scale(samples)
    )
    if isinstance(shape, UnlistedShape):  # its rates would give its size away
        return timing
    return replace(
        timing,
        gb_per_s=shape.bytes / time_us / 1e3,
        tflop_per_s=shape.flops / time_us / 1e6 if shape.flops else None,
        roofline_share=shape.floor_us / time_us,
        bound=shape.bound,
    )


def with_profile(verdict: Verdict, runner: CandidateRunner, reference: Reference, source: str) -> Verdict:
    """Return the verdict with a profile. A profiler can fail by itself, so its failure is only a note."""
    try:
        profile = runner.run_unchecked(RunProfiled, reference)
    except CandidateFailure as failure:
        why = failure.reason.partition("\n")[0]
        return replace(verdict, notes=(*verdict.notes, f"not profiled: {why:.200}"))
    uses = sorted(profile.kernels, key=lambda use: -use.time_us)
    if runner.has_seen_recorded:  # then any text of the worker's own could hold the user's values
        uses = [
            replace(use, name=use.name if use.name in source else "a kernel", warning=None) for use in uses
        ]
    total = sum(use.time_us for use in uses)
    return replace(
        verdict,
        kernels=tuple(
            replace(
                use, name=use.name[:_LONGEST_NAME], warning=use.warning and use.warning[:_LONGEST_WARNING]
            )
            for use in uses[:_KERNELS_KEPT]
        ),
        own_share=sum(use.time_us for use in uses if use.own) / total if total > 0 else None,
        peak_bytes=profile.peak_bytes,
    )
