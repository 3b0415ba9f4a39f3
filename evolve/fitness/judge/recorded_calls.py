"""Pairs a user's recorded calls with the reference at their shapes."""

from collections.abc import Sequence

from evolve.core.errors import UsageError
from evolve.fitness.judge.answers.recipes import CaseRecipe
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.ranges import RangeChecker
from evolve.problems.loading import LoadedProblem


def require_recorded_inputs(problem: LoadedProblem) -> None:
    """Raise UsageError if inputs that only a recorded call can give are missing at some shape."""
    if not problem.recorded:
        return
    if problem.ranges.sizes:
        raise UsageError(
            "get_recorded_inputs leaves nothing to draw at other sizes, so get_ranges must be empty"
        )
    for shape in problem.shapes:
        if not (problem.samples and problem.samples.at(shape.arguments)):
            lack = f"holds none at {shape.label}" if problem.samples else "is missing"
            raise UsageError(
                f"get_recorded_inputs needs a recorded call at each shape, and samples.pt {lack}"
            )


def recorded_cases(
    problem: LoadedProblem, references: Sequence[Reference], ranges: RangeChecker, spare_bytes: int
) -> tuple[list[tuple[Reference, CaseRecipe]], list[str]]:
    """Return each call that the shapes and ranges cover, and a note if the reference fails on any."""
    found, failing = [], 0
    by_label: dict[str, Reference | None] = {reference.shape.label: reference for reference in references}
    for call in problem.samples.calls if problem.samples else ():
        if shape := problem.ranges.shape_for(call.arguments):
            if shape.label not in by_label:
                by_label[shape.label] = next(iter(ranges.references_at([shape], spare_bytes)), None)
            if (reference := by_label[shape.label]) and (recipe := reference.recorded_recipe(call)):
                found.append((reference, recipe))
            else:
                failing += 1
    note = f"skipped {failing} of the recorded calls, because the reference fails on them"
    return found, [note] if failing else []
