"""Finds a few candidates' records in a long log, without reading all of it."""

from collections import defaultdict

from evolve.core.events import EventBus
from evolve.core.records import Record
from evolve.store.database import Store
from evolve.store.history import History
from evolve.store.subjects import LANDMARK, references, subjects


def excerpt(store: Store, *prefixes: str | None) -> History:
    """Return the history of the seeds, the elites and the ids with these prefixes, with their ancestors.

    What it says of those, and of which is the best, is as in the whole history. Its totals are not.
    """
    indexed = store.indexed_to()
    recent = defaultdict(list)
    for seq, record in store.read(after=indexed):
        for subject in subjects(record):
            recent[subject].append((seq, record))
    waiting = [LANDMARK]
    for prefix in filter(None, prefixes):
        waiting += [subject for subject in recent if subject.startswith(prefix)]
        waiting += store.subjects_starting(prefix) if indexed else []
    found: dict[int, Record] = {}
    seen = set()
    while waiting:
        if (subject := waiting.pop()) not in seen:
            seen.add(subject)
            for seq, record in [*(store.about(subject, indexed) if indexed else []), *recent[subject]]:
                found[seq] = record
                waiting += references(record)
    history = History()
    EventBus(history)(sorted(found.items()))
    return history
