"""Writes a problem for recorded calls, and runs it to check its random inputs and find its ranges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from evolve.bundling import Function
from evolve.core.records import Range
from evolve.intake.binding import BoundCall, Interface
from evolve.intake.call_groups import CallGroup, group_calls
from evolve.intake.dry_run import DryRun, FoundRanges, find_ranges, find_uses
from evolve.intake.linked_inputs import why_linked
from evolve.intake.problem_file import InputsCode
from evolve.intake.timed_shapes import CallShape, pick_timed, shapes_of
from evolve.problems.samples import Arguments, Blobs, SampledCall, Samples

_MAX_GROUPS = 26


@dataclass(frozen=True)
class Draft:
    """A written problem, and what the user should know about it."""

    source: str
    samples: Samples | None
    shapes: list[Arguments]
    ranges: dict[str, Range]
    assumptions: list[str]  # about values; kernels may rely on them
    notes: list[str]
    fault: str | None  # how the reference still fails in it


def draft_problem(
    reference: Function, interface: Interface, calls: Sequence[BoundCall], blobs: Blobs, seed: str
) -> Draft:
    """Write a problem whose inputs resemble the recorded calls.

    A first version shows how the reference uses each tensor, which decides how that is drawn. Integers that
    depend on each other come from the samples instead. Otherwise, each size that varied may get a range.
    """

    def source(code: InputsCode, ranges: Mapping[str, Range]) -> str:
        return reference.as_model(
            "Model", ", ".join(interface.names), interface.passed, rest=code.text(ranges)
        )

    all_groups = group_calls(interface.names, calls)
    groups, notes = all_groups[:_MAX_GROUPS], []
    if len(all_groups) > len(groups):
        notes.append(f"The calls have {len(all_groups)} kinds of arguments, and the rarest are left out.")
    timed = pick_timed(shapes_of(groups))
    first_version = InputsCode(interface.names, groups, timed, {})
    samples = _samples(first_version, groups, blobs)
    uses = find_uses(DryRun(source(first_version, {}), samples), timed)
    code = InputsCode(interface.names, groups, timed, uses)
    dry_run, link = DryRun(source(code, {}), samples), None
    if samples and code.linkable:
        scatters = any(use.scatters for group_uses in uses.values() for use in group_uses)
        link = why_linked(dry_run, DryRun(source(code.without_floats(), {})), seed, scatters=scatters)
    if link:
        groups = [group for group in groups if any(call.samples for call in group.calls)]
        timed = pick_timed(shapes_of(groups), only_sampled=True)
        code = InputsCode(interface.names, groups, timed, uses, are_linked=True)
        samples = _samples(code, groups, blobs)
        dry_run = DryRun(source(code, {}), samples)
        notes.append(
            f"Indices, lengths and masks come from the samples alone, and sizes get no ranges: {link}."
        )
    fault = dry_run.first_fault(dry_run.problem.shapes)
    found = FoundRanges() if link or fault else find_ranges(partial(source, code), timed)
    notes = list(dict.fromkeys(notes + dry_run.notes + found.notes))
    return Draft(
        source(code, found.ranges), samples, code.shapes, found.ranges, code.assumptions, notes, fault
    )


def _samples(code: InputsCode, groups: Sequence[CallGroup], blobs: Blobs) -> Samples | None:
    """Return the calls' real values with their shapes, typical calls first."""
    found = [
        (sample, code.arguments(CallShape(group, number)))
        for group in groups
        for number, call in enumerate(group.calls)
        for sample in call.samples
    ]
    found.sort(key=lambda pair: not pair[0].is_typical)
    calls = [SampledCall(arguments, sample.tensors) for sample, arguments in found]
    return Samples(calls, blobs) if calls else None
