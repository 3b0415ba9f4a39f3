"""Results as text for people, or as JSON."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evolve.core.outcomes import Outcome
from evolve.core.units import format_time
from evolve.utils.text import one_line, printable

if TYPE_CHECKING:
    from evolve.campaign import Question, Receipt
    from evolve.core.records import Verdict


def as_json(result: Any, **more: object) -> None:
    print(json.dumps(asdict(result) | more if more else result, default=asdict, indent=2))


def verdict(result: Verdict) -> None:
    from evolve.core.speedup import why_unsettled

    if not result.ok:
        say(f"rejected at {result.stage}: {result.reason}")
    elif result.time_us is None:
        say("correct, not timed")
    else:
        say(f"correct: {format_time(result.time_us)}, {result.speedup:.2f}× the speed of eager PyTorch")
    for one in result.timings:
        interval = f"{format_time(one.low_us)} to {format_time(one.high_us)}"
        say(f"  {one.shape}: {format_time(one.time_us)} (95% interval {interval}, {one.calls} calls)")
        if one.bound:  # format 1 has none of these
            rate = f"{one.tflop_per_s:.3g} TFLOP/s" if one.bound == "compute" else f"{one.gb_per_s:,.1f} GB/s"
            launch = f"; launching takes the host {format_time(one.launch_us)}" if one.launch_us else ""
            say(f"    {rate}, {one.roofline_share:.0%} of the roofline, bound by {one.bound}{launch}")
    for one in result.unlisted_timings:
        say(f"  an unlisted size within {one.shape}: {format_time(one.time_us)}")
    for baseline in result.baselines:
        speedup = f", {baseline.speedup:.2f}× the speed of eager PyTorch" if baseline.speedup else ""
        say(f"  {baseline.name}: {baseline.reason or format_time(baseline.time_us)}{speedup}")
    if result.own_share is not None:
        memory = f"; it allocates {result.peak_bytes / 1e6:,.1f} MB" if result.peak_bytes else ""
        say(f"  one profiled call, {result.own_share:.0%} in its own kernels{memory}:")
    for kernel in result.kernels:
        uses = {
            "registers": kernel.registers,
            "B spilled": kernel.spilled_bytes,
            "B shared": kernel.shared_bytes,
        }
        resources = "".join(f", {amount} {what}" for what, amount in uses.items() if amount is not None)
        say(f"    {format_time(kernel.time_us):>9}  {one_line(kernel.name)} ×{kernel.launches}{resources}")
        if kernel.warning:
            say(f"{'':15}the assembler warns: {kernel.warning}")
    if result.probes:
        say(f"  right at {result.probes} more shapes within the problem's ranges")
    if result.ok and result.tolerance_used is not None:
        say(f"  its worst error is {result.tolerance_used:.0%} of the limit")
    if result.gaps:
        say(f"  it cannot win a campaign: {result.gaps}")
    if unsettled := why_unsettled(result):
        say(f"  {unsettled}")
    for assumption in result.assumptions:
        say(f"  assumed: {assumption}")
    for note in result.notes:
        say(f"  note: {note}")


def findings(sections: dict[str, dict[str, Any]]) -> None:
    for title, found in sections.items():
        say(title)
        for name, value in found.items():
            say(f"  {name:<40} {'yes' if value is True else value or 'no'}")


def questions(asked: list[Question], folder: Path) -> None:
    tell = f"evolve tell {shlex.quote(str(folder))}"
    for question in asked:
        say(f"===== {question.mutator}; answer with: {tell} {question.id} FILE =====\n")
        say(question.prompt)
    if not asked:
        say("There is nothing to ask: no mutator of this campaign has a prompt to write now.")


def receipt(result: Receipt) -> None:
    if result.outcome is Outcome.PENDING:
        say(f"pending: `evolve run` judges the candidate {result.candidate}, at once if it is running")
    elif result.outcome is Outcome.IDEAS:
        say(f"ideas: {len(result.ideas)} stored, for the next prompts to implement")
    else:
        say(f"{result.outcome}: {result.reason}")


def next_steps(steps: dict[str, str]) -> None:
    say("\nNext:")
    for command, purpose in steps.items():
        say(f"  {command:<{max(map(len, steps))}}  # {purpose}")


def columns(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def verbatim(text: str) -> None:
    """Byte for byte, unless a terminal would obey what it holds."""
    sys.stdout.buffer.write((printable(text) if sys.stdout.isatty() else text).encode())


def say(text: str) -> None:
    print(printable(text))
