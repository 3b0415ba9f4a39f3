"""All that the page shows at once, as data. Long texts are fetched one attempt at a time."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from evolve.backends import is_usable_on_island
from evolve.core.outcomes import Outcome
from evolve.core.records import Candidate
from evolve.core.speedup import can_win
from evolve.genealogy.ablation import worths
from evolve.genealogy.explanation import explain
from evolve.genealogy.ideas import mutators, scores
from evolve.genealogy.lineage import beside_us, mates, step_gain
from evolve.genealogy.status import status
from evolve.genealogy.web.chronicle import Chronicle
from evolve.store import History, Store, changes
from evolve.utils.text import one_line

_LONGEST_HINT = 140
_IDEAS_LISTED = 500
_EXAMPLES_OF_A_FAILURE = 5


def overview(store: Store, chronicle: Chronicle) -> dict[str, Any]:
    history, best = chronicle.history, chronicle.history.best()
    islands = list(dict.fromkeys([*_named_islands(history), *(one.island for one in history.plans.values())]))
    named = [one for one in islands if one]
    ranked = scores(chronicle.idea_stats)
    copying = re.match(r"[\d,]+", history.bench.facts.get("measured copy bandwidth", ""))
    return {
        "status": status(history),
        "bench": history.bench,
        "gb_per_s": float(copying[0].replace(",", "")) if copying else None,
        "now": chronicle.now._asdict(),
        "verdict": best and history.verdict(best.id),
        "story": _story(store, history, best) if best else [],
        "explanation": best and explain(history, best.id),
        "islands": named,
        "attempts": _attempts(chronicle),
        "migrations": [(one.candidate, one.destination, at.evaluations) for one, at in chronicle.moves],
        "progress": [point for island in named for point in _progress(chronicle, island)],
        "scores": replace(ranked, ideas=ranked.ideas[:_IDEAS_LISTED]),
        "ideas_in_all": len(ranked.ideas),
        "mutators": mutators(history),
        "failures": _failures(history),
    }


def _named_islands(history: History) -> dict[str, str | None]:
    """Each with its back end, if the settings give one."""
    return {one["name"]: one.get("backend") for one in history.setup.settings.get("islands", [])}


def _story(store: Store, history: History, best: Candidate) -> list[dict[str, Any]]:
    measured = {one.id: replace(one, source=None) for one in worths(store, history, best.id)}
    story, timed = [], ""
    for change in changes(history, best.id):
        gain, interval, within_noise = step_gain(history, timed, change.after)
        beside = beside_us(history, timed, change.after)
        reply = history.replies.get(change.steps[0].plan.id)
        timed = change.after if history.shown_time_us(change.after) else timed
        story.append(
            {
                "id": change.after,
                "steps": len(change.steps),
                "mutator": change.mutator,
                "island": change.steps[-1].plan.island,
                "model": reply and reply.model,
                "idea": change.idea(store, history),
                "mates": mates(history, change.steps[0]),
                "time_us": history.shown_time_us(change.after),
                "caveat": history.caveat(change.after),
                "times_us": history.times_us(change.steps[-1]),
                "beside_us": beside,
                "gain": gain,
                "interval": interval,
                "within_noise": within_noise,
                "worth": measured.get(change.after),
            }
        )
    return story


def _attempts(chronicle: Chronicle) -> dict[str, list[Any]]:
    """By column, which compresses far better. A parent is given by its row."""
    history, rows = chronicle.history, {plan: row for row, plan in enumerate(chronicle.history.plans)}
    columns = defaultdict(list)
    for plan in history.plans.values():
        end = history.outcome(plan.id)
        time_us, moment = (
            history.shown_time_us(end.candidate or ""),
            chronicle.judged.get(end.candidate or ""),
        )
        row = {
            "id": plan.id,
            "candidate": end.candidate,
            "parents": [rows[history.candidates[one].plan.id] for one in plan.parents],
            "island": plan.island,
            "mutator": plan.mutator,
            "outcome": end.outcome,
            "hint": one_line(plan.idea.text[: 2 * _LONGEST_HINT], _LONGEST_HINT) if plan.idea else "",
            "time_us": time_us and float(f"{time_us:.6g}"),
            "evaluation": moment and moment.evaluations,
        }
        for name, value in row.items():
            columns[name].append(value)
    return columns


def _progress(chronicle: Chronicle, island: str) -> list[dict[str, Any]]:
    """Each time that the island's best confirmed kernel changed, by its own work or by migration."""
    history, backend = chronicle.history, _named_islands(chronicle.history).get(island)
    arrivals = [(at, one.candidate) for one, at in chronicle.moves if one.destination == island]
    for id, at in chronicle.judged.items():
        made = history.candidates[id]
        is_usable = is_usable_on_island(made.backend, backend)
        if made.plan.island == island or (made.plan.island is None and is_usable):
            arrivals.append((at, id))
    points: list[dict[str, Any]] = []
    for at, id in sorted(arrivals):
        verdict = history.verdict(id)
        leads = verdict and verdict.time_us and (not points or verdict.time_us < points[-1]["time_us"])
        if verdict and leads and can_win(verdict, history.max_slowdown):
            points.append({"island": island, "id": id, "time_us": verdict.time_us, **at._asdict()})
    return points


def _failures(history: History) -> list[dict[str, Any]]:
    stages = defaultdict(list)
    for end in history.attempts.values():
        if end.outcome is Outcome.REJECTED:
            stages[(end.reason or "").partition(":")[0]].append(end)
        elif end.outcome in (Outcome.UNUSABLE, Outcome.DUPLICATE):
            stages[end.outcome.value].append(end)
    return [
        {
            "stage": stage,
            "count": len(ends),
            "latest": [
                (one.id, one_line(one.reason or "", _LONGEST_HINT)) for one in ends[-_EXAMPLES_OF_A_FAILURE:]
            ],
        }
        for stage, ends in sorted(stages.items(), key=lambda pair: -len(pair[1]))
    ]
