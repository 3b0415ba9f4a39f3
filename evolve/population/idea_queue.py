"""An island's waiting work: ideas to implement, structural ideas to follow up, and failures to repair."""

import random
from collections import deque
from dataclasses import dataclass

from evolve.core.records import Idea, Plan
from evolve.core.roles import Role
from evolve.population.bandit import pick_idea
from evolve.population.idea_stats import IdeaStats, Trial
from evolve.population.members import Member
from evolve.population.playbook import STRUCTURAL_TAGS

_REPAIRS_KEPT = 8
_FOLLOW_UPS_KEPT = 8
_BETWEEN_FOLLOW_UPS = 2  # other ideas, so that they take a third of the attempts at most
_CLOSE_RIVAL = 1.1  # times the best kernel's time


@dataclass
class Branches:
    """The implementations of one idea that are still to be asked for."""

    idea: Idea
    parent: Member | None  # None for a user's idea, which goes first and to the best kernel
    left: int


class IdeaQueue:
    def __init__(self, island: str, idea_stats: IdeaStats, most_follow_ups: int) -> None:
        self.branches: list[Branches] = []
        self._island = island
        self._idea_stats = idea_stats
        self._most_follow_ups = most_follow_ups
        self._unproven: deque[Trial] = deque(maxlen=_FOLLOW_UPS_KEPT)
        self._since_follow_up = _BETWEEN_FOLLOW_UPS
        self._repairs: deque[Plan] = deque(maxlen=_REPAIRS_KEPT)

    def next_branch(self, rng: random.Random) -> Branches | None:
        """Every idea gets one implementation before any gets another."""
        waiting = [one for one in self.branches if one.parent is None] or self.branches
        most = max((one.left for one in waiting), default=0)
        level = {one.idea: one for one in waiting if one.left == most}
        return level[pick_idea(self._idea_stats, list(level), rng)] if level else None

    def next_follow_up(self, rng: random.Random) -> Trial | None:
        """A structural idea that has not paid in any branch. Each gets one before any gets another."""
        if self._since_follow_up < _BETWEEN_FOLLOW_UPS:
            return None
        waiting = [trial for trial in self._unproven if self._leads_its_idea(trial)]
        fewest = min((trial.follow_ups for trial in waiting), default=0)
        level = {trial.idea: trial for trial in waiting if trial.follow_ups == fewest}
        return level[pick_idea(self._idea_stats, list(level), rng)] if level else None

    def next_carry_over(self, best: Member) -> Idea | None:
        """An idea that won beside the best kernel's line. Attempts in flight together make many such."""
        own = (
            one
            for one in self._idea_stats.wins
            if one.plan.island == self._island and len(one.plan.parents) == 1
        )
        fresh = (one for one in own if not (one.repeated or _is_beaten_design(one, best)))
        winners = sorted(fresh, key=lambda one: -one.gain)
        held = self._idea_stats.ancestry(best.id).ideas if winners else []
        return next((one.idea for one in winners if one.idea not in held), None)

    def next_repair(self) -> Plan | None:
        return self._repairs[-1] if self._repairs else None

    def add_repair(self, draft: Plan) -> None:
        self._repairs.append(draft)

    def consider(self, trial: Trial) -> None:
        """Called as each attempt of a trial ends."""
        is_unproven = trial.best and not trial.won and trial.follow_ups < self._most_follow_ups
        if is_unproven and not STRUCTURAL_TAGS.isdisjoint(trial.tags) and trial not in self._unproven:
            self._unproven.append(trial)

    def started(self, plan: Plan) -> None:
        if plan.repairs:
            self._repairs = deque(
                (one for one in self._repairs if one.repairs != plan.repairs), _REPAIRS_KEPT
            )
        elif plan.follows:
            self._since_follow_up = 0
            self._unproven = deque(
                (one for one in self._unproven if one.plan.id != plan.follows), _FOLLOW_UPS_KEPT
            )
        elif plan.role is Role.IDEATE:
            # Any that are left were counted under other settings than those that they ran with.
            self.branches = [one for one in self.branches if one.parent is None]
        else:
            self._since_follow_up += 1
            if branches := next((one for one in self.branches if one.idea == plan.idea), None):
                branches.left -= 1
                self.branches = [one for one in self.branches if one.left]

    def _leads_its_idea(self, trial: Trial) -> bool:
        rivals = (one for one in self._idea_stats.latest_on[trial.base] if one.idea == trial.idea)
        return not (trial.won or trial.under_way) and not any(
            one.won or one.follow_ups > trial.follow_ups for one in rivals
        )


def _is_beaten_design(win: Trial, best: Member) -> bool:
    """Designs compete and do not add up: carried over, one would replace the better one."""
    return not STRUCTURAL_TAGS.isdisjoint(win.tags) and win.time_us > _CLOSE_RIVAL * best.time_us
