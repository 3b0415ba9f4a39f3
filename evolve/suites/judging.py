"""Judges one solution under our rule and under KernelBench's."""

from dataclasses import replace

from evolve.config import FitnessSettings
from evolve.core.errors import ProblemUnusable
from evolve.core.records import Problem
from evolve.core.speedup import why_unsettled
from evolve.fitness import Judge
from evolve.suites.scores import RuleResult


def under_both_rules(
    problem: Problem, source: str, settings: FitnessSettings, device: str | None
) -> tuple[RuleResult, RuleResult]:
    """Return a solution's result under our rule, and under KernelBench's.

    It is timed again, because the time that made a kernel the best of many is biased in its favour.
    """
    is_strict = settings.precision in ("strict", "kernelbench")
    settings = settings.model_copy(update={"workers": 1})
    our_settings = settings.model_copy(update={"precision": "strict"}) if is_strict else settings
    their_settings = settings.model_copy(update={"precision": "kernelbench", "min_own_share": 0})
    ours = _judge(problem, source, our_settings, device)
    # A lower precision speeds up torch.compile too, so its time is reused only from a strict run.
    return ours, _judge(problem, source, their_settings, device, ours if is_strict and ours.time_us else None)


def _judge(
    problem: Problem,
    source: str,
    settings: FitnessSettings,
    device: str | None,
    earlier: RuleResult | None = None,
) -> RuleResult:
    """Judge a solution under one rule. If `earlier` is given, reuse its speed-up of torch.compile."""
    try:
        judge = Judge(problem, settings, device)
    except ProblemUnusable as error:
        return RuleResult(error.cause, str(error))
    with judge:
        verdict, bench = judge.evaluate(source), judge.bench
        result = RuleResult(
            "correct" if verdict.ok else "rejected",
            verdict.reason or why_unsettled(verdict),
            verdict.stage,
            verdict.time_us,
            verdict.time_us * verdict.speedup if verdict.time_us and verdict.speedup else bench.eager_us,
            calls=sum(timing.calls for timing in verdict.timings),
            hardware=bench.hardware,
        )
        if not (verdict.time_us and result.eager_us):
            return result
        # Eager's calls were interleaved with the kernel's and with torch.compile's, so the drift cancels.
        if earlier:
            speedup = earlier.compiled_us and (earlier.eager_us or 0) / earlier.compiled_us
        else:
            speedup = judge.time_baseline().speedup
        return replace(result, compiled_us=result.eager_us / speedup if speedup else None)
