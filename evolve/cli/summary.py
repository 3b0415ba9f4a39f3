"""Prints a new project, and a campaign's status."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from evolve.cli.output import next_steps, say
from evolve.core.units import format_time
from evolve.utils.plurals import counted

if TYPE_CHECKING:
    from evolve.campaign import RunResult
    from evolve.core.records import Range
    from evolve.genealogy import BestKernel, Status
    from evolve.intake.project import Project

_LIMIT_NOUNS = {"tokens": "token", "replies": "reply"}


def project(written: Project) -> None:
    """Print what `evolve init` wrote, and what it assumed."""
    say(f"Wrote {', '.join(written.files)}.")
    is_imported = written.origin == "definition"
    call = "workload" if is_imported else "call"
    if written.calls:
        say(f"\nThese shapes are timed, each with its share of the {counted(written.calls, call)}:")
    for shape in (shape for shape in written.shapes if shape["weight"]):
        sizes = " ".join(f"{name}={value}" for name, value in shape.items() if name != "weight")
        say(f"  {shape['weight']:>9,}  {sizes or 'at fixed sizes'}")
    if untimed := sum(not shape["weight"] for shape in written.shapes):
        say(f"Kernels are also checked, but not timed, at {counted(untimed, 'other shape')}.")
    if written.ranges:
        say(f"Kernels must be right for {_format_ranges(written.ranges)}. To change that, edit get_ranges.")
    elif written.calls:
        say("Kernels are checked at the listed shapes only. For more, edit get_shapes and get_ranges.")
    if written.assumptions:
        say("Kernels may rely on these, as the calls suggest. If one is wrong, edit get_inputs:")
    for assumption in written.assumptions:
        say(f"  {assumption}")
    if written.samples and is_imported:
        say(f"samples.pt holds the stored tensors of {counted(written.samples, call)}, to judge kernels on.")
    elif written.samples:
        say(
            f"samples.pt holds your real values from {written.samples} of the calls, to judge kernels on.\n"
            "A campaign keeps a copy, and no prompt, report or export does. To do without, use --no-samples."
        )
    for note in written.notes:
        say(f"Note: {note}")
    folder = shlex.quote(written.folder)
    start = "start, with an LLM to write the first kernel" if is_imported else "start"
    next_steps({f"cd {folder}": "its islands.yaml is used there", "evolve run . --minutes 5": start})


def status(summary: Status) -> None:
    """Print a campaign's best kernel, counts and cost."""
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in summary.outcomes.items())
    unpriced = f", and {summary.unpriced_replies} of unknown price" if summary.unpriced_replies else ""
    restarts = f", and {counted(summary.restarts, 'restart')}" if summary.restarts else ""
    if summary.stopped:
        say(f"Stopped: {summary.stopped.rstrip('.')}.")
    say(f"{summary.problem} on {summary.hardware}")
    if summary.best:
        _print_best(summary, summary.best)
    else:
        say("  best         no correct kernel yet")
    say(f"  attempts     {summary.attempts}" + (f": {outcomes}" if outcomes else ""))
    say(f"  evaluations  {summary.evaluations} in {summary.minutes:.1f} min")
    say(f"  migrations   {summary.migrations}{restarts}")
    tokens = counted(summary.tokens, "token")
    say(f"  replies      {summary.replies} ({tokens}, ${summary.usd:.2f}{unpriced})")
    if summary.lost_requests:
        requests = counted(summary.lost_requests, "more request")
        say(f"  lost         {requests}, whose estimated cost is included")
    if summary.limits:
        limits = (
            f"${limit:g}" if name == "usd" else counted(round(limit), _LIMIT_NOUNS[name])
            for name, limit in summary.limits.items()
        )
        say(f"  limits       {', '.join(limits)}, until you change them")


def run_result(result: RunResult, summary: Status, arguments: list[str]) -> None:
    """Print the status at the end of a run, and the commands to run next.

    `arguments` are those of `evolve run` that a resume must repeat.
    """
    folder = shlex.quote(str(result.folder))
    say("")
    status(summary)
    steps = {}
    if result.winner:
        say(f"  winner       {result.winner}")
        steps[f"evolve lineage {folder}"] = "how the winner evolved"
        steps[f"evolve report {folder}"] = "the whole campaign, for the browser"
        steps[f"evolve export {folder} -o fast.py"] = "the winner, as a module to ship"
    resume = f"evolve run {shlex.join(arguments)} -o {folder} --evals {summary.evaluations + 100}"
    if result.wants_replies and (pending := summary.outcomes.get("pending")):
        steps[resume] = f"judge {counted(pending, 'pending kernel')}"
    elif result.wants_replies:
        steps[f"evolve ask {folder}"] = "prompts to answer; then tell, and run again"
    else:
        command, purpose = ("ideas", "which ideas worked") if summary.replies else ("log", "every attempt")
        steps[f"evolve {command} {folder}"] = purpose
        steps[resume] = "resume"
    next_steps(steps)


def format_speedup(best_us: float, seed_us: float | None, interval: tuple[float, float] | None = None) -> str:
    """Return a kernel's speed-up over the seed with both times, or only its time if there is no seed."""
    if not seed_us:
        return format_time(best_us)
    within = f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
    times = f"{format_time(best_us)} against {format_time(seed_us)}"
    return f"{seed_us / best_us:.2f}× the seed's speed{within}, {times}"


def _print_best(summary: Status, best: BestKernel) -> None:
    from evolve.core.records import COMPILED

    overall = format_speedup(best.time_us, summary.seed_us, best.interval_over_seed)
    if best.interval_over_seed == (1, 1):
        overall = f"still the seed, at {format_time(best.time_us)}"
    say(f"  best         {overall}: {best.id}")
    others = {"PyTorch": summary.eager_us, COMPILED: summary.compiled_us, **summary.baselines_us}
    for name, time_us in others.items():
        if time_us:
            say(f"{'':15}{time_us / best.time_us:.2f}× {name}'s ({format_time(time_us)})")
    for shape in summary.shapes if len(summary.shapes) > 1 or best.unlisted_timings else []:
        times = {"PyTorch": shape.eager_us, **shape.baselines_us}
        baselines = ", ".join(f"{name} {format_time(time_us)}" for name, time_us in times.items())
        say(f"  {'shapes' if shape is summary.shapes[0] else '':<13}{shape.label}, weight {shape.weight:g}")
        say(f"{'':17}{format_speedup(shape.best_us or 0, shape.seed_us)}; {baselines}")
    for timing in best.unlisted_timings:
        seed_us = timing.time_us / timing.slowdown if timing.slowdown else None
        say(f"  {'unlisted' if timing is best.unlisted_timings[0] else '':<13}a size within {timing.shape}")
        say(f"{'':17}{format_speedup(timing.time_us, seed_us)}; PyTorch {format_time(timing.eager_us)}")
    probed = f"also at {counted(best.probes, 'unlisted shape')}, with {_format_ranges(summary.ranges)}"
    say(f"  checked      {probed if summary.ranges else 'at the listed shapes only'}")
    if summary.recorded_calls:
        say(f"{'':15}and on {counted(summary.recorded_calls, 'recorded call')}")
    for number, assumption in enumerate(best.assumptions):
        say(f"  {'' if number else 'assumes':<13}{assumption}")
    if best.caveat:
        say(f"  but          {best.caveat}")


def _format_ranges(ranges: dict[str, Range]) -> str:
    return " and ".join(
        f"{name} from {span.low} to {span.high}" + (f" in steps of {span.step}" if span.step > 1 else "")
        for name, span in ranges.items()
    )
