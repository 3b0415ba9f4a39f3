"""How a kernel came to be, as text for people."""

from __future__ import annotations

import sys
import textwrap
from itertools import groupby
from typing import TYPE_CHECKING

import typer

from evolve.cli import output
from evolve.cli.output import say
from evolve.core.roles import Role, role_of
from evolve.core.units import format_gain, format_time
from evolve.utils.text import gist, one_line, printable

if TYPE_CHECKING:
    from evolve.genealogy import Diff, Entry, Explanation, KernelFacts, LineageStep, StepValue, Transcript

_WIDTH = 96
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def lineage(steps: list[LineageStep]) -> None:
    runs = [
        list(run) for _, run in groupby(steps, lambda step: role_of(step.mutator) is Role.TUNE or step.id)
    ]
    for before, run in zip([None, *runs], runs, strict=False):
        first, last = run[0], run[-1]
        if before and before[-1].island and first.island != before[-1].island:
            say(f"┊ moves from {before[-1].island} to {first.island}")
        for mate in first.mates:
            where = f" of {mate.island}" if mate.island else ""
            say(f"│ ○ {mate.id}{where}, {format_time(mate.time_us)}: {one_line(mate.idea, 60)}")
            say("├─╯")
        mark = "✗" if last.rejection else "●"
        say(f"{mark} {last.id}  {format_time(last.time_us):>9}  {_gain(last)}{_origin(run)}")
        lines = [] if role_of(first.mutator) is Role.TUNE else textwrap.wrap(first.idea, _WIDTH)
        lines += [f"Rejected at {one_line(last.rejection, _WIDTH - 12)}"] if last.rejection else []
        if last.beside_us and not last.tuning:
            lines.append(
                f"The gain is over {format_time(last.beside_us)}, which the step before took beside it."
            )
        lines += [f"Note that {last.caveat}."] if last.caveat else []
        if destinations := dict.fromkeys(island for step in run for island in step.migrated_to):
            lines.append(f"Migrated to {', '.join(destinations)}.")
        for line in lines:
            say(f"{' ' if run is runs[-1] else '│'}   {line}")


def _gain(step: LineageStep) -> str:
    whole = step.tuning or step
    if not (whole.gain and whole.interval):
        return ""
    return format_gain(whole.gain, whole.interval) + (", within noise  " if whole.within_noise else "  ")


def _origin(run: list[LineageStep]) -> str:
    step = run[-1]
    islands = " and ".join(dict.fromkeys(one.island for one in run if one.island))
    name = f"{step.tuning.steps} steps of tune" if step.tuning else step.mutator
    origin = " ".join(filter(None, [name, islands and f"on {islands}", step.model and f"by {step.model}"]))
    if role_of(step.mutator) is Role.TUNE:
        return one_line(f"{origin}: {(step.tuning or step).idea}")
    return one_line(origin) + (f"  [{', '.join(step.tags)}]" if step.tags else "")


def diff(found: Diff) -> None:
    if not found.diff:
        return print(f"There is no difference between {found.a} and {found.b}.", file=sys.stderr)
    if not sys.stdout.isatty():
        return output.verbatim(found.diff)
    say(f"{found.a} takes {format_time(found.a_us)}, and {found.b} {format_time(found.b_us)}")
    for line in printable(found.diff).split("\n")[2:-1]:
        typer.secho(line, fg=_DIFF_COLOURS.get(line[:1]))
    return None


def log(entries: list[Entry]) -> None:
    if not entries:
        print("There is no such attempt.", file=sys.stderr)
        return
    say(f"{'attempt':<12}  {'island':<8} {'mutator':<9} {'outcome':<9} {'candidate':<12} {'time':>9}")
    fastest = min((one.time_us or 0 for one in entries if one.confirmed), default=0)
    for entry in entries:
        columns = (
            f"{entry.island or '-':<8} {entry.mutator:<9} {entry.outcome:<9} {entry.candidate or '-':<12}"
        )
        doubt = "(not confirmed) " if entry.time_us and entry.time_us < fastest else ""
        doubt = f"({entry.caveat}) " if entry.caveat else doubt
        detail = doubt + gist(entry.reason or entry.idea or "", 200)
        say(f"{entry.id}  {columns} {format_time(entry.time_us):>9}  {detail}")


