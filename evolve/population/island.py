"""One island: decides which mutator goes next, on which parent and with which idea."""

import random
from collections import Counter
from dataclasses import replace

from evolve.backends import is_usable_on_island
from evolve.config import IslandSettings, MutatorSettings, needs_llm
from evolve.core.outcomes import Outcome
from evolve.core.records import Attempt, Idea, Plan
from evolve.core.roles import TRANSLATE, Role, role_of
from evolve.population import playbook
from evolve.population.bandit import draw_tags
from evolve.population.idea_queue import Branches, IdeaQueue
from evolve.population.idea_stats import IdeaStats, Trial
from evolve.population.members import Member, Members
from evolve.population.round_robin import WeightedRoundRobin
from evolve.population.selection import Selector
from evolve.population.strategies import STRATEGIES, IslandActivity
from evolve.population.tuning_quota import TuningQuota

_TRANSLATION = Idea("Translate the reference into a first kernel.", ("translation",))
# After this speed-up a kernel has other bottlenecks than the one that ideas were last asked for.
_GAIN_FOR_NEW_IDEAS = 1.5
_FOLLOW_UP = "The kernel holds a first form of this idea, which is not faster yet. Remove its bottleneck: "


class Island:
    """A group of kernels that evolves by its own strategy, tags and mutators."""

    def __init__(
        self,
        settings: IslandSettings,
        mutators: dict[str, MutatorSettings],
        backend: str,
        idea_stats: IdeaStats,
        select: Selector,
        *,
        has_ranges: bool = False,
    ) -> None:
        self.name = settings.name
        self.settings = settings
        self.mutators = mutators
        self._by_role = {role_of(name): name for name in mutators if needs_llm(name, mutators[name])}
        self.backend = backend
        self.tags = settings.tags
        self.members = Members(settings.size)
        self.idea_queue = IdeaQueue(self.name, idea_stats, settings.follow_ups)
        self.strategy = STRATEGIES[settings.strategy](self.members, ideates=Role.IDEATE in self._by_role)
        self.tuning_quota = TuningQuota(self.name, mutators, self.members, select)
        self.evaluations = 0
        self.stall = 0  # ideas implemented since the elite last changed
        self.latest_idea: Idea | None = None
        self._idea_stats = idea_stats
        self._ideated_us = 0.0  # the best kernel's time when ideas were last asked for
        self._select = select
        prompting = {name: mutator.weight for name, mutator in mutators.items() if needs_llm(name, mutator)}
        self._round_robin = WeightedRoundRobin(
            dict(sorted(prompting.items(), key=lambda item: role_of(item[0]) is not Role.IDEATE))
        )
        self._children: Counter[str] = Counter()  # by structure, those in flight too
        self._ideas = playbook.ideas_for(backend, has_ranges=has_ranges)
        self._playbook_uses = {idea.text: 0 for idea in self._ideas}  # by the idea's text
        self._in_flight: dict[str, Plan] = {}  # attempts with a prompt
        self._external: set[str] = set()  # those of them that `ask` wrote

    @property
    def is_stalled(self) -> bool:
        return self.stall >= self.settings.patience

    @property
    def is_busy(self) -> bool:
        """Whether an attempt is in flight, other than those that wait for `tell`."""
        return len(self._in_flight) > len(self._external)

    def settings_of(self, role: Role) -> MutatorSettings:
        """Return the settings of its mutator in a role, or the defaults if it has none."""
        return self.mutators[self._by_role[role]] if role in self._by_role else MutatorSettings()

    def accepts(self, backend: str) -> bool:
        """Return whether it takes a seed or a migrant in that language."""
        return is_usable_on_island(backend, self.settings.backend)

    def admit(self, member: Member) -> None:
        """Offer a timed kernel to the island. A new elite ends a stall."""
        elite = self.members.elite
        self.members.admit(member)
        if self.members.elite is not elite:
            self.stall = 0

    def plan(self, rng: random.Random, *, external: bool = False) -> Plan | None:
        """Return a plan for a prompt, still without its id, for the mutator furthest behind its share.

        `external` is for a prompt of `ask`. An LLM never waits for those, since they may never be answered.
        """
        if not self.members:
            return self.idea_queue.next_repair() or self._draft(TRANSLATE, idea=_TRANSLATION)
        in_flight = [plan for plan in self._in_flight.values() if external or plan.id not in self._external]
        activity = IslandActivity(
            bool(in_flight), bool(self.idea_queue.branches), self.idea_queue.next_repair() is not None
        )
        names = [name for name in self._round_robin.order() if self.strategy.permits(role_of(name), activity)]
        if activity.ideas_wait or any(plan.role is Role.IDEATE for plan in in_flight):
            names = [name for name in names if role_of(name) is not Role.IDEATE]  # no more are needed yet
        if activity.ideas_wait:  # they go before a crossover, which uses none
            names.sort(key=lambda name: role_of(name) is Role.CROSSOVER)
        elif self.is_stalled or _GAIN_FOR_NEW_IDEAS * self.members.best.time_us < self._ideated_us:
            # The last ideas have failed, or were for a much slower kernel, so new ones come first.
            names.sort(key=lambda name: role_of(name) is not Role.IDEATE)
        return next(filter(None, (self._plan_with(name, rng) for name in names)), None)

    def next_idea(self, rng: random.Random) -> Idea:
        """Return the next queued idea, or else one from the playbook."""
        branch = self.idea_queue.next_branch(rng)
        return branch.idea if branch else self._from_playbook(rng)

    def started(self, plan: Plan, parent: Member | None) -> None:
        """Record that an attempt has begun."""
        if plan.idea and (plan.role is not Role.TUNE or self.latest_idea is None or not self._children):
            self.latest_idea = plan.idea
        if plan.added:
            return
        if plan.mutator in self.tuning_quota:
            self.tuning_quota.started(plan, parent)
        else:
            self._in_flight[plan.id] = plan
            self._round_robin.advance(plan.mutator)
            self.idea_queue.started(plan)
            if plan.role is Role.IDEATE and self.members:
                self._ideated_us = self.members.best.time_us
            if parent and plan.idea and not plan.repairs:
                self._children[parent.structure] += 1
                self.strategy.started(parent)
                if plan.idea.text in self._playbook_uses:
                    self._playbook_uses[plan.idea.text] += 1

    def mark_external(self, attempt: str) -> None:
        """Record that an attempt's prompt came from `ask`, and waits for `tell`."""
        self._external.add(attempt)

    def finished(self, plan: Plan, attempt: Attempt, parent: Member | None, *, repairable: bool) -> None:
        """Record an attempt's end, and queue the ideas, repair or follow-up that it leads to."""
        if attempt.ideas and (plan.added or (parent and Role.IDEATE in self._by_role)):
            count = self.settings_of(Role.IDEATE).branches
            self.idea_queue.branches += [Branches(idea, parent, count) for idea in attempt.ideas]
        prompted = self._in_flight.pop(plan.id, None)
        self._external.discard(plan.id)
        if prompted:
            self.tuning_quota.earn()
        if plan.role is Role.IDEATE or not (prompted or plan.added):
            return
        if prompted and not plan.repairs and attempt.outcome is not Outcome.IMPROVED:
            self.stall += 1
        if repairable:
            self._queue_repair(plan, attempt)
        if trial := self._idea_stats.trial_of(plan.id):
            self.idea_queue.consider(trial)

    def _queue_repair(self, plan: Plan, attempt: Attempt) -> None:
        """Queue a repair: of the rejected kernel, or of its parent if the reply gave no kernel."""
        if Role.REPAIR in self._by_role and plan.repair_depth < self.settings_of(Role.REPAIR).tries:
            parents = [attempt.candidate] if attempt.candidate else plan.parents[:1]
            draft = self._draft(self._by_role[Role.REPAIR], *parents, idea=plan.idea)
            self.idea_queue.add_repair(replace(draft, repairs=plan.id, repair_depth=plan.repair_depth + 1))

    def _plan_with(self, mutator: str, rng: random.Random) -> Plan | None:
        match role := role_of(mutator):
            case Role.REPAIR:
                return self.idea_queue.next_repair()
            case Role.CROSSOVER:
                return self._plan_crossover(mutator, rng)
            case Role.IDEATE:
                return self._draft(mutator, self._parent(rng).id)
        branch = self.idea_queue.next_branch(rng)
        if branch and branch.parent is None:
            return self._draft(mutator, self._parent(rng, self.members.best).id, idea=branch.idea)
        if self.settings.strategy == "evolve" and (
            role is not Role.REWRITE or Role.EDIT not in self._by_role
        ):
            if trial := self.idea_queue.next_follow_up(rng):
                return self._plan_follow_up(mutator, trial)
            if idea := self.idea_queue.next_carry_over(self.members.best):
                return self._draft(mutator, self.members.best.id, idea=idea)
        if branch and branch.parent:
            return self._draft(
                mutator, self._parent(rng, self._successor(branch.parent, branch.idea)).id, idea=branch.idea
            )
        return self._draft(mutator, self._parent(rng).id, idea=self._from_playbook(rng))

    def _successor(self, parent: Member, idea: Idea) -> Member:
        """Return the kernel that now stands in for the parent that an idea was made for.

        That is its fastest setting, or under `evolve` the best kernel, if that descends from it.
        """
        if self.settings.strategy == "evolve":
            ancestry = self._idea_stats.ancestry(self.members.best.id)
            if parent.structure in ancestry.structures and idea not in ancestry.ideas:
                return self.members.best
        return next((member for member in self.members if member.structure == parent.structure), parent)

    def _plan_follow_up(self, mutator: str, trial: Trial) -> Plan:
        assert trial.best
        idea = Idea(_FOLLOW_UP + trial.idea.text, trial.idea.tags)
        return replace(self._draft(mutator, trial.best, idea=idea), follows=trial.plan.id)

    def _plan_crossover(self, mutator: str, rng: random.Random) -> Plan | None:
        parent = self._parent(rng)
        # A seed has no idea to give.
        mates = [
            member
            for member in self.members.leaders()
            if member.structure != parent.structure and member.tags
        ]
        if not mates or not parent.tags:
            return None
        mate = self._select(mates, lambda _: 0, rng)
        idea = Idea(
            f"Combine the strengths of {parent.id} and {mate.id}.",
            tuple(dict.fromkeys(parent.tags + mate.tags))[:4],
        )
        return self._draft(mutator, parent.id, mate.id, idea=idea)

    def _parent(self, rng: random.Random, proposed: Member | None = None) -> Member:
        return self.strategy.parent(proposed) or self._select(
            self.members.leaders(), lambda member: self._children[member.structure], rng
        )

    def _from_playbook(self, rng: random.Random) -> Idea:
        """Return the least used idea of the tag with the best draw. A stalled island draws from all tags."""
        ideas = self._ideas
        known = [tag for idea in ideas for tag in idea.tags]
        own = [] if self.is_stalled else [tag for tag in self.tags if tag in known]
        tag = next(iter(draw_tags(self._idea_stats, own or known, rng)))
        suited = [idea for idea in ideas if tag in idea.tags]
        return min(rng.sample(suited, len(suited)), key=lambda idea: self._playbook_uses[idea.text])

    def _draft(self, mutator: str, *parents: str, idea: Idea | None = None) -> Plan:
        return Plan("", self.name, mutator, parents, idea)
