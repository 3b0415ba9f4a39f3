"""Collects the data that the page shows at once. Long texts are fetched later, one attempt at a time."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from evolve.backends import is_usable_on_island
from evolve.core.outcomes import Outcome
from evolve.core.records import Attempt, Candidate
from evolve.core.speedup import can_win
from evolve.genealogy.ablation import step_values
from evolve.genealogy.explanation import explain
from evolve.genealogy.ideas import mutators, scores
from evolve.genealogy.lineage import other_parents, paired_time_us, step_gain
from evolve.genealogy.status import status
from evolve.genealogy.web.timeline import Timeline
from evolve.store import History, Store, changes
from evolve.utils.text import one_line

_MAX_HINT_LENGTH = 140
_MAX_IDEAS = 500
_EXAMPLES_PER_STAGE = 5


def overview(store: Store, timeline: Timeline) -> dict[str, Any]:
    """Return the page's data, ready to be encoded as JSON."""
    history, best = timeline.history, timeline.history.best()
    names = [*_island_backends(history), *(plan.island for plan in history.plans.values())]
    islands = [name for name in dict.fromkeys(names) if name]
    ranked = scores(timeline.idea_stats)
    bandwidth = re.match(r"[\d,]+", history.bench.facts.get("measured copy bandwidth", ""))
    return {
        "status": status(history),
        "bench": history.bench,
        "gb_per_s": float(bandwidth[0].replace(",", "")) if bandwidth else None,
        "now": timeline.now._asdict(),
        "verdict": best and history.verdict(best.id),
        "story": _story(store, history, best) if best else [],
        "explanation": best and explain(history, best.id),
        "islands": islands,
        "attempts": _attempts(timeline),
        "migrations": [
            (move.candidate, move.destination, at.evaluations) for move, at in timeline.migrations
        ],
        "progress": [point for island in islands for point in _progress(timeline, island)],
        "scores": replace(ranked, ideas=ranked.ideas[:_MAX_IDEAS]),
        "ideas_in_all": len(ranked.ideas),
        "mutators": mutators(history),
        "failures": _failures(history),
    }


def _island_backends(history: History) -> dict[str, str | None]:
    """Return the islands that the settings name, each with its backend or None."""
    return {island["name"]: island.get("backend") for island in history.setup.settings.get("islands", [])}


def _story(store: Store, history: History, best: Candidate) -> list[dict[str, Any]]:
    """Return the changes that led from the seed to the best kernel."""
    measured = {step.id: replace(step, source=None) for step in step_values(store, history, best.id)}
    story, last_timed = [], ""
    for change in changes(history, best.id):
        gain, interval, within_noise = step_gain(history, last_timed, change.after)
        paired_us = paired_time_us(history, last_timed, change.after)
        reply = history.replies.get(change.steps[0].plan.id)
        last_timed = change.after if history.shown_time_us(change.after) else last_timed
        story.append(
            {
                "id": change.after,
                "steps": len(change.steps),
                "mutator": change.mutator,
                "role": change.role.name.lower(),
                "island": change.steps[-1].plan.island,
                "model": reply and reply.model,
                "idea": change.idea(store, history),
                "other_parents": other_parents(history, change.steps[0]),
                "time_us": history.shown_time_us(change.after),
                "caveat": history.caveat(change.after),
                "times_us": history.times_us(change.steps[-1]),
                "paired_us": paired_us,
                "gain": gain,
                "interval": interval,
                "within_noise": within_noise,
                "worth": measured.get(change.after),
            }
        )
    return story


def _attempts(timeline: Timeline) -> dict[str, list[Any]]:
    """Return the attempts by column, which compresses far better. A parent is given as its row number."""
    history, rows = timeline.history, {plan: row for row, plan in enumerate(timeline.history.plans)}
    columns = defaultdict(list)
    for plan in history.plans.values():
        attempt = history.outcome(plan.id)
        time_us = history.shown_time_us(attempt.candidate or "")
        kernel = history.candidate_by_attempt.get(plan.id)
        point = timeline.judged.get(attempt.candidate or "")
        row = {
            "id": plan.id,
            "candidate": attempt.candidate,
            "parents": [rows[history.candidates[parent].plan.id] for parent in plan.parents],
            "island": plan.island,
            "mutator": history.mutator_of(kernel) if kernel else plan.mutator,
            "outcome": attempt.outcome,
            "hint": one_line(plan.idea.text[: 2 * _MAX_HINT_LENGTH], _MAX_HINT_LENGTH) if plan.idea else "",
            "time_us": time_us and float(f"{time_us:.6g}"),
            "evaluation": point and point.evaluations,
        }
        for name, value in row.items():
            columns[name].append(value)
    return columns


def _progress(timeline: Timeline, island: str) -> list[dict[str, Any]]:
    """Return a point for each change of an island's best confirmed kernel, by search or by migration."""
    history, backend = timeline.history, _island_backends(timeline.history).get(island)
    arrivals = [(point, move.candidate) for move, point in timeline.migrations if move.destination == island]
    for id, point in timeline.judged.items():
        candidate = history.candidates[id]
        is_usable = is_usable_on_island(candidate.backend, backend)
        if candidate.plan.island == island or (candidate.plan.island is None and is_usable):
            arrivals.append((point, id))
    points: list[dict[str, Any]] = []
    for point, id in sorted(arrivals):
        verdict = history.verdict(id)
        is_fastest = verdict and verdict.time_us and (not points or verdict.time_us < points[-1]["time_us"])
        if verdict and is_fastest and can_win(verdict, history.max_slowdown):
            points.append({"island": island, "id": id, "time_us": verdict.time_us, **point._asdict()})
    return points


def _rejecting_stage(history: History, attempt: Attempt) -> str:
    verdicts = (on_bench.get(attempt.candidate or "") for on_bench in history.verdicts.values())
    return next((verdict.stage for verdict in verdicts if verdict and verdict.stage), attempt.outcome).value


def _failures(history: History) -> list[dict[str, Any]]:
    """Return the failed attempts by stage, most frequent first, each with its latest examples."""
    stages = defaultdict(list)
    for attempt in history.attempts.values():
        if attempt.outcome is Outcome.REJECTED:
            stages[_rejecting_stage(history, attempt)].append(attempt)
        elif attempt.outcome in (Outcome.UNUSABLE, Outcome.DUPLICATE):
            stages[attempt.outcome.value].append(attempt)
    return [
        {
            "stage": stage,
            "count": len(attempts),
            "latest": [
                (attempt.id, one_line(attempt.reason or "", _MAX_HINT_LENGTH))
                for attempt in attempts[-_EXAMPLES_PER_STAGE:]
            ],
        }
        for stage, attempts in sorted(stages.items(), key=lambda pair: -len(pair[1]))
    ]
