"""The basic ways to print a result, as text or as JSON, and the text for verdicts and receipts."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from evolve.core.outcomes import Outcome
from evolve.core.units import format_by_scale, format_time
from evolve.utils.plurals import counted
from evolve.utils.text import one_line, printable

if TYPE_CHECKING:
    from evolve.campaign import Question, Receipt
    from evolve.core.records import Verdict

Result = TypeVar("Result")
_STANDING = {
    Outcome.IMPROVED: " is confirmed as faster than its island's elite",
    Outcome.CORRECT: " is not confirmed as faster than the elite, so its time is only a guide",
}


def show(result: Result, print_text: Callable[[Result], None], in_json: bool) -> None:
    """Print a command's result, as JSON or with `print_text`."""
    (as_json if in_json else print_text)(result)


def as_json(result: Any, **more: object) -> None:
    """Print a result as one JSON document, with `more` as extra fields."""
    print(json.dumps(asdict(result) | more if more else result, default=asdict, indent=2))


def verdict(result: Verdict) -> None:
    """Print the judge's verdict on a kernel."""
    from evolve.core.speedup import why_unsettled

    if not result.ok:
        say(f"rejected at {result.stage}: {result.reason}")
    elif result.time_us is None:
        say("correct, not timed")
    else:
        say(f"correct: {format_time(result.time_us)}, {result.speedup:.2f}× the speed of eager PyTorch")
    for timing in result.timings:
        interval = f"{format_time(timing.low_us)} to {format_time(timing.high_us)}"
        calls = counted(timing.calls, "call")
        say(f"  {timing.shape}: {format_time(timing.time_us)} (95% interval {interval}, {calls})")
        if timing.bound:  # campaigns of format 1 do not store these
            is_compute = timing.bound == "compute"
            rate = f"{timing.tflop_per_s:.3g} TFLOP/s" if is_compute else f"{timing.gb_per_s:,.1f} GB/s"
            launch = f"; launching takes the host {format_time(timing.launch_us)}" if timing.launch_us else ""
            say(f"    {rate}, {timing.roofline_share:.0%} of the roofline, bound by {timing.bound}{launch}")
        if timing.by_scale:
            say(f"    by the inputs' scale: {format_by_scale(timing.by_scale)}")
    for timing in result.unlisted_timings:
        say(f"  an unlisted size within {timing.shape}: {format_time(timing.time_us)}")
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
        say(f"  right at {counted(result.probes, 'more shape')} within the problem's ranges")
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


def doctor_report(sections: dict[str, dict[str, Any]]) -> None:
    """Print what `evolve doctor` found, section by section."""
    for title, findings in sections.items():
        say(title)
        for name, value in findings.items():
            say(f"  {name:<40} {'yes' if value is True else value or 'no'}")


def questions(unanswered: list[Question], folder: Path) -> None:
    """Print unanswered prompts, each with the command that answers it."""
    for question in unanswered:
        say(f"{_heading(question, folder)}\n")
        say(question.prompt)
    if not unanswered:
        say("There is nothing to ask: no mutator of this campaign has a prompt to write now.")


def receipt(result: Receipt, folder: Path) -> None:
    """Print what became of a reply, a kernel or an idea that the user gave, and any next turn."""
    if result.verdict:
        say(f"{result.outcome}: the candidate {result.candidate}{_STANDING.get(result.outcome, '')}")
        verdict(result.verdict)
    elif result.next:
        say(f"{result.outcome}; the conversation goes on.")
    elif result.outcome is Outcome.PENDING:
        say(f"pending: `evolve run` judges the candidate {result.candidate}, at once if it is running")
    elif result.outcome is Outcome.IDEAS:
        say(f"ideas: {len(result.ideas)} stored, for the next prompts to implement")
    else:
        say(f"{result.outcome}: {result.reason}")
    if result.next:
        say(f"\n{_heading(result.next, folder)}\n\n{result.next.message or result.next.prompt}")


def _heading(question: Question, folder: Path) -> str:
    tell = f"evolve tell {shlex.quote(str(folder))} {question.id} FILE"
    return f"===== {question.mutator}; answer with: {tell} ====="


def next_steps(steps: dict[str, str]) -> None:
    """Print commands to run next, each with its purpose."""
    say("\nNext:")
    for command, purpose in steps.items():
        say(f"  {command:<{max(map(len, steps))}}  # {purpose}")


def columns(rows: Sequence[Sequence[str]], *, align_right: bool = False) -> None:
    """Print rows as a table. The first column is always aligned left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pad = str.rjust if align_right else str.ljust
    for first, *cells in rows:
        say("   ".join([first.ljust(widths[0]), *map(pad, cells, widths[1:])]).rstrip())


def format_ratio(ratio: float | None) -> str:
    """Return a ratio in the form 1.25×, or a dash if there is none."""
    return "-" if ratio is None else f"{ratio:.2f}×"


def format_tags(tags: Sequence[str]) -> str:
    """Return an idea's tags in brackets, to append to a line."""
    return f"  [{', '.join(tags)}]" if tags else ""


def verbatim(text: str) -> None:
    """Print text byte for byte, except that a terminal gets no control characters."""
    sys.stdout.buffer.write((printable(text) if sys.stdout.isatty() else text).encode())


def say(text: str) -> None:
    """Print a line without its control characters, because an LLM or a kernel may have written it."""
    print(printable(text))
