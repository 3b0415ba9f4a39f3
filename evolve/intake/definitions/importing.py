"""Drafts the problem for a definition: which workloads are timed, and which axes get ranges."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from evolve.core.errors import UsageError
from evolve.core.records import Range
from evolve.intake.definitions.axes import Axes
from evolve.intake.definitions.problem_code import ProblemCode
from evolve.intake.definitions.schema import Definition, WorkloadRecord
from evolve.intake.definitions.stored_tensors import stored_calls
from evolve.intake.drafting import Draft
from evolve.intake.dry_run import DryRun, FoundRanges
from evolve.intake.timed_shapes import pick_timed
from evolve.problems.samples import Arguments


@dataclass(eq=False)
class _WorkloadShape:
    """The workloads that have the same sizes and scalars."""

    arguments: Arguments
    count: int
    is_empty: bool
    is_sampled: bool = False
    weight: int = 0


def draft_definition(definition: Definition, workloads: Sequence[WorkloadRecord], path: Path) -> Draft:
    """Write a problem that covers every workload. `path` is the file that they are from."""
    drawing, stored = (ProblemCode(definition, workloads, draws_floats=draws) for draws in (True, False))
    draft = _draft(drawing, definition, workloads, path)
    if draft.fault and stored.recorded != drawing.recorded:  # the reference may need probabilities, say
        return _draft(stored, definition, workloads, path)
    return draft


def _draft(
    code: ProblemCode, definition: Definition, workloads: Sequence[WorkloadRecord], path: Path
) -> Draft:
    samples, notes = stored_calls(definition, [(each, code.arguments(each)) for each in workloads], path)
    shapes = _distinct_shapes(code, workloads)
    timed = [shape.arguments | {"weight": shape.weight} for shape in pick_timed([shapes])]

    def entries(ranges: Mapping[str, Range]) -> list[Arguments]:
        return timed + _uncovered(shapes, ranges)

    dry_run = DryRun(code.text(entries({}), {}), samples)
    fault, found = dry_run.first_fault(dry_run.problem.shapes), FoundRanges()
    if code.recorded:
        notes.append(f"The axes get no ranges, because only the workloads give {', '.join(code.recorded)}.")
    elif not fault:
        axes = Axes(definition)
        for axis in axes.variable:
            if len(sizes := {workload.axes[axis] for workload in workloads}) == 1:
                continue
            if constraint := axes.binding_constraint(axis):
                found.notes.append(f"{axis} gets no range, because of the constraint {constraint}.")
            else:
                allows = partial(_meets_constraints, axes, workloads[0], axis)
                found.add(code.key(axis), sizes, lambda ranges: code.text(entries(ranges), ranges), allows)
    if any(workload.tolerance for workload in workloads):
        notes.append("The workloads' tolerances are not used: kernels must be about as accurate as PyTorch.")
    listed = entries(found.ranges)
    notes += dry_run.notes + found.notes
    return Draft(code.text(listed, found.ranges), samples, listed, found.ranges, [], notes, fault)


def _distinct_shapes(code: ProblemCode, workloads: Sequence[WorkloadRecord]) -> list[_WorkloadShape]:
    counts = Counter(tuple(code.arguments(workload).items()) for workload in workloads)
    empty = {tuple(code.arguments(each).items()) for each in workloads if 0 in each.axes.values()}
    return [_WorkloadShape(dict(items), count, items in empty) for items, count in counts.items()]


def _uncovered(shapes: Sequence[_WorkloadShape], ranges: Mapping[str, Range]) -> list[Arguments]:
    """Return untimed entries for the workloads that differ from the timed ones in more than ranged sizes."""

    def kind(shape: _WorkloadShape) -> str:
        return str([value for name, value in shape.arguments.items() if name not in ranges])

    timed = {kind(shape) for shape in shapes if shape.weight}
    others = {kind(shape): shape for shape in shapes if kind(shape) not in timed}
    return [shape.arguments | {"weight": 0} for shape in others.values()]


def _meets_constraints(axes: Axes, workload: WorkloadRecord, axis: str, bounds: Range) -> bool:
    """Return whether every size in a range keeps the definition's constraints."""
    sizes = range(bounds.low, bounds.high + 1, bounds.step) if axes.is_constrained(axis) else ()
    try:
        return not any(axes.broken_constraint(axes.sizes(workload.axes | {axis: size})) for size in sizes)
    except UsageError:  # another axis cannot be computed there
        return False
