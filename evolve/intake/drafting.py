"""Writes a problem for recorded calls, and tries it until its draws and its ranges hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from evolve.bundling import Function
from evolve.core.records import Range
from evolve.intake import links, traffic
from evolve.intake.binding import Interface, Row
from evolve.intake.forms import CallGroup, sort_into_forms
from evolve.intake.problem_file import InputsCode
from evolve.intake.traffic import Pick
from evolve.intake.trial import DraftProblem, FoundRanges, find_ranges, find_uses
from evolve.problems.samples import Blobs, SampledCall, Samples

_MOST_FORMS = 26


@dataclass(frozen=True)
class Draft:
    source: str
    samples: Samples | None
    shapes: list[dict[str, float | str]]
    ranges: dict[str, Range]
    promises: list[str]  # about values; kernels may rely on them
    notes: list[str]
    fault: str | None  # how the reference still fails in it


def draft_problem(
    reference: Function, interface: Interface, rows: Sequence[Row], blobs: Blobs, seed: str
) -> Draft:
    def source(code: InputsCode, ranges: Mapping[str, Range]) -> str:
        return reference.as_model(
            "Model", ", ".join(interface.names), interface.passed, rest=code.text(ranges)
        )

    every_form = sort_into_forms(interface.names, rows)
    forms, notes = every_form[:_MOST_FORMS], []
    if len(every_form) > len(forms):
        notes.append(f"The calls have {len(every_form)} forms, and the rarest are left out.")
    picks = traffic.pick(forms)
    cautious = InputsCode(interface.names, forms, picks, {})
    samples = _samples(cautious, forms, blobs)
    uses = find_uses(DraftProblem(source(cautious, {}), samples), picks)
    code = InputsCode(interface.names, forms, picks, uses)
    trial, link = DraftProblem(source(code, {}), samples), None
    if samples and code.linkable:
        scatters = any(use.scatters for form_uses in uses.values() for use in form_uses)
        link = links.why_linked(
            trial, DraftProblem(source(code.without_floats(), {})), seed, scatters=scatters
        )
    if link:
        forms = [form for form in forms if any(row.samples for row in form.rows)]
        picks = traffic.pick(forms, only_sampled=True)
        code = InputsCode(interface.names, forms, picks, uses, are_linked=True)
        samples = _samples(code, forms, blobs)
        trial = DraftProblem(source(code, {}), samples)
        notes.append(
            f"Indices, lengths and masks come from the samples alone, and sizes get no ranges: {link}."
        )
    fault = trial.first_fault(trial.problem.shapes)
    found = FoundRanges() if link or fault else find_ranges(partial(source, code), picks)
    notes += [f"The problem was not tried in full, for {why}." for why in trial.untried[:1]]
    notes = list(dict.fromkeys(notes + found.notes))
    return Draft(source(code, found.ranges), samples, code.shapes, found.ranges, code.promises, notes, fault)


def _samples(code: InputsCode, forms: Sequence[CallGroup], blobs: Blobs) -> Samples | None:
    found = [
        (sample, code.arguments(Pick(form, number)))
        for form in forms
        for number, row in enumerate(form.rows)
        for sample in row.samples
    ]
    found.sort(key=lambda pair: not pair[0].is_typical)
    calls = [SampledCall(arguments, sample.tensors) for sample, arguments in found]
    return Samples(calls, blobs) if calls else None
