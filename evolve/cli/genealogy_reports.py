"""Prints the results of the genealogy commands: lineage, diff, log, ablate and explain."""

from __future__ import annotations

import sys
import textwrap
from itertools import groupby
from typing import TYPE_CHECKING

import typer

from evolve.cli import output
from evolve.cli.output import columns, format_tags, say
from evolve.core.roles import Role, role_of
from evolve.core.units import format_gain, format_time
from evolve.utils.text import one_line, printable, summarise_failure

if TYPE_CHECKING:
    from evolve.genealogy import Diff, Explanation, KernelFacts, LineageStep, LogEntry, StepValue, Transcript

_WIDTH = 96
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def lineage(steps: list[LineageStep]) -> None:
    """Draw the chain of steps from the seed. Consecutive tuning steps share one line."""
    runs = [
        list(run) for _, run in groupby(steps, lambda step: role_of(step.mutator) is Role.TUNE or step.id)
    ]
    for before, run in zip([None, *runs], runs, strict=False):
        first, last = run[0], run[-1]
        if before and before[-1].island and first.island != before[-1].island:
            say(f"┊ moves from {before[-1].island} to {first.island}")
        for parent in first.mates:
            where = f" of {parent.island}" if parent.island else ""
            say(f"│ ○ {parent.id}{where}, {format_time(parent.time_us)}: {one_line(parent.idea, 60)}")
            say("├─╯")
        mark = "✗" if last.rejection else "●"
        say(f"{mark} {last.id}  {format_time(last.time_us):>9}  {_gain_text(last)}{_origin_text(run)}")
        lines = [] if role_of(first.mutator) is Role.TUNE else textwrap.wrap(first.idea, _WIDTH)
        lines += [f"Rejected at {one_line(last.rejection, _WIDTH - 12)}"] if last.rejection else []
        if last.beside_us and not last.tuning:
            lines.append(
                f"The previous step took {format_time(last.beside_us)} in paired timing with this one."
            )
        lines += [f"Note that {last.caveat}."] if last.caveat else []
        if destinations := dict.fromkeys(island for step in run for island in step.migrated_to):
            lines.append(f"Migrated to {', '.join(destinations)}.")
        for line in lines:
            say(f"{' ' if run is runs[-1] else '│'}   {line}")


def _gain_text(step: LineageStep) -> str:
    total = step.tuning or step
    if not (total.gain and total.interval):
        return ""
    return format_gain(total.gain, total.interval) + (", within noise  " if total.within_noise else "  ")


def _origin_text(run: list[LineageStep]) -> str:
    step = run[-1]
    islands = " and ".join(dict.fromkeys(step.island for step in run if step.island))
    name = f"{step.tuning.steps} steps of {step.mutator}" if step.tuning else step.mutator
    origin = " ".join(filter(None, [name, islands and f"on {islands}", step.model and f"by {step.model}"]))
    if role_of(step.mutator) is Role.TUNE:
        return one_line(f"{origin}: {(step.tuning or step).idea}")
    return one_line(origin) + format_tags(step.tags)


def diff(result: Diff) -> None:
    """Print a diff: in colour on a terminal, and verbatim anywhere else."""
    if not result.diff:
        return print(f"There is no difference between {result.a} and {result.b}.", file=sys.stderr)
    if not sys.stdout.isatty():
        return output.verbatim(result.diff)
    say(f"{result.a} takes {format_time(result.a_us)}, and {result.b} {format_time(result.b_us)}")
    for line in printable(result.diff).split("\n")[2:-1]:
        typer.secho(line, fg=_DIFF_COLOURS.get(line[:1]))
    return None


def log(entries: list[LogEntry]) -> None:
    """Print one line for each attempt."""
    if not entries:
        print("There is no such attempt.", file=sys.stderr)
        return
    say(f"{'attempt':<12}  {'island':<8} {'mutator':<9} {'outcome':<9} {'candidate':<12} {'time':>9}")
    fastest = min((entry.time_us or 0 for entry in entries if entry.confirmed), default=0)
    for entry in entries:
        cells = f"{entry.island or '-':<8} {entry.mutator:<9} {entry.outcome:<9} {entry.candidate or '-':<12}"
        caveat = "(not confirmed) " if entry.time_us and entry.time_us < fastest else ""
        caveat = f"({entry.caveat}) " if entry.caveat else caveat
        detail = caveat + summarise_failure(entry.reason or entry.idea or "", 200)
        say(f"{entry.id}  {cells} {format_time(entry.time_us):>9}  {detail}")


