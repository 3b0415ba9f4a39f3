"""An ancestry, cut into the changes that a person would count."""

from dataclasses import dataclass

from evolve.core.knobs import Knobs
from evolve.core.outcomes import Outcome
from evolve.core.records import Candidate, Idea
from evolve.core.roles import Role, role_of
from evolve.store.database import Store
from evolve.store.history import History


@dataclass(frozen=True)
class Change:
    """One idea with its repairs, or one run of tuning."""

    steps: tuple[Candidate, ...]
    mutator: str  # of the first step

    @property
    def before(self) -> str | None:
        """The candidate that it started from; None for a seed or a translation."""
        return next(iter(self.steps[0].plan.parents), None)

    @property
    def after(self) -> str:
        return self.steps[-1].id

    @property
    def role(self) -> Role:
        return role_of(self.mutator)

    @property
    def tags(self) -> tuple[str, ...]:
        return idea.tags if (idea := self.steps[0].plan.idea) else ()

    def idea(self, store: Store, history: History) -> Idea:
        """Return its first step's idea; or for a run of tuning, where each knob started and ended."""
        first = self.steps[0].plan.idea or Idea("")
        if self.role is not Role.TUNE or len(self.steps) == 1 or not self.before:
            return first
        start, end = (Knobs(store.text(history.candidates[id].source)) for id in (self.before, self.after))
        return Idea(start.describe(end.setting), first.tags)


def changes(history: History, candidate: str) -> list[Change]:
    """Return the changes that led to a candidate, its seed first."""
    groups: list[list[Candidate]] = []
    for step in reversed(list(history.ancestry(candidate))):
        if groups and _continues(history, groups[-1][-1], step):
            groups[-1].append(step)
        else:
            groups.append([step])
    return [Change(tuple(group), history.mutator_of(group[0])) for group in groups]


def _continues(history: History, parent: Candidate, child: Candidate) -> bool:
    mends = child.plan.repairs and history.outcome(parent.plan.id).outcome is Outcome.REJECTED
    return bool(mends) or parent.plan.role is child.plan.role is Role.TUNE
