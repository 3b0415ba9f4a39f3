"""Lists a campaign's attempts, and the records of its log."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import json

from evolve.core.errors import UsageError, suggest
from evolve.core.outcomes import Outcome
from evolve.core.records import (
    STORED_KINDS,
    Ablation,
    Attempt,
    Candidate,
    Idea,
    Plan,
    Prompt,
    Reply,
    TextId,
    Verdict,
)
from evolve.store import History, Store

_TEXT_FIELDS = {Prompt: "text", Reply: "text", Candidate: "source", Ablation: "source", Attempt: "draft"}


@dataclass(frozen=True)
class LogEntry:
    """One attempt, as `evolve log` lists it."""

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
class Transcript(LogEntry):
    """One attempt, with its exact prompt, reply, source and verdict."""

    prompt: str | None
    reply: str | None
    ideas: tuple[Idea, ...]  # that an `ideate` reply gave
    parent_source: str | None  # of the first parent
    source: str | None
    verdict: Verdict | None
    continues: str | None  # the attempt whose conversation its prompt is the next message of
    note: str | None  # that its reply left for later attempts


def attempts(history: History, **filters: str | None) -> list[LogEntry]:
    """Return the attempts, oldest first. `filters` may give an island, a tag, a mutator and an outcome."""
    everything = entries = [_log_entry(history, plan) for plan in history.plans.values()]
    for field, value in filters.items():
        if value is not None:
            logged = {name for entry in everything for name in _values_of(entry, field)}
            if value not in (known := {*Outcome} if field == "outcome" else logged):
                hint = f"; {suggest(value, known)}" if known else ""
                raise UsageError(f"no attempt has the {field} '{value}'{hint}")
            entries = [entry for entry in entries if value in _values_of(entry, field)]
    return entries


def _log_entry(history: History, plan: Plan) -> LogEntry:
    attempt = history.outcome(plan.id)
    verdict = history.verdict(attempt.candidate or "")
    prompt, reply = history.prompts.get(plan.id), history.replies.get(plan.id)
    return LogEntry(
        id=plan.id,
        island=plan.island,
        mutator=plan.mutator,
        idea=plan.idea.text if plan.idea else None,
        outcome=attempt.outcome,
        reason=attempt.reason,
        candidate=attempt.candidate,
        time_us=history.shown_time_us(attempt.candidate) if attempt.candidate else None,
        template=prompt.template if prompt else None,
        model=reply.model if reply else None,
        usd=reply.usd if reply else None,
        times_us=history.times_us(history.candidates.get(attempt.candidate or "")),
        tags=plan.idea.tags if plan.idea else (),
        parents=plan.parents,
        confirmed=bool(verdict and verdict.confirmed),
        caveat=history.caveat(attempt.candidate or ""),
    )


def transcript(store: Store, history: History, plan: Plan) -> Transcript:
    """Return all that is stored of one attempt."""

    def text(key: TextId | None) -> str | None:
        return key and store.text(key)

    prompt, reply = history.prompts.get(plan.id), history.replies.get(plan.id)
    child = history.candidate_by_attempt.get(plan.id)
    return Transcript(
        **vars(_log_entry(history, plan)),
        prompt=text(prompt.text if prompt else None),
        reply=text(reply.text if reply else None),
        ideas=history.outcome(plan.id).ideas,
        parent_source=text(history.candidates[plan.parents[0]].source if plan.parents else None),
        source=text(child.source if child else history.outcome(plan.id).draft),
        verdict=history.latest_verdict(child.id) if child else None,
        continues=prompt.continues if prompt else None,
        note=report.note if (report := history.self_reports.get(plan.id)) else None,
    )


def records(store: Store) -> Iterator[dict[str, Any]]:
    """Yield the log's records as JSON-compatible dicts, with each long text in the place of its key."""
    for seq, at, record in store.read_dated():
        fields = json.decode(json.encode(record))
        if (name := _TEXT_FIELDS.get(type(record))) and fields[name]:
            fields[name] = store.text(fields[name])
        yield {"seq": seq, "at": at, "kind": STORED_KINDS[type(record)], **fields}


def _values_of(entry: LogEntry, field: str) -> tuple[str, ...]:
    return entry.tags if field == "tag" else tuple(filter(None, [getattr(entry, field)]))