def transcript(result: Transcript) -> None:
    """Print one attempt, with its prompt, reply and verdict."""
    facts = {
        "attempt": result.id,
        "candidate": result.candidate,
        "outcome": result.outcome,
        "reason": None if result.verdict and not result.verdict.ok else result.reason,
        "island": result.island,
        "mutator": result.mutator,
        "model": result.model and result.model + (f", for ${result.usd:.4f}" if result.usd else ""),
        "parents": ", ".join(result.parents),
        "idea": result.idea,
        "tags": ", ".join(result.tags),
        "continues": result.continues,
    }
    for name, value in facts.items():
        if value:
            say(f"{name:<10} {one_line(value)}")
    for name, text in (("prompt", result.prompt), ("reply", result.reply)):
        if text is not None:
            say(f"\n===== {name} =====\n{text}")
    if result.verdict:
        say("\n===== verdict =====")
        output.verdict(result.verdict)


def ablation(steps: list[StepValue]) -> None:
    """Print how much speed each step contributes to a kernel."""
    if not steps:
        return say("This kernel is where its lineage starts, so there is no step to take out.")
    for step in steps:
        say(f"{step.id}  {step.mutator}{format_tags(step.tags)}")
        say(f"    {one_line(step.idea, _WIDTH)}")
        say(f"    → {_ablation_text(step)}")
    if hardware := dict.fromkeys(str(step.hardware) for step in steps if step.worth):
        say(f"\nEach was timed in calls interleaved with the whole kernel's, on {' or '.join(hardware)}.")
        say("Nothing was tuned again, and ideas interact, so these need not multiply to the total gain.")
    return None


def _ablation_text(step: StepValue) -> str:
    if not (step.worth and step.interval):
        how = "the rest fails without it, at " if step.outcome == "needed" else ""
        return f"cannot be taken out alone: {how}{one_line(step.reason or '', 160)}"
    times = f"{format_time(step.without_us)} without it, {format_time(step.with_us)} with it"
    remark = ", within noise" if step.within_noise else ", so it slows the kernel" if step.worth < 1 else ""
    return f"worth {format_gain(step.worth, step.interval)}{remark}: {times}"


def explanation(result: Explanation) -> None:
    """Print the seed's measurements beside the winner's, and whether they support each tag."""
    sides = {"fastest seed" if result.seeds > 1 else "seed": result.seed, "winner": result.winner}
    cells = {title: _facts_column(facts) for title, facts in sides.items() if facts}
    names = dict.fromkeys(name for column in cells.values() for name, cell in column.items() if cell)
    rows = [[name, *(column.get(name) or "-" for column in cells.values())] for name in names]
    say(f"On {result.hardware}. Instructions are counted as compiled, not as executed.\n")
    columns([["", *cells], *rows], align_right=True)
    if result.winner.compiled_for not in (None, result.hardware):
        say(f"\nThe instructions were compiled for {result.winner.compiled_for}.")
    if result.note:
        say(f"\nThe instructions are missing: {one_line(result.note)}")
    if checked := [claim for claim in result.claims if claim.borne_out is not None]:
        say("")
    for claim in checked:
        finding = "confirmed" if claim.borne_out else "CONTRADICTED"
        say(f"{claim.step}  {claim.tag}: {finding} ({one_line(claim.evidence)})")
    if unchecked := dict.fromkeys(claim.tag for claim in result.claims if claim.borne_out is None):
        say(f"\nThese tags could not be checked: {', '.join(unchecked)}.")


def _facts_column(facts: KernelFacts) -> dict[str, str | None]:
    has_several_shapes = len(facts.timings) > 1
    cells: dict[str, str | None] = {"id": facts.id, "time": format_time(facts.time_us)}
    for timing in facts.timings:
        at = f" at {one_line(timing.shape)}" if has_several_shapes else ""
        cells |= {
            f"time{at}": format_time(timing.time_us),
            f"bandwidth{at}": _format_optional("{:,.1f} GB/s", timing.gb_per_s),
            f"FLOP rate{at}": _format_optional("{:,.3g} TFLOP/s", timing.tflop_per_s),
            f"of the roofline{at}": _format_optional("{:.0%}", timing.roofline_share),
        }
    cells |= {
        "profiled at": one_line(facts.shape) if has_several_shapes else None,
        "launches": _format_optional("{}", facts.launches),
        "time in its own kernels": _format_optional("{:.0%}", facts.own_share),
        "registers": _format_optional("{}", facts.registers),
        "spilled": _format_optional("{:,} B", facts.spilled_bytes),
        "shared memory": _format_optional("{:,} B", facts.shared_bytes),
    }
    return cells | {
        "instructions" if kind == "in all" else f"  {one_line(kind)}": f"{count:,}"
        for kind, count in (facts.instructions or {}).items()
    }


def _format_optional(form: str, value: float | None) -> str | None:
    return None if value is None else form.format(value)