def transcript(found: Transcript) -> None:
    facts = {
        "attempt": found.id,
        "candidate": found.candidate,
        "outcome": found.outcome,
        "reason": None if found.verdict and not found.verdict.ok else found.reason,
        "island": found.island,
        "mutator": found.mutator,
        "model": found.model and found.model + (f", for ${found.usd:.4f}" if found.usd else ""),
        "parents": ", ".join(found.parents),
        "idea": found.idea,
        "tags": ", ".join(found.tags),
    }
    for name, value in facts.items():
        if value:
            say(f"{name:<10} {one_line(value)}")
    for name, text in (("prompt", found.prompt), ("reply", found.reply)):
        if text is not None:
            say(f"\n===== {name} =====\n{text}")
    if found.verdict:
        say("\n===== verdict =====")
        output.verdict(found.verdict)


def ablation(worths: list[StepValue]) -> None:
    if not worths:
        return say("This kernel is where its lineage starts, so there is no step to take out.")
    for one in worths:
        tags = f"  [{', '.join(one.tags)}]" if one.tags else ""
        say(f"{one.id}  {one.mutator}{tags}")
        say(f"    {one_line(one.idea, _WIDTH)}")
        say(f"    → {_finding(one)}")
    if hardware := dict.fromkeys(one.hardware for one in worths if one.worth):
        say(f"\nEach was timed turn about with the whole kernel, on {' or '.join(map(str, hardware))}.")
        say("Nothing was tuned again, and ideas lean on each other, so the worths need not multiply up.")
    return None


def _finding(one: StepValue) -> str:
    if not (one.worth and one.interval):
        how = "the rest fails without it, at " if one.outcome == "needed" else ""
        return f"cannot be taken out alone: {how}{one_line(one.reason or '', 160)}"
    times = f"{format_time(one.without_us)} without it, {format_time(one.with_us)} with it"
    remark = ", within noise" if one.within_noise else ", so it slows the kernel" if one.worth < 1 else ""
    return f"worth {format_gain(one.worth, one.interval)}{remark}: {times}"


def explanation(found: Explanation) -> None:
    sides = {"fastest seed" if found.seeds > 1 else "seed": found.seed, "winner": found.winner}
    columns = {name: _column(facts) for name, facts in sides.items() if facts}
    rows = dict.fromkeys(row for column in columns.values() for row, cell in column.items() if cell)
    table = [["", *columns], *([row, *(one.get(row) or "-" for one in columns.values())] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    say(f"On {found.hardware}. Instructions are counted as compiled, not as executed.\n")
    for name, *cells in table:
        say("   ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    if found.winner.compiled_for not in (None, found.hardware):
        say(f"\nThe instructions were compiled for {found.winner.compiled_for}.")
    if found.note:
        say(f"\nThe instructions are missing: {one_line(found.note)}")
    if checked := [claim for claim in found.claims if claim.borne_out is not None]:
        say("")
    for claim in checked:
        finding = "borne out" if claim.borne_out else "NOT BORNE OUT"
        say(f"{claim.step}  {claim.tag}: {finding} ({one_line(claim.evidence)})")
    if unchecked := dict.fromkeys(claim.tag for claim in found.claims if claim.borne_out is None):
        say(f"\nThese facts say nothing about: {', '.join(unchecked)}.")


def _column(facts: KernelFacts) -> dict[str, str | None]:
    several = len(facts.timings) > 1
    cells: dict[str, str | None] = {"id": facts.id, "time": format_time(facts.time_us)}
    for one in facts.timings:
        at = f" at {one_line(one.shape)}" if several else ""
        cells |= {
            f"time{at}": format_time(one.time_us),
            f"bandwidth{at}": _shown("{:,.1f} GB/s", one.gb_per_s),
            f"FLOP rate{at}": _shown("{:,.3g} TFLOP/s", one.tflop_per_s),
            f"of the roofline{at}": _shown("{:.0%}", one.roofline_share),
        }
    cells |= {
        "profiled at": one_line(facts.shape) if several else None,
        "launches": _shown("{}", facts.launches),
        "time in its own kernels": _shown("{:.0%}", facts.own_share),
        "registers": _shown("{}", facts.registers),
        "spilled": _shown("{:,} B", facts.spilled_bytes),
        "shared memory": _shown("{:,} B", facts.shared_bytes),
    }
    return cells | {
        "instructions" if kind == "in all" else f"  {one_line(kind)}": f"{count:,}"
        for kind, count in (facts.instructions or {}).items()
    }


def _shown(form: str, value: float | None) -> str | None:
    return None if value is None else form.format(value)
