"""Campaigns that are written record by record, with made-up verdicts, where a test needs an exact history."""

from dataclasses import replace

from evolve import Campaign
from evolve.backends import backend_of
from evolve.core.knobs import Knobs
from evolve.core.outcomes import Outcome
from evolve.core.records import (
    RULES,
    Attempt,
    Bench,
    Candidate,
    Evaluation,
    Idea,
    Plan,
    Problem,
    Prompt,
    Reply,
    Setup,
    Shape,
    Stage,
    Timing,
    Verdict,
)
from evolve.core.source import digest, fingerprint
from evolve.store import Store

# Markup for a browser, a terminal, rich, a Python comment or string, and a spreadsheet.
HOSTILE = (
    '=1+1\t"</script><img src=x onerror="window.hacked=1"><!--<script>\x1b]0;title\x07\x1b[31m[bold]'
    "\u202e\u2028'''\"\"\"\r\nraise SystemExit('hacked')"
)
SHAPE = Shape("default", "(float32[64]) -> float32[64]", 1, 400.0, 2**20, 2**21, 5.0)


class Stored(Campaign):
    def __init__(self, folder, problem="class Model: ...", shape=SHAPE, device="cpu", facts=None):
        super().__init__(folder)
        self.folder.mkdir()
        self.shape = shape
        bench = Bench("bench", device, "a made-up machine", facts or {}, "strict", (shape,), shape.eager_us)
        Store.create(self.folder, Problem("made-up", problem), Setup({}, {}, False), bench)

    def append(self, *records):
        with Store.open(self.folder, write=True) as store:
            store.append(*records)

    def grow(self, source, time_us, *parents, mutator="edit", island="a", idea="An idea.", tags=(), **more):
        """With no time it is rejected. `more` has a `reason`, a `reply` or fields of the verdict."""
        id, seed = fingerprint(source), not parents
        plan = Plan(digest("plan", id), island, mutator, parents, Idea(idea, tuple(tags)))
        plan = replace(plan, island=None, mutator="seed") if seed else plan
        plan = replace(plan, repairs=digest("plan", parents[0])) if mutator == "repair" else plan
        reply, reason = more.pop("reply", "A reply."), more.pop("reason", "wrong")
        if time_us:
            timing = Timing(
                "default", time_us, 0.995 * time_us, 1.005 * time_us, 0, 30, 10, 0.02, 0.5, "memory"
            )
            verdict = Verdict(
                True, None, None, time_us, self.shape.eager_us / time_us, (timing,), True, rules=RULES
            )
            end = Attempt(plan.id, Outcome.CORRECT if seed else Outcome.IMPROVED, candidate=id)
        else:
            verdict = Verdict(False, Stage.SMOKE, reason)
            end = Attempt(plan.id, Outcome.REJECTED, f"smoke: {reason}", id)
        with Store.open(self.folder, write=True) as store, store.transaction():
            store.append(plan)
            if plan.mutator not in ("seed", "tune"):
                store.append(Prompt(plan.id, store.put_text(f"Please: {idea}"), "template", "main"))
                store.append(Reply(plan.id, store.put_text(reply), "scripted", usd=0.25))
            text, knobs = store.put_text(source), Knobs(source)
            store.append(
                Candidate(id, plan, text, backend_of(source).name, knobs.structure, bool(knobs.knobs))
            )
            store.append(Evaluation(id, "bench", replace(verdict, **more)), end)
        return id
