"""Judges one kernel outside a campaign, for `evolve check`."""

from dataclasses import replace

from evolve.config import FitnessSettings
from evolve.core.errors import DeviceBusy
from evolve.core.records import FailureKind, Problem, Stage, Verdict
from evolve.fitness.client import Judge

_UNDER_LOAD = "another program was using the GPU, so these times cannot be trusted"


def check(
    problem: Problem,
    source: str,
    settings: FitnessSettings,
    device: str | None,
    *,
    compile: bool,
    sanitize: bool,
    samples: bytes | None = None,
) -> Verdict:
    """Return a kernel's verdict. On a busy GPU it still tells right from wrong, but confirms no time."""
    try:
        with Judge(problem, settings, device, samples) as judge:
            verdict = judge.evaluate(source)
            if sanitize and verdict.ok:
                verdict = _sanitized(verdict, judge, source)
            return replace(verdict, baselines=(judge.time_baseline(),)) if compile and verdict.ok else verdict
    except DeviceBusy:
        shared = settings.model_copy(update={"shared": True})
        verdict = check(problem, source, shared, device, compile=compile, sanitize=sanitize, samples=samples)
        return replace(verdict, confirmed=False, notes=(_UNDER_LOAD, *verdict.notes))


def _sanitized(verdict: Verdict, judge: Judge, source: str) -> Verdict:
    if (inspection := judge.sanitize(source)).fault:
        return Verdict(
            False, Stage.SANITIZER, inspection.fault, rules=verdict.rules, failure=FailureKind.WRONG
        )
    return replace(verdict, notes=(*verdict.notes, inspection.skipped or "compute-sanitizer finds no fault"))
