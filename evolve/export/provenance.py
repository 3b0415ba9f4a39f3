"""Describes where an exported kernel came from, and what was measured and checked."""

import textwrap

from evolve.core.speedup import gain_over, why_unsettled
from evolve.core.units import format_gain, format_time
from evolve.export.exported_kernel import ExportedKernel
from evolve.utils.text import one_line

_WIDTH = 106


def provenance(kernel: ExportedKernel) -> list[str]:
    """Return the lines of an export's header."""
    sections = {
        "Measured": _measured(kernel),
        "Checked": _checked(kernel),
        "Assumes": [f"{assumption}." for assumption in kernel.verdict.assumptions],
        "Elsewhere": [_elsewhere(kernel), *kernel.notes],
        "Training": [
            "The kernel has no backward pass. Calls that need gradients or dropout go to the reference."
        ],
        "Lineage": _lineage(kernel),
    }
    return [
        line
        for title, paragraphs in sections.items()
        for number, paragraph in enumerate(paragraphs)
        for line in textwrap.wrap(
            one_line(paragraph),
            _WIDTH,
            initial_indent=f"{'' if number else title:<11}",
            subsequent_indent=" " * 13,
        )
    ]


def _measured(kernel: ExportedKernel) -> list[str]:
    history, verdict = kernel.history, kernel.verdict
    bench, seed = history.bench, history.seed()
    versions = " and ".join(
        f"{name} {bench.facts[name]}" for name in ("PyTorch", "Triton") if name in bench.facts
    )
    is_rechecked = verdict is not history.verdict(kernel.candidate.id)
    gain = seed and gain_over(seed.id, None if is_rechecked else history.verdict(seed.id), verdict, bench)
    over_seed, versions = "", "" if is_rechecked else versions
    if seed and gain:
        which = f"the {'fastest ' * (len(history.seeds) > 1)}seed, {seed.id}"
        over_seed = f"{format_gain(gain.ratio, gain.interval)} the speed of {which}, and "
    return [
        f"On {kernel.hardware}{versions and f', with {versions}'}.",
        f"{format_time(verdict.time_us)}: {over_seed}{verdict.speedup:.2f}× eager PyTorch's.",
        *(
            f"{shape.signature}: {format_time(timing.time_us)}"
            for shape, timing in zip(bench.shapes, verdict.timings, strict=True)
        ),
        *(
            f"An unlisted size within {timing.shape}: {format_time(timing.time_us)}"
            for timing in verdict.unlisted_timings
        ),
        *([f"Note that {unsettled}."] if (unsettled := why_unsettled(verdict)) else []),
    ]


def _checked(kernel: ExportedKernel) -> list[str]:
    bench = kernel.history.bench
    inspection = kernel.history.inspections.get((bench.key, kernel.candidate.id))
    ranges = " and ".join(
        f"{name} from {bounds.low} to {bounds.high}" for name, bounds in bench.ranges.items()
    )
    return [
        f"Against the reference, at the precision '{bench.precision}', "
        f"under version {kernel.verdict.rules} of the judge's rules.",
        *([f"On {bench.recorded_calls} recorded calls too."] if bench.recorded_calls else []),
        f"At the listed shapes, and at {kernel.verdict.probes} others with {ranges}."
        if ranges
        else "At the listed shapes only: the problem is fixed-shape.",
        *(["compute-sanitizer found no fault."] if inspection and not inspection.skipped else []),
    ]


def _elsewhere(kernel: ExportedKernel) -> str:
    target = "your seed, else to the reference" if kernel.seed else "the reference"
    return (
        f"Calls with other shapes, strides, alignments, dtypes or arguments, or on another architecture, "
        f"go to {target}. "
        "`calls` counts where calls went, and `fallbacks` why."
    )


def _lineage(kernel: ExportedKernel) -> list[str]:
    history = kernel.history
    return [
        f"{change.after} {format_time(history.time_us(change.after))}, {change.mutator}"
        + (f" by {reply.model}" if (reply := history.replies.get(change.steps[0].plan.id)) else "")
        + f": {one_line(idea.text, 280)}"
        for change, idea in kernel.lineage
    ]
