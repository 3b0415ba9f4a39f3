"""Prints the results of the commands for whole models."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evolve.cli.output import columns, format_ratio, next_steps, say
from evolve.core.units import format_gain, format_time

if TYPE_CHECKING:
    from evolve.models import reports

_MAX_ROWS = 12


def profile(result: reports.Profile) -> None:
    """Print where a model's time goes, by operator and by fusable module."""
    say(f"{result.model} on {result.hardware}")
    busy, wall = format_time(result.time_us), format_time(result.wall_us)
    say(f"A pass takes {wall}. Timed one by one, its operators take {busy}.")
    _print_costs("operator", result.ops)
    _print_costs("fusable module", result.modules)
    say("\nHeadroom is the time above the roofline. A module's time includes that of its submodules.")


def extraction(result: reports.Extraction) -> None:
    """Print the problems that were extracted from a model."""
    say(f"Wrote the bottlenecks of {result.model} to {result.folder}.\n")
    rows = [
        (
            problem.name,
            f"{problem.share:.0%}",
            f"{problem.calls:g}",
            problem.operator or "-",
            str(len(problem.seeds)),
            problem.shapes[0],
        )
        for problem in result.problems
    ]
    columns([("problem", "share", "calls", "in the library", "seeds", "most expensive shape"), *rows])
    next_steps({f"evolve optimize {shlex.quote(result.folder)} --minutes 30": "evolve and verify"})


def optimization(result: reports.Optimization) -> None:
    """Print each problem's speed-up and cost."""
    say(f"\nStopped: {result.stopped}.")
    rows = [
        (
            problem.problem,
            f"{problem.share:.0%}",
            format_ratio(problem.speedup),
            str(problem.evaluations),
            f"${problem.usd:.2f}",
            problem.done or "",
        )
        for problem in result.problems
    ]
    columns([("problem", "share", "over eager", "evals", "spent", ""), *rows])


def conclusion(
    folder: Path, result: reports.Optimization | None, verified: reports.Verification | None
) -> None:
    """Print the verification, if there is one, and the commands to run next."""
    from evolve.models.reports import EXHAUSTED, NEEDS_LLM

    steps, problems = {}, result.problems if result else ()
    if verified:
        _print_verification(verified)
    for problem in problems:
        if problem.wants_replies:
            steps[f"evolve ask {shlex.quote(str(folder / problem.problem))}"] = "prompts to answer; then tell"
    if verified and (kept := [trial for trial in verified.kernels if not trial.left_out]):
        steps[f"evolve.apply(model, {str(folder)!r})"] = "in Python, to use the kernels"
        steps[f"evolve report {shlex.quote(str(folder / kept[0].problem))}"] = "how a kernel evolved"
    elif not verified and any(problem.speedup for problem in problems):
        steps[f"evolve verify {shlex.quote(str(folder))}"] = "try the winners in the model"
    evaluations = sum(problem.evaluations for problem in problems)
    resume = f"evolve optimize {shlex.quote(str(folder))} --evals {evaluations + 100}"
    if any(problem.done == NEEDS_LLM for problem in problems):
        steps[resume] = "resume, once GEMINI_API_KEY is set or islands.yaml names an llm"
    elif result and (result.stopped != EXHAUSTED or any(problem.wants_replies for problem in problems)):
        steps[resume] = "resume"
    if steps:
        next_steps(steps)


def _print_verification(verified: reports.Verification) -> None:
    say(f"\n{verified.model} on {verified.hardware}\n")
    if verified.kernels:
        columns(
            [("kernel", "predicted", "measured", "calls reached", ""), *map(_trial_row, verified.kernels)]
        )
    else:
        say("No problem has a kernel yet.")
    say("")
    rows = [_timing_row(timing, verified.tokens) for timing in verified.races]
    columns([("", "original", "with evolved kernels", ""), *rows])
    if drift := verified.drift:
        say(f"\nThe judge's times predicted {verified.predicted:.2f}× in eager mode.")
        say(
            f"On fresh inputs the outputs differ from eager's by {drift.from_eager:.1e} of their size, "
            f"and their error is {drift.tolerance_used:.0%} of the limit."
        )


def _trial_row(trial: reports.KernelTrial) -> tuple[str, ...]:
    decision = f"left out: {trial.left_out}" if trial.left_out else "kept"
    if trial.left_out_of_compile and not trial.left_out:
        decision += f", but not inside torch.compile: {trial.left_out_of_compile}"
    reached = "-" if trial.reached is None else f"{trial.reached:.0%}"
    return trial.problem, format_ratio(trial.predicted), format_ratio(trial.measured), reached, decision


def _timing_row(timing: reports.ModelTiming, tokens: int | None) -> tuple[str, ...]:
    def time_cell(time_us: float | None) -> str:
        rate = f", {1e6 * tokens / time_us:,.0f} tokens/s" if tokens and time_us else ""
        return format_time(time_us) + rate

    speedup, interval = timing.speedup, timing.interval
    gain = format_gain(speedup, interval) if speedup and interval else "no kernel is kept"
    return timing.mode, time_cell(timing.plain_us), time_cell(timing.evolved_us), timing.skipped or gain


def _print_costs(title: str, costs: Sequence[reports.Cost]) -> None:
    rows = [
        (
            cost.name,
            cost.operator or "-",
            f"{cost.share:.1%}",
            format_time(cost.time_us),
            f"{cost.calls:g}",
            cost.bound,
            format_time(cost.winnable_us),
            " ".join([*cost.shapes[:1], *["and others"] * (len(cost.shapes) > 1)]),
        )
        for cost in costs[:_MAX_ROWS]
    ]
    if rows:
        say("")
        columns(
            [(title, "in the library", "share", "time", "calls", "bound by", "headroom", "inputs"), *rows]
        )
    if rest := costs[_MAX_ROWS:]:
        say(f"and {len(rest)} more, with {sum(cost.share for cost in rest):.1%}")
