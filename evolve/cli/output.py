"""Results as text for people, or as JSON."""

from __future__ import annotations

import json
import re
import shlex
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evolve.records import Outcome, Verdict
from evolve.units import format_time

if TYPE_CHECKING:
    from evolve.campaign import Question, Receipt
    from evolve.genealogy import Entry, Step

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Ideas and errors come from models and candidates, which must not be able to drive the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def as_json(result: Any, **more: object) -> None:
    print(json.dumps(asdict(result) | more if more else result, default=asdict, indent=2))


def verdict(result: Verdict) -> None:
    if not result.ok:
        say(f"rejected at {result.stage}: {result.reason}")
    elif result.time_us is None:
        say("correct, not timed")
    else:
        say(f"correct: {format_time(result.time_us)}, {result.speedup:.2f}× the speed of eager PyTorch")
    for one in result.timings:
        interval = f"{format_time(one.low_us)} to {format_time(one.high_us)}"
        rate = f"{one.tflop_per_s:.3g} TFLOP/s" if one.bound == "compute" else f"{one.gb_per_s:,.1f} GB/s"
        launch = f"; launching takes the host {format_time(one.launch_us)}" if one.launch_us else ""
        say(f"  {one.shape}: {format_time(one.time_us)} (95% interval {interval}, {one.calls} calls)")
        say(f"    {rate}, {one.roofline_share:.0%} of the roofline, bound by {one.bound}{launch}")
    for baseline in result.baselines:
        say(f"  {baseline.name}: {baseline.reason or format_time(baseline.time_us)}")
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
        say(f"    {format_time(kernel.time_us):>9}  {kernel.name} ×{kernel.launches}{resources}")
        if kernel.warning:
            say(f"{'':15}the assembler warns: {kernel.warning}")
    if result.probes:
        say(f"  right at {result.probes} more shapes within the problem's ranges")
    if result.ok and result.tolerance_used is not None:
        say(f"  its worst error is {result.tolerance_used:.0%} of the limit")
    for note in result.notes:
        say(f"  note: {note}")


def findings(sections: dict[str, dict[str, Any]]) -> None:
    for title, found in sections.items():
        say(title)
        for name, value in found.items():
            say(f"  {name:<40} {'yes' if value is True else value or 'no'}")


def lineage(steps: list[Step]) -> None:
    before = None
    for step in steps:
        gain = f"{before / step.time_us:.2f}×" if before and step.time_us else ""
        before = step.time_us or before
        origin = " ".join(
            filter(
                None, [step.mutator, step.island and f"on {step.island}", step.model and f"by {step.model}"]
            )
        )
        tags = f"  [{', '.join(step.tags)}]" if step.tags else ""
        say(f"{step.id}  {format_time(step.time_us):>9}  {gain:>6}  {origin}{tags}")
        moves = [f"Migrated to {', '.join(step.migrated_to)}."] if step.migrated_to else []
        for line in textwrap.wrap(step.idea, 96) + moves:
            say(f"    {line}")


def log(entries: list[Entry]) -> None:
    for entry in entries:
        detail = " ".join((entry.reason or entry.idea or "").split())
        columns = (
            f"{entry.island or '-':<8} {entry.mutator:<9} {entry.outcome:<9} {entry.candidate or '-':<12}"
        )
        say(f"{entry.id}  {columns} {format_time(entry.time_us):>9}  {detail[:200]}")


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


def copied(name: str, path: Path) -> None:
    say(f"Wrote {path}. To use it, name it in islands.yaml, beside the other mutators that are to run:\n")
    say(f"  mutators:\n    {name}: {{prompt: {json.dumps(str(path))}}}\n")
    say(f"To see it on a real parent: evolve prompt preview DIR {shlex.quote(str(path))} --as {name}")


def say(text: str) -> None:
    print(printable(text))
