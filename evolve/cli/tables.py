"""Prints tables: the library's problems, idea scores, a pilot's projection and a comparison."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from evolve.cli.output import columns, format_ratio, format_tags, say
from evolve.utils.plurals import counted

if TYPE_CHECKING:
    from evolve.campaign import Projection
    from evolve.experiments.intervals import Estimate
    from evolve.experiments.scoring import Comparison
    from evolve.genealogy.ideas import IdeaScores
    from evolve.problems.library import Listing

_LIMIT_NAMES = {"evals": "evaluations", "usd": "dollars"}


def library(problems: list[Listing]) -> None:
    """Print the library's problems, with their seeds."""
    width = max(len(problem.name) for problem in problems)
    say(f"{'problem':<{width}}  {'seeds':<17}  computes")
    for problem in problems:
        say(f"{problem.name:<{width}}  {', '.join(problem.seeds):<17}  {problem.description}")


def ideas(scores: IdeaScores, max_rows: int) -> None:
    """Print the trials, wins, gain and cost of the best tags, models and ideas."""
    if not scores.tags and not scores.ideas:
        return say("No idea has been tried yet.")
    for title, rows in (("tag", scores.tags), ("model", scores.models), ("idea", scores.ideas)):
        if rows:
            say(f"{'trials':>6} {'wins':>5} {'gain':>6} {'cost':>8}  {title}")
            for row in rows[:max_rows]:
                gain, cost = format_ratio(row.gain), f"${row.usd:.2f}"
                name = textwrap.shorten(row.name, 100, placeholder=" …") + format_tags(row.tags)
                say(f"{row.trials:>6} {row.wins:>5} {gain:>6} {cost:>8}  {name}")
            say(f"{'':>30}and {len(rows) - max_rows} more\n" if len(rows) > max_rows else "")
    return say("A gain is the mean speed-up of the wins over their parents, after tuning.")


def projection(estimate: Projection | None) -> None:
    """Print the cost and the duration that a pilot run projects."""
    if estimate is None:
        return say("\nThe pilot judged no kernel, so there is nothing to project from.")
    spend = "an unknown price" if estimate.usd_per_hour is None else f"${estimate.usd_per_hour:.2f}"
    replies = counted(estimate.sampled_replies, "reply")
    say(f"\nRoughly, from {replies} and {counted(estimate.sampled_evaluations, 'evaluation')}:")
    say(f"  each hour    {counted(round(estimate.evals_per_hour), 'evaluation')}, for {spend}")
    say(f"  the device   busy {estimate.device_use:.0%} of the time")
    if estimate.ends_by is None:
        return say("  the end      no limit on time, evaluations or spend would end it")
    cost = "" if estimate.usd is None else f", ${estimate.usd:.2f}"
    limit = _LIMIT_NAMES.get(estimate.ends_by, estimate.ends_by)
    evaluations = counted(estimate.evals or 0, "evaluation")
    return say(f"  in all       {estimate.minutes:,.1f} min, {evaluations}{cost}; {limit} run out first")


def comparison(result: Comparison) -> None:
    """Print the two sides of a comparison, and which is better."""
    a, b = result.a, result.b
    rows = [
        ("", f"a: {a.name}", f"b: {b.name}", "better"),
        (
            "spent",
            *(counted(side.replies, "reply") + (f", ${side.usd:.2f}" if side.usd else "") for side in (a, b)),
            "",
        ),
        ("tokens", f"{a.tokens:,}", f"{b.tokens:,}", ""),
    ]
    for title, measure, form in (
        ("valid rate", "valid_rate", "{:.0%}"),
        ("win rate", "win_rate", "{:.0%}"),
        ("cost of a reply", "usd_per_reply", "${:.4f}"),
        ("gain after tuning", "gain", "{:.3f}×"),
    ):
        cells = (_with_interval(getattr(side, measure), form) for side in (a, b))
        rows.append((title, *cells, result.better[measure]))
    columns(rows)
    verdict = {"a": f"{a.name} is better", "b": f"{b.name} is better"}.get(
        result.better["gain"], "inconclusive"
    )
    ratio = _with_interval(result.gain_ratio, "{:.3f}×")
    say(f"\nOver {counted(result.pairs, 'pair')}, b's gain is {ratio} a's: {verdict}.")
    say(f"Intervals are at 95%. The campaigns are in {result.folder}.")


def _with_interval(estimate: Estimate | None, form: str) -> str:
    return (
        f"{form} ({form} to {form})".format(estimate.value, estimate.low, estimate.high) if estimate else "-"
    )
