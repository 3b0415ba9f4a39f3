"""What is found out about a model, as text for people."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evolve.cli.output import columns, next_steps, say
from evolve.core.units import format_gain, format_time

if TYPE_CHECKING:
    from evolve.models.reports import Cost, Extraction, KernelTrial, Optimization, Profile, Race, Verification

_MOST_ROWS = 12


def profile(found: Profile) -> None:
    say(f"{found.model} on {found.hardware}")
    busy, wall = format_time(found.time_us), format_time(found.wall_us)
    say(f"A pass takes {wall}. Timed one by one, its operators take {busy}.")
    _costs("operator", found.ops)
    _costs("fusable module", found.modules)
    say("\nThe time to win is that above the roofline. A module's time includes its parts'.")


def extraction(written: Extraction) -> None:
    say(f"Wrote the bottlenecks of {written.model} to {written.folder}.\n")
    rows = [
        (
            one.name,
            f"{one.share:.0%}",
            f"{one.calls:g}",
            one.operator or "-",
            str(len(one.seeds)),
            one.shapes[0],
        )
        for one in written.problems
    ]
    columns([("problem", "share", "calls", "in the library", "seeds", "costliest shape"), *rows])
    next_steps({f"evolve optimize {shlex.quote(written.folder)} --minutes 30": "evolve and verify"})


def optimization(result: Optimization) -> None:
    say(f"\nStopped: {result.stopped}.")
    rows = [
        (
            one.problem,
            f"{one.share:.0%}",
            _times(one.speedup),
            str(one.evaluations),
            f"${one.usd:.2f}",
            one.done or "",
        )
        for one in result.problems
    ]
    columns([("problem", "share", "over eager", "evals", "spent", ""), *rows])


def ending(folder: Path, result: Optimization | None, verified: Verification | None) -> None:
    from evolve.models.reports import EXHAUSTED, NEEDS_LLM

    steps, parts = {}, result.problems if result else ()
    if verified:
        _verification(verified)
    for part in parts:
        if part.wants_replies:
            steps[f"evolve ask {shlex.quote(str(folder / part.problem))}"] = "prompts to answer; then tell"
    if verified and (kept := [one for one in verified.kernels if not one.left_out]):
        steps[f"evolve.apply(model, {str(folder)!r})"] = "in Python, to use the kernels"
        steps[f"evolve report {shlex.quote(str(folder / kept[0].problem))}"] = "how a kernel came to be"
    elif not verified and any(one.speedup for one in parts):
        steps[f"evolve verify {shlex.quote(str(folder))}"] = "try the winners in the model"
    again = (
        f"evolve optimize {shlex.quote(str(folder))} --evals {100 + sum(one.evaluations for one in parts)}"
    )
    if any(one.done == NEEDS_LLM for one in parts):
        steps[again] = "go on, once GEMINI_API_KEY is set or islands.yaml names an llm"
    elif result and (result.stopped != EXHAUSTED or any(one.wants_replies for one in parts)):
        steps[again] = "go on"
    if steps:
        next_steps(steps)


def _verification(verified: Verification) -> None:
    say(f"\n{verified.model} on {verified.hardware}\n")
    if verified.kernels:
        columns([("kernel", "predicted", "measured", "calls reached", ""), *map(_trial, verified.kernels)])
    else:
        say("No problem has a kernel yet.")
    say("")
    rows = [_race(one, verified.tokens) for one in verified.races]
    columns([("", "as it was", "with our kernels", ""), *rows])
    if drift := verified.drift:
        say(f"\nThe judge's times predicted {verified.predicted:.2f}× in eager mode.")
        say(
            f"On fresh inputs the outputs differ from eager's by {drift.from_eager:.1e} of their size, "
            f"and their error is {drift.tolerance_used:.0%} of the limit."
        )


def _trial(trial: KernelTrial) -> tuple[str, ...]:
    fate = f"left out: {trial.left_out}" if trial.left_out else "kept"
    if trial.left_out_of_compile and not trial.left_out:
        fate += f", but not inside torch.compile: {trial.left_out_of_compile}"
    reached = "-" if trial.reached is None else f"{trial.reached:.0%}"
    return trial.problem, _times(trial.predicted), _times(trial.measured), reached, fate


def _race(race: Race, tokens: int | None) -> tuple[str, ...]:
    def shown(time_us: float | None) -> str:
        return format_time(time_us) + (
            f", {1e6 * tokens / time_us:,.0f} tokens/s" if tokens and time_us else ""
        )

    gain = format_gain(race.speedup, race.interval) if race.speedup and race.interval else "no kernel is kept"
    return race.mode, shown(race.plain_us), shown(race.evolved_us), race.skipped or gain


def _costs(title: str, costs: Sequence[Cost]) -> None:
    rows = [
        (
            one.name,
            one.operator or "-",
            f"{one.share:.1%}",
            format_time(one.time_us),
            f"{one.calls:g}",
            one.bound,
            format_time(one.winnable_us),
            " ".join([*one.shapes[:1], *["and others"] * (len(one.shapes) > 1)]),
        )
        for one in costs[:_MOST_ROWS]
    ]
    if rows:
        say("")
        columns([(title, "in the library", "share", "time", "calls", "bound by", "to win", "inputs"), *rows])
    if rest := costs[_MOST_ROWS:]:
        say(f"and {len(rest)} more, with {sum(one.share for one in rest):.1%}")


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}×"
