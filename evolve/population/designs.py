"""Groups a campaign's kernels into designs. A design is a first kernel with all that descends from it."""

from collections import deque
from dataclasses import dataclass, field

from evolve.core.records import Candidate
from evolve.population.ideas.idea_stats import Trial
from evolve.population.members import Member

_TRIALS_KEPT = 24
_FASTEST_KEPT = 16
_LATEST_KEPT = 8


@dataclass(slots=True, eq=False)
class Design:
    """One way to divide the work and move the data, with the work that has gone into it."""

    first: Candidate
    best: Member | None = None
    trial_count: int = 0  # those in flight too
    trials: deque[Trial] = field(default_factory=lambda: deque(maxlen=_TRIALS_KEPT))  # the latest

    @property
    def id(self) -> str:
        return self.first.id


class Designs:
    """The designs of all islands."""

    def __init__(self) -> None:
        self.requested = 0  # how many an LLM has been asked for
        self.diagnosed: set[str] = set()  # structures
        self.fastest: list[Design] = []
        self.latest: deque[Design] = deque(maxlen=_LATEST_KEPT)
        self._by_candidate: dict[str, Design] = {}

    def of(self, candidate: str) -> Design:
        """Return a kernel's design."""
        return self._by_candidate[candidate]

    def add(self, candidate: Candidate) -> None:
        """Put a kernel in its parent's design, unless it was written afresh or in another language."""
        plan = candidate.plan
        design = None if plan.is_new_design or not plan.parents else self.of(plan.parents[0])
        if design is None or design.first.backend != candidate.backend:
            self.latest.append(design := Design(candidate))
        self._by_candidate[candidate.id] = design

    def started(self, trial: Trial) -> None:
        """Count a trial as work on its parent's design."""
        design = self.of(trial.plan.parents[0])
        design.trial_count += 1
        design.trials.append(trial)

    def timed(self, member: Member) -> None:
        """Take in a kernel's time."""
        design = self.of(member.id)
        if design.best is None or member.time_us < design.best.time_us or member.id == design.best.id:
            design.best = member
            ranked = sorted(dict.fromkeys([*self.fastest, design]), key=_best_us)
            self.fastest = ranked[:_FASTEST_KEPT]

    def expel(self, candidate: str) -> None:
        """Forget the time of a kernel that turned out to be wrong."""
        design = self.of(candidate)
        if design.best and design.best.id == candidate:
            design.best = None
            self.fastest = [other for other in self.fastest if other is not design]


def _best_us(design: Design) -> float:
    assert design.best
    return design.best.time_us
