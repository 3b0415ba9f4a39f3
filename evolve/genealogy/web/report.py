"""Writes the report: one HTML file that holds the page and the campaign's data."""

import base64
import gzip
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import json

from evolve.core.outcomes import Outcome
from evolve.core.records import Plan
from evolve.genealogy.log import transcript
from evolve.genealogy.web.document import document
from evolve.genealogy.web.overview import overview
from evolve.genealogy.web.timeline import Timeline
from evolve.store import History, Store
from evolve.utils.ownership import sealed, write_own

_MAX_DATA_BYTES = 13_500_000  # the page itself adds under one million
_ATTEMPTS_PER_PACK = 200
_LONG_TEXTS = ("prompt", "reply", "parent_source", "source")


def write_report(folder: Path, out: Path) -> Path:
    """Write a campaign's report to `out`, and return that path."""
    timeline = Timeline()
    packs: list[str] = []
    pack_numbers: dict[str, int] = {}  # by attempt
    with Store.open(folder) as store:
        timeline.catch_up(store)
        history, data = timeline.history, overview(store, timeline)
        room = _MAX_DATA_BYTES - len(_encode(data))
        for plans in _batches(history):
            pack = _encode(_with_shared_lines(store, history, plans))
            if packs and len(pack) > room:
                break
            pack_numbers |= dict.fromkeys((plan.id for plan in plans), len(packs))
            packs.append(pack)
            room -= len(pack)
    data["attempts"]["pack"] = [pack_numbers.get(id) for id in history.plans]
    blocks = {"overview": _encode(data)} | {f"pack-{number}": pack for number, pack in enumerate(packs)}
    write_own(out, [sealed(document(blocks), ".html")])
    return out


def _batches(history: History) -> Iterator[list[Plan]]:
    """Yield the attempts in batches: the winner's lineage, then elites, then the rest.

    The last batches are left out if the report has no room for them.
    """
    best = history.best()
    lineage = {ancestor.plan.id: ancestor.plan for ancestor in history.ancestry(best.id)} if best else {}
    yield list(lineage.values())
    others = [plan for plan in reversed(history.plans.values()) if plan.id not in lineage]
    others.sort(key=lambda plan: history.outcome(plan.id).outcome is not Outcome.IMPROVED)
    for start in range(0, len(others), _ATTEMPTS_PER_PACK):
        yield others[start : start + _ATTEMPTS_PER_PACK]


def _with_shared_lines(store: Store, history: History, plans: Sequence[Plan]) -> dict[str, Any]:
    """Return the attempts' transcripts, with each long text as runs of a shared list of lines.

    Texts share most of their lines, but lie too far apart for gzip to see that.
    """
    numbers: dict[str, int] = {}

    def runs(text: str) -> list[list[int]]:
        spans: list[list[int]] = []
        for number in (numbers.setdefault(line, len(numbers)) for line in text.split("\n")):
            if spans and sum(spans[-1]) == number:
                spans[-1][1] += 1
            else:
                spans.append([number, 1])
        return spans

    attempts = {}
    for plan in plans:
        fields = vars(transcript(store, history, plan))
        attempts[plan.id] = fields | {name: runs(fields[name]) for name in _LONG_TEXTS if fields[name]}
    return {"attempts": attempts, "lines": list(numbers)}


def _encode(data: Any) -> str:
    """Return data as gzipped JSON in base64, in which no text can close the HTML element around it."""
    return base64.b64encode(gzip.compress(json.encode(data), compresslevel=6, mtime=0)).decode()
