"""Statistics as text for people."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from evolve.cli.output import columns, say

if TYPE_CHECKING:
    from evolve.campaign import Projection
    from evolve.experiments.intervals import Estimate
    from evolve.experiments.scoring import Comparison
    from evolve.genealogy.ideas import IdeaScores
    from evolve.problems.library import Listing

_LIMITS = {"evals": "evaluations", "usd": "dollars"}


def library(problems: list[Listing]) -> None:
    width = max(len(problem.name) for problem in problems)
    say(f"{'problem':<{width}}  {'seeds':<17}  computes")
    for problem in problems:
        say(f"{problem.name:<{width}}  {', '.join(problem.seeds):<17}  {problem.description}")


def ideas(scores: IdeaScores, most: int) -> None:
    if not scores.tags and not scores.ideas:
        return say("No idea has been tried yet.")
    for title, rows in (("tag", scores.tags), ("model", scores.models), ("idea", scores.ideas)):
        if rows:
            say(f"{'trials':>6} {'wins':>5} {'gain':>6} {'cost':>8}  {title}")
            for row in rows[:most]:
                gain, cost = f"{row.gain:.2f}×" if row.gain else "-", f"${row.usd:.2f}"
                name = textwrap.shorten(row.name, 100, placeholder=" …") + (
                    f"  [{', '.join(row.tags)}]" if row.tags else ""
                )
                say(f"{row.trials:>6} {row.wins:>5} {gain:>6} {cost:>8}  {name}")
            say(f"{'':>30}and {len(rows) - most} more\n" if len(rows) > most else "")
    return say("A gain is the mean speed-up of the wins over their parents, after tuning.")


def projection(found: Projection | None) -> None:
    if found is None:
        return say("\nThe pilot judged no kernel, so there is nothing to project from.")
    spend = "an unknown price" if found.usd_per_hour is None else f"${found.usd_per_hour:.2f}"
    say(f"\nRoughly, from {found.sampled_replies} replies and {found.sampled_evaluations} evaluations:")
    say(f"  each hour    {found.evals_per_hour:,.0f} evaluations, for {spend}")
    say(f"  the device   busy {found.device_use:.0%} of the time")
    if found.ends_by is None:
        return say("  the end      no limit on time, evaluations or spend would end it")
    cost = "" if found.usd is None else f", ${found.usd:.2f}"
    limit = _LIMITS.get(found.ends_by, found.ends_by)
    return say(
        f"  in all       {found.minutes:,.1f} min, {found.evals:,} evaluations{cost}; {limit} run out first"
    )


def comparison(result: Comparison) -> None:
    a, b = result.a, result.b
    rows = [
        ("", f"a: {a.name}", f"b: {b.name}", "better"),
        (
            "spent",
            *(f"{one.replies} replies" + (f", ${one.usd:.2f}" if one.usd else "") for one in (a, b)),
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
        rows.append(
            (
                title,
                _with_interval(getattr(a, measure), form),
                _with_interval(getattr(b, measure), form),
                result.better[measure],
            )
        )
    columns(rows)
    verdict = {"a": f"{a.name} is better", "b": f"{b.name} is better"}.get(
        result.better["gain"], "inconclusive"
    )
    ratio = _with_interval(result.gain_ratio, "{:.3f}×")
    say(f"\nOver {result.pairs} pairs, b's gain is {ratio} a's: {verdict}.")
    say(f"Intervals are at 95%. The campaigns are in {result.folder}.")


def _with_interval(estimate: Estimate | None, form: str) -> str:
    return (
        f"{form} ({form} to {form})".format(estimate.value, estimate.low, estimate.high) if estimate else "-"
    )
