"""What an expert would want to know next about a correct kernel."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from pydantic import TypeAdapter, ValidationError

from evolve.fitness.judge.contestant import Contestant
from evolve.fitness.judge.reference import Reference
from evolve.fitness.judge.remote import Failure
from evolve.fitness.judge.statistics import Calls, Sample, median_interval
from evolve.records import Bench, KernelUse, Shape, Timing, Verdict
from evolve.standing import weighted_mean

_LONGEST_WARNING = 300
_KERNELS_KEPT = 8
_LONGEST_NAME = 100
_USES = TypeAdapter(list[KernelUse])


def with_samples(verdict: Verdict, samples: Calls, bench: Bench) -> Verdict:
    timings = tuple(map(_timing, bench.shapes, samples))
    time_us = weighted_mean([timing.time_us for timing in timings], bench.shapes)
    return replace(verdict, time_us=time_us, speedup=bench.eager_us / time_us, timings=timings)


def against_seed(verdict: Verdict, seed_times_us: Sequence[float]) -> Verdict:
    pairs = zip(verdict.timings, seed_times_us, strict=True)
    return replace(verdict, timings=tuple(replace(one, slowdown=one.time_us / us) for one, us in pairs))


def _timing(shape: Shape, samples: Sequence[Sample]) -> Timing:
    times = [sample.time_us for sample in samples]
    time_us = median(times)
    low_us, high_us = median_interval(times, 0.95)
    return Timing(
        shape=shape.label,
        time_us=time_us,
        low_us=low_us,
        high_us=high_us,
        launch_us=median(sample.launch_us for sample in samples),
        calls=len(samples),
        gb_per_s=shape.bytes / time_us / 1e3,
        tflop_per_s=shape.flops / time_us / 1e6 if shape.flops else None,
        roofline_share=shape.floor_us / time_us,
        bound=shape.bound,
    )


def with_profile(verdict: Verdict, contestant: Contestant, reference: Reference) -> Verdict:
    """A profiler can fail for reasons of its own, so its failure is only a note."""
    try:
        answer = contestant.order("profile", reference)
        uses = sorted(_USES.validate_python(answer.get("kernels")), key=lambda use: -use.time_us)
    except (Failure, ValidationError) as error:
        return replace(verdict, notes=(*verdict.notes, f"not profiled: {str(error).splitlines()[0]:.200}"))
    total, peak = sum(use.time_us for use in uses), answer.get("peak_bytes")
    return replace(
        verdict,
        kernels=tuple(
            replace(
                use, name=use.name[:_LONGEST_NAME], warning=use.warning and use.warning[:_LONGEST_WARNING]
            )
            for use in uses[:_KERNELS_KEPT]
        ),
        own_share=sum(use.time_us for use in uses if use.own) / total if total > 0 else None,
        peak_bytes=peak if isinstance(peak, int) else None,
    )
