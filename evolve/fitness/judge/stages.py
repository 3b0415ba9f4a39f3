"""The stages of correctness, cheapest first. The first failure ends a candidate's run, and is named."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from evolve.core.records import Stage, Verdict
from evolve.fitness.judge.answers.cases import CaseRecipe, JudgeCase
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.remote import CandidateFailure
from evolve.fitness.judge.runner import CandidateRunner

_FEW_OUTPUTS = 64
_NEAR_MISS = 1000  # times the limit


class Rejection(Exception):
    def __init__(self, stage: Stage, reason: str, tolerance_used: float | None = None) -> None:
        super().__init__(reason)
        self.verdict = Verdict(ok=False, stage=stage, reason=reason, tolerance_used=tolerance_used)


@contextmanager
def stage(name: Stage) -> Iterator[None]:
    try:
        yield
    except CandidateFailure as failure:
        raise Rejection(
            Stage.BUILD if failure.in_build else name, str(failure), failure.tolerance_used
        ) from None


def check(runner: CandidateRunner, references: Sequence[Reference]) -> None:
    """Cases are made just for their call and then let go, for one may take gigabytes."""
    timed = [reference for reference in references if reference.shape.weight]
    for reference in references:
        with stage(Stage.SHAPES if reference.shape.index else Stage.SMOKE):
            runner.call(reference, reference.case(reference.smoke))
            runner.call_guarded(reference, reference.case(reference.smoke))
    with stage(Stage.STABILITY):
        for reference in references:
            for recipe in reference.stability:
                runner.call(reference, reference.case(recipe))
    with stage(Stage.DETERMINISM):
        reference = timed[-1]
        repeated, other = reference.stability[0], reference.stability[-1]
        runner.call(reference, reference.case(repeated), keep=True)
        runner.call(reference, reference.case(other))
        runner.call(reference, reference.case(repeated))
    with stage(Stage.EDGES):
        for reference in reversed(timed):
            for recipe in reference.edges:
                runner.call(reference, reference.case(recipe))
    with stage(Stage.DETERMINISM):  # only now, for a kernel may take turns among several buffers
        runner.check_kept(timed[-1], timed[-1].case(repeated))


def check_recorded(runner: CandidateRunner, calls: Sequence[tuple[Reference, CaseRecipe]]) -> None:
    with stage(Stage.RECORDED):
        for reference, recipe in calls:
            runner.renew_time_to_build()
            runner.call(reference, reference.case(recipe))


def check_hard_cases(runner: CandidateRunner, references: Iterable[Reference]) -> None:
    with stage(Stage.VALUES):
        for reference in references:
            runner.renew_time_to_build()
            for case in reference.hard_cases():
                call_allowing_for_chance(runner, reference, case)
                del case


def call_allowing_for_chance(runner: CandidateRunner, reference: Reference, case: JudgeCase) -> JudgeCase:
    """Check a case, and return it. A near miss on few outputs is excused by two new draws that pass.

    With few outputs, one that cancels to nearly zero by chance sets a limit that no kernel can meet.
    """
    try:
        runner.call(reference, case)
    except CandidateFailure as failure:
        few = any(one.truth.numel() <= _FEW_OUTPUTS for one in case.expected.values())
        if not (few and 1 < (failure.tolerance_used or 0) < _NEAR_MISS):
            raise
        for _ in range(2):
            if (other := reference.another_case(case.distribution)) is None:
                raise
            runner.call(reference, case := other)
    return case
