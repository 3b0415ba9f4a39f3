"""The stages of correctness, cheapest first. The first failure ends a candidate's run, and is named."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from evolve.fitness.judge.contestant import Contestant
from evolve.fitness.judge.reference import Reference
from evolve.fitness.judge.remote import Failure
from evolve.records import Stage, Verdict


class Rejection(Exception):
    def __init__(self, stage: Stage, reason: str, tolerance_used: float | None = None) -> None:
        super().__init__(reason)
        self.verdict = Verdict(ok=False, stage=stage, reason=reason, tolerance_used=tolerance_used)


@contextmanager
def stage(name: Stage) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise Rejection(
            Stage.BUILD if failure.in_build else name, str(failure), failure.tolerance_used
        ) from None


def check(contestant: Contestant, references: Sequence[Reference]) -> None:
    """Cases are made just for their call and then let go, for one may take gigabytes."""
    timed = [reference for reference in references if reference.shape.weight]
    for reference in references:
        with stage(Stage.SHAPES if reference.shape.index else Stage.SMOKE):
            contestant.call(reference, reference.case(reference.smoke))
            contestant.call_guarded(reference, reference.case(reference.smoke))
    with stage(Stage.STABILITY):
        for reference in references:
            for recipe in reference.stability:
                contestant.call(reference, reference.case(recipe))
    with stage(Stage.DETERMINISM):
        reference = timed[-1]
        repeated, other = reference.stability[0], reference.stability[-1]
        contestant.call(reference, reference.case(repeated), keep=True)
        contestant.call(reference, reference.case(other))
        contestant.check_kept(reference, reference.case(repeated))
        contestant.call(reference, reference.case(repeated))
    with stage(Stage.EDGES):
        for reference in reversed(timed):
            for recipe in reference.edges:
                contestant.call(reference, reference.case(recipe))
