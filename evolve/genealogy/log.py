"""A campaign attempt by attempt, and record by record."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import json

from evolve.core.errors import UsageError, suggest
from evolve.core.outcomes import Outcome
from evolve.core.records import STORED_KINDS, Ablation, Candidate, Idea, Plan, Prompt, Reply, TextId, Verdict
from evolve.store import History, Store

_TEXT_FIELDS = {Prompt: "text", Reply: "text", Candidate: "source", Ablation: "source"}


@dataclass(frozen=True)
class Entry:
    id: str
    island: str | None
    mutator: str
    idea: str | None
    outcome: Outcome
    reason: str | None
    candidate: str | None
    time_us: float | None
    template: str | None  # the hash of its prompt's template
    model: str | None
    usd: float | None
    times_us: tuple[float, ...]  # by shape
    tags: tuple[str, ...]
    parents: tuple[str, ...]
    confirmed: bool  # timed again, and faster than its island's elite; no other can win
    caveat: str | None  # why its time cannot be taken at face value


@dataclass(frozen=True)
class Transcript(Entry):
    """All that is stored of one attempt, exactly."""

    prompt: str | None
    reply: str | None
    ideas: tuple[Idea, ...]  # that an `ideate` reply gave
    parent_source: str | None  # of the first parent
    source: str | None
    verdict: Verdict | None


def attempts(history: History, **wanted: str | None) -> list[Entry]:
    """In the order of their start. `wanted` may give an island, a tag, a mutator and an outcome."""
    everything = entries = [entry(history, plan) for plan in history.plans.values()]
    for what, value in wanted.items():
        if value is not None:
            known = (
                {*Outcome}
                if what == "outcome"
                else {name for one in everything for name in _names(one, what)}
            )
            if value not in known:
                hint = f"; {suggest(value, known)}" if known else ""
                raise UsageError(f"no attempt has the {what} '{value}'{hint}")
            entries = [one for one in entries if value in _names(one, what)]
    return entries


def entry(history: History, plan: Plan) -> Entry:
    end = history.outcome(plan.id)
    verdict = history.verdict(end.candidate or "")
    prompt, reply = history.prompts.get(plan.id), history.replies.get(plan.id)
    return Entry(
        id=plan.id,
        island=plan.island,
        mutator=plan.mutator,
        idea=plan.idea.text if plan.idea else None,
        outcome=end.outcome,
        reason=end.reason,
        candidate=end.candidate,
        time_us=history.shown_time_us(end.candidate) if end.candidate else None,
        template=prompt.template if prompt else None,
        model=reply.model if reply else None,
        usd=reply.usd if reply else None,
        times_us=history.times_us(history.candidates.get(end.candidate or "")),
        tags=plan.idea.tags if plan.idea else (),
        parents=plan.parents,
        confirmed=bool(verdict and verdict.confirmed),
        caveat=history.caveat(end.candidate or ""),
    )


def transcript(store: Store, history: History, plan: Plan) -> Transcript:
    def text(key: TextId | None) -> str | None:
        return key and store.text(key)

    prompt, reply = history.prompts.get(plan.id), history.replies.get(plan.id)
    child = history.products.get(plan.id)
    return Transcript(
        **vars(entry(history, plan)),
        prompt=text(prompt.text if prompt else None),
        reply=text(reply.text if reply else None),
        ideas=history.outcome(plan.id).ideas,
        parent_source=text(history.candidates[plan.parents[0]].source if plan.parents else None),
        source=text(child.source if child else None),
        verdict=history.latest_verdict(child.id) if child else None,
    )


def records(store: Store) -> Iterator[dict[str, Any]]:
    """The log as JSON would hold it, with each long text in the place of its key."""
    for seq, at, record in store.read_dated():
        fields = json.decode(json.encode(record))
        if (name := _TEXT_FIELDS.get(type(record))) and fields[name]:
            fields[name] = store.text(fields[name])
        yield {"seq": seq, "at": at, "kind": STORED_KINDS[type(record)], **fields}


def _names(one: Entry, what: str) -> tuple[str, ...]:
    return one.tags if what == "tag" else tuple(filter(None, [getattr(one, what)]))
