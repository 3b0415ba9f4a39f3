"""Judges one solution under our rule and under KernelBench's."""

from dataclasses import replace

from evolve.config import FitnessSettings
from evolve.core.errors import NoStart
from evolve.core.records import Problem
from evolve.core.speedup import why_unsettled
from evolve.fitness import Judge
from evolve.suites.scores import Ruling


def under_both_rules(
    problem: Problem, source: str, settings: FitnessSettings, device: str | None
) -> tuple[Ruling, Ruling]:
    """Afresh, for the time that made a kernel the best of many flatters it."""
    is_strict = settings.precision in ("strict", "kernelbench")
    settings = settings.model_copy(update={"workers": 1})
    ours = _ruling(
        problem,
        source,
        settings.model_copy(update={"precision": "strict"}) if is_strict else settings,
        device,
    )
    theirs = settings.model_copy(update={"precision": "kernelbench", "min_own_share": 0})
    # Another precision speeds up torch.compile too.
    return ours, _ruling(problem, source, theirs, device, ours if is_strict and ours.time_us else None)


def _ruling(
    problem: Problem,
    source: str,
    settings: FitnessSettings,
    device: str | None,
    compiled_in: Ruling | None = None,
) -> Ruling:
    try:
        judge = Judge(problem, settings, device)
    except NoStart as refusal:
        return Ruling(refusal.cause, str(refusal))
    with judge:
        verdict, bench = judge.evaluate(source), judge.bench
        ruling = Ruling(
            "correct" if verdict.ok else "rejected",
            verdict.reason or why_unsettled(verdict),
            verdict.stage,
            verdict.time_us,
            verdict.time_us * verdict.speedup if verdict.time_us and verdict.speedup else bench.eager_us,
            calls=sum(one.calls for one in verdict.timings),
            hardware=bench.hardware,
        )
        if not (verdict.time_us and ruling.eager_us):
            return ruling
        # Eager's calls were interleaved with the kernel's and with torch.compile's, so the drift cancels.
        if compiled_in:
            speedup = compiled_in.compiled_us and (compiled_in.eager_us or 0) / compiled_in.compiled_us
        else:
            speedup = judge.time_baseline().speedup
        return replace(ruling, compiled_us=ruling.eager_us / speedup if speedup else None)
