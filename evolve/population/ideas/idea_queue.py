"""An island's waiting work: ideas to implement, structural ideas to follow up, and wins to carry over."""

import random
from collections import deque
from dataclasses import dataclass

from evolve.core.records import Idea, Plan
from evolve.core.roles import Role
from evolve.population.designs import Designs
from evolve.population.ideas import briefs
from evolve.population.ideas.bandit import pick_idea
from evolve.population.ideas.idea_stats import IdeaStats, Trial
from evolve.population.ideas.playbook import STRUCTURAL_TAGS
from evolve.population.members import Member

WINS_AT_ONCE = 3  # that one attempt carries over, and that a prompt shows
_FOLLOW_UPS_KEPT = 8
_BETWEEN_FOLLOW_UPS = 2  # other ideas, so that follow-ups take a third of the attempts at most
_COMPETITIVE_SLOWDOWN = 1.1  # times the best kernel's time


@dataclass
class Branches:
    """The implementations of one idea that are still to be asked for."""

    idea: Idea
    parent: Member | None  # None for a user's idea, which goes first and to the best kernel
    left: int


class IdeaQueue:
    """Holds one island's waiting work, and says which piece of each kind goes next."""

    def __init__(
        self, island: str | None, idea_stats: IdeaStats, designs: Designs, most_follow_ups: int
    ) -> None:
        """With an `island`, only its own wins are carried over."""
        self.branches: list[Branches] = []
        self._island = island
        self._idea_stats = idea_stats
        self._designs = designs
        self._most_follow_ups = most_follow_ups
        self._unproven: deque[Trial] = deque(maxlen=_FOLLOW_UPS_KEPT)
        self._since_follow_up = _BETWEEN_FOLLOW_UPS

    def next_branch(self, rng: random.Random) -> Branches | None:
        """Return the next idea to implement. Every idea is implemented once before any is twice."""
        waiting = [branch for branch in self.branches if branch.parent is None] or self.branches
        most = max((branch.left for branch in waiting), default=0)
        due = {branch.idea: branch for branch in waiting if branch.left == most}
        return due[pick_idea(self._idea_stats, list(due), rng)] if due else None

    def next_follow_up(self, rng: random.Random) -> Trial | None:
        """Return a trial of a structural idea that no branch has made faster yet, if one is due.

        Each gets one follow-up before any gets another.
        """
        if self._since_follow_up < _BETWEEN_FOLLOW_UPS:
            return None
        waiting = [trial for trial in self._unproven if self._deserves_follow_up(trial)]
        fewest = min((trial.follow_ups for trial in waiting), default=0)
        due = {trial.idea: trial for trial in waiting if trial.follow_ups == fewest}
        return due[pick_idea(self._idea_stats, list(due), rng)] if due else None

    def next_carry_over(self, best: Member) -> Idea | None:
        """Return a brief for the largest wins in the best kernel's design that the kernel lacks.

        Concurrent attempts often win on the same parent, and only one of them becomes the elite. They are
        carried over together, or the same would happen to them again.
        """
        own = (
            win
            for win in self._idea_stats.wins
            if len(win.plan.parents) == 1
            and not win.plan.is_new_design
            and self._designs.of(win.plan.parents[0]).id == best.design
            and self._island in (None, win.plan.island)
        )
        fresh = (win for win in own if not (win.repeated or _is_outclassed_design(win, best)))
        winners = sorted(fresh, key=lambda win: -win.gain)
        applied = self._idea_stats.ancestry(best.id).ideas if winners else []
        lacking = list(dict.fromkeys(win.idea for win in winners if win.idea not in applied))
        return briefs.carry_over(lacking[:WINS_AT_ONCE]) if lacking else None

    def drop_proposed_ideas(self) -> None:
        """Forget the waiting ideas that `ideate` gave. A user's stay."""
        self.branches = [branch for branch in self.branches if branch.parent is None]

    def consider(self, trial: Trial) -> None:
        """Queue a trial for a follow-up, if it is structural and correct but not faster yet.

        This is called as each attempt of a trial ends.
        """
        is_unproven = trial.best and not trial.won and trial.follow_ups < self._most_follow_ups
        if is_unproven and not STRUCTURAL_TAGS.isdisjoint(trial.tags) and trial not in self._unproven:
            self._unproven.append(trial)

    def started(self, plan: Plan) -> None:
        """Take the work that a plan has started off the queue."""
        if plan.earlier:
            return
        if plan.follows:
            self._since_follow_up = 0
            self._unproven = deque(
                (trial for trial in self._unproven if trial.plan.id != plan.follows), _FOLLOW_UPS_KEPT
            )
        elif plan.role is Role.IDEATE:
            self.drop_proposed_ideas()  # any are left over from a change of the settings
        else:
            self._since_follow_up += 1
            if begun := next((branch for branch in self.branches if branch.idea == plan.idea), None):
                begun.left -= 1
                self.branches = [branch for branch in self.branches if branch.left]

    def _deserves_follow_up(self, trial: Trial) -> bool:
        """Return whether a trial is idle, and no branch of its idea has won or had more follow-ups."""
        siblings = (other for other in self._idea_stats.latest_on[trial.base] if other.idea == trial.idea)
        return not (trial.won or trial.in_flight) and not any(
            other.won or other.follow_ups > trial.follow_ups for other in siblings
        )


def _is_outclassed_design(win: Trial, best: Member) -> bool:
    """Return whether a win is a design that is far slower than the best kernel.

    Designs compete and do not add up, so carrying it over would replace the better one.
    """
    return not STRUCTURAL_TAGS.isdisjoint(win.tags) and win.time_us > _COMPETITIVE_SLOWDOWN * best.time_us
