"""The report: the page, with the campaign packed into it."""

import base64
import gzip
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import json

from evolve.core.outcomes import Outcome
from evolve.core.records import Plan
from evolve.genealogy.log import transcript
from evolve.genealogy.web.chronicle import Chronicle
from evolve.genealogy.web.document import document
from evolve.genealogy.web.overview import overview
from evolve.store import History, Store
from evolve.utils.ownership import sealed, write_own

_MOST_BYTES = 13_500_000  # of data; the page itself has under one million
_ATTEMPTS_IN_A_PACK = 200
_LONG_TEXTS = ("prompt", "reply", "parent_source", "source")


def write_report(folder: Path, out: Path) -> Path:
    chronicle = Chronicle()
    packs: list[str] = []
    places: dict[str, int] = {}  # the pack of each attempt
    with Store.open(folder) as store:
        chronicle.catch_up(store)
        history, data = chronicle.history, overview(store, chronicle)
        room = _MOST_BYTES - len(_packed(data))
        for plans in _in_packs(history):
            pack = _packed(_by_lines(store, history, plans))
            if packs and len(pack) > room:
                break
            places |= dict.fromkeys((plan.id for plan in plans), len(packs))
            packs.append(pack)
            room -= len(pack)
    data["attempts"]["pack"] = [places.get(one) for one in history.plans]
    blocks = {"overview": _packed(data)} | {f"pack-{number}": one for number, one in enumerate(packs)}
    write_own(out, [sealed(document(blocks), ".html")])
    return out


def _in_packs(history: History) -> Iterator[list[Plan]]:
    """Those that matter most come first, in case there is no room for all: the winner's line, then elites."""
    best = history.best()
    line = {one.plan.id: one.plan for one in history.ancestry(best.id)} if best else {}
    yield list(line.values())
    others = [plan for plan in reversed(history.plans.values()) if plan.id not in line]
    others.sort(key=lambda plan: history.outcome(plan.id).outcome is not Outcome.IMPROVED)
    for start in range(0, len(others), _ATTEMPTS_IN_A_PACK):
        yield others[start : start + _ATTEMPTS_IN_A_PACK]


def _by_lines(store: Store, history: History, plans: Sequence[Plan]) -> dict[str, Any]:
    """Texts share most of their lines, and lie too far apart for gzip to see that."""
    numbers: dict[str, int] = {}

    def runs(text: str) -> list[list[int]]:
        found: list[list[int]] = []
        for number in (numbers.setdefault(line, len(numbers)) for line in text.split("\n")):
            if found and sum(found[-1]) == number:
                found[-1][1] += 1
            else:
                found.append([number, 1])
        return found

    attempts = {}
    for plan in plans:
        fields = vars(transcript(store, history, plan))
        attempts[plan.id] = fields | {name: runs(fields[name]) for name in _LONG_TEXTS if fields[name]}
    return {"attempts": attempts, "lines": list(numbers)}


def _packed(data: Any) -> str:
    """In base 64, no text can end the element that holds it."""
    return base64.b64encode(gzip.compress(json.encode(data), compresslevel=6, mtime=0)).decode()
