"""An ancestry, cut into the changes that a person would count."""

import re
from dataclasses import dataclass

from evolve.core.outcomes import Outcome
from evolve.core.records import Candidate, Idea
from evolve.store.history import History

_TURN = re.compile(r"(\w+) ([^→]+?) → (.+?)(?=, \w+ [^→]+ → |$)")


@dataclass(frozen=True)
class Change:
    """One idea with its repairs, or one run of tuning."""

    steps: tuple[Candidate, ...]

    @property
    def before(self) -> str | None:
        """None for the first, which is a seed or a translation."""
        return next(iter(self.steps[0].plan.parents), None)

    @property
    def after(self) -> str:
        return self.steps[-1].id

    @property
    def mutator(self) -> str:
        return self.steps[0].plan.mutator

    @property
    def idea(self) -> Idea:
        """Of a run of tuning, where each knob started and ended."""
        ideas = [step.plan.idea or Idea("") for step in self.steps]
        if self.mutator != "tune" or len(ideas) == 1:
            return ideas[0]
        turns: dict[str, tuple[str, str]] = {}
        for name, old, new in (turn for one in ideas for turn in _TURN.findall(one.text)):
            turns[name] = turns.get(name, (old,))[0], new
        text = ", ".join(f"{name} {old} → {new}" for name, (old, new) in turns.items() if old != new)
        return Idea(text, ideas[0].tags)


def changes(history: History, candidate: str) -> list[Change]:
    """Seed first."""
    groups: list[list[Candidate]] = []
    for step in reversed(list(history.ancestry(candidate))):
        if groups and _continues(history, groups[-1][-1], step):
            groups[-1].append(step)
        else:
            groups.append([step])
    return [Change(tuple(group)) for group in groups]


def _continues(history: History, parent: Candidate, child: Candidate) -> bool:
    mends = child.plan.repairs and history.outcome(parent.plan.id).outcome is Outcome.REJECTED
    return bool(mends) or parent.plan.mutator == child.plan.mutator == "tune"
