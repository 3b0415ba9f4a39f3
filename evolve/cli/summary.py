"""How a campaign begins and how it stands, as text for people."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from evolve.cli.output import next_steps, say
from evolve.core.units import format_time

if TYPE_CHECKING:
    from evolve.campaign import RunResult
    from evolve.core.records import Range
    from evolve.genealogy import Best, Status
    from evolve.intake.project import Project


def project(made: Project) -> None:
    say(f"Wrote {', '.join(made.files)}.")
    if made.calls:
        say(f"\nThese shapes are timed, each with the number of the {made.calls:,} calls that it stands for:")
    for shape in (one for one in made.shapes if one["weight"]):
        sizes = " ".join(f"{name}={value}" for name, value in shape.items() if name != "weight")
        say(f"  {shape['weight']:>9,}  {sizes or 'as recorded'}")
    if made.ranges:
        say(f"Kernels must be right for {_ranges(made.ranges)}. To change that, edit get_ranges.")
    elif made.calls:
        say("Kernels are checked at the listed shapes only. For more, edit get_shapes and get_ranges.")
    if made.assumptions:
        say("Kernels may rely on these, as the calls suggest. If one is wrong, edit get_inputs:")
    for assumption in made.assumptions:
        say(f"  {assumption}")
    if made.samples:
        say(
            f"samples.pt holds your real values from {made.samples} of the calls, to judge kernels on.\n"
            "A campaign keeps a copy, and no prompt, report or export does. To do without, use --no-samples."
        )
    for note in made.notes:
        say(f"Note: {note}")
    next_steps(
        {f"cd {shlex.quote(made.folder)}": "its islands.yaml is used there", "evolve run . --minutes 5": "go"}
    )


def status(summary: Status) -> None:
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in summary.outcomes.items())
    unpriced = f", and {summary.unpriced_replies} of unknown price" if summary.unpriced_replies else ""
    restarts = f", and {summary.restarts} restart{'s' * (summary.restarts > 1)}" if summary.restarts else ""
    if summary.stopped:
        say(f"Stopped: {summary.stopped.rstrip('.')}.")
    say(f"{summary.problem} on {summary.hardware}")
    if summary.best:
        _best(summary, summary.best)
    else:
        say("  best         no correct kernel yet")
    say(f"  attempts     {summary.attempts}" + (f": {outcomes}" if outcomes else ""))
    say(f"  evaluations  {summary.evaluations} in {summary.minutes:.1f} min")
    say(f"  migrations   {summary.migrations}{restarts}")
    say(f"  replies      {summary.replies} ({summary.tokens:,} tokens, ${summary.usd:.2f}{unpriced})")
    if summary.lost_requests:
        say(f"  lost         {summary.lost_requests} more requests, whose estimated cost is included")
    if summary.limits:
        limits = (
            f"${limit:g}" if name == "usd" else f"{limit:,.0f} {name}"
            for name, limit in summary.limits.items()
        )
        say(f"  limits       {', '.join(limits)}, until you change them")


def ending(end: RunResult, summary: Status, arguments: list[str]) -> None:
    folder = shlex.quote(str(end.folder))
    say("")
    status(summary)
    steps = {}
    if end.winner:
        say(f"  winner       {end.winner}")
        steps[f"evolve lineage {folder}"] = "how the winner came to be"
        steps[f"evolve report {folder}"] = "the whole campaign, for the browser"
        steps[f"evolve export {folder} -o fast.py"] = "the winner, as a module to ship"
    go_on = f"evolve run {shlex.join(arguments)} -o {folder} --evals {summary.evaluations + 100}"
    if end.wants_replies and (pending := summary.outcomes.get("pending")):
        steps[go_on] = f"judge the kernels that wait ({pending})"
    elif end.wants_replies:
        steps[f"evolve ask {folder}"] = "prompts to answer; then tell, and run again"
    else:
        steps[f"evolve {'ideas' if summary.replies else 'log'} {folder}"] = (
            "which ideas paid" if summary.replies else "every attempt"
        )
        steps[go_on] = "go on"
    next_steps(steps)


def standing(best_us: float, seed_us: float | None, interval: tuple[float, float] | None = None) -> str:
    if not seed_us:
        return format_time(best_us)
    within = f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
    times = f"{format_time(best_us)} against {format_time(seed_us)}"
    return f"{seed_us / best_us:.2f}× the seed's speed{within}, {times}"


def _best(summary: Status, best: Best) -> None:
    from evolve.core.records import COMPILED

    overall = standing(best.time_us, summary.seed_us, best.interval_over_seed)
    if best.interval_over_seed == (1, 1):
        overall = f"still the seed, at {format_time(best.time_us)}"
    say(f"  best         {overall}: {best.id}")
    others = {"PyTorch": summary.eager_us, COMPILED: summary.compiled_us, **summary.baselines_us}
    for name, time_us in others.items():
        if time_us:
            say(f"{'':15}{time_us / best.time_us:.2f}× {name}'s ({format_time(time_us)})")
    for shape in summary.shapes if len(summary.shapes) > 1 or best.unlisted_timings else []:
        times = {"PyTorch": shape.eager_us, **shape.baselines_us}
        beside = ", ".join(f"{name} {format_time(time_us)}" for name, time_us in times.items())
        say(f"  {'shapes' if shape is summary.shapes[0] else '':<13}{shape.label}, weight {shape.weight:g}")
        say(f"{'':17}{standing(shape.best_us or 0, shape.seed_us)}; {beside}")
    for timing in best.unlisted_timings:
        seed_us = timing.time_us / timing.slowdown if timing.slowdown else None
        say(f"  {'unlisted' if timing is best.unlisted_timings[0] else '':<13}a size within {timing.shape}")
        say(f"{'':17}{standing(timing.time_us, seed_us)}; PyTorch {format_time(timing.eager_us)}")
    probed = f"also at {best.probes} unlisted shapes, with {_ranges(summary.ranges)}"
    say(f"  checked      {probed if summary.ranges else 'at the listed shapes only'}")
    if summary.recorded_calls:
        say(f"{'':15}and on {summary.recorded_calls} recorded call{'s' * (summary.recorded_calls > 1)}")
    for number, assumption in enumerate(best.assumptions):
        say(f"  {'' if number else 'assumes':<13}{assumption}")
    if best.caveat:
        say(f"  but          {best.caveat}")


def _ranges(ranges: dict[str, Range]) -> str:
    return " and ".join(
        f"{name} from {one.low} to {one.high}" + (f" in steps of {one.step}" if one.step > 1 else "")
        for name, one in ranges.items()
    )
