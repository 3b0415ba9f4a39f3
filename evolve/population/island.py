"""One island: decides which mutator goes next, on which parent and with which idea.

It begins with a few designs, and then works on the most promising. After a stall it searches widely.
"""

import random
from collections.abc import Collection, Sequence
from dataclasses import replace

from evolve.backends import is_usable_on_island
from evolve.config import IslandSettings, MutatorSettings, needs_llm
from evolve.core.floors import NEAR_FLOOR
from evolve.core.outcomes import Outcome
from evolve.core.records import Attempt, Idea, Plan
from evolve.core.roles import TRANSLATE, Role, role_of
from evolve.population.designs import Designs
from evolve.population.ideas import briefs, playbook
from evolve.population.ideas.idea_queue import Branches, IdeaQueue
from evolve.population.ideas.idea_stats import IdeaStats
from evolve.population.ideas.own_ideas import OwnIdeas
from evolve.population.members import Member, Members
from evolve.population.round_robin import WeightedRoundRobin
from evolve.population.selection import ParentPicker, Selector
from evolve.population.strategies import STRATEGIES, IslandActivity
from evolve.population.tuning_quota import TuningQuota
from evolve.population.turn_picker import TurnPicker
from evolve.population.turns import Conversations

_NO_RESULT = (Outcome.BUILT, Outcome.SKIPPED)


class Island:
    """A group of kernels that evolves by its own strategy, tags and mutators."""

    def __init__(
        self,
        settings: IslandSettings,
        mutators: dict[str, MutatorSettings],
        backends: Sequence[str],
        idea_stats: IdeaStats,
        designs: Designs,
        select: Selector,
        *,
        has_ranges: bool,
        is_isolated: bool,
    ) -> None:
        self.name = settings.name
        self.settings = settings
        self.mutators = mutators
        self.backends = tuple(backends)  # the languages that it asks for, the default first
        self.tags = settings.tags
        self._is_evolving = settings.strategy == "evolve"
        prompting = {
            name: mutator
            for name, mutator in mutators.items()
            if needs_llm(name, mutator) and (self._is_evolving or role_of(name) is not Role.REFINE)
        }
        self._by_role = {role_of(name): (name, mutator) for name, mutator in prompting.items()}
        self.members = Members(settings.size)
        self.idea_queue = IdeaQueue(
            self.name if is_isolated else None, idea_stats, designs, settings.follow_ups
        )
        self.conversations = Conversations(self.name, self._by_role)
        self.strategy = STRATEGIES[settings.strategy](self.members, ideates=Role.IDEATE in self._by_role)
        self.parents = ParentPicker(self.members, designs, idea_stats, select)
        self.turns = TurnPicker(self.conversations, self.members, self.parents, idea_stats, designs.diagnosed)
        self.tuning_quota = TuningQuota(self.name, mutators, self.members, select)
        self.evaluations = 0
        self.stall = 0  # ideas implemented since the last progress
        self.latest_idea: Idea | None = None
        self._idea_stats = idea_stats
        self._designs = designs
        self._designs_requested = 0
        self._round_robin = WeightedRoundRobin({name: mutator.weight for name, mutator in prompting.items()})
        self._own_ideas = OwnIdeas(playbook.ideas_for(self.backends[0], has_ranges=has_ranges), idea_stats)

    @property
    def is_near_floor(self) -> bool:
        """Whether its elite takes about the least time that the work allows."""
        return self.members.elite is not None and self.members.elite.floor_share >= NEAR_FLOOR

    @property
    def is_stalled(self) -> bool:
        """Whether it has stopped gaining, or has nothing left to gain."""
        return self.stall >= self.settings.patience or self.is_near_floor

    @property
    def is_busy(self) -> bool:
        """Whether an attempt is in flight, other than those that wait for `tell`."""
        return any(not turn.is_external for turn in self.conversations.in_flight.values())

    def settings_of(self, role: Role) -> MutatorSettings:
        """Return the settings of its mutator in a role, or the defaults if it has none."""
        return self._by_role[role][1] if role in self._by_role else MutatorSettings()

    def accepts(self, backend: str) -> bool:
        """Return whether it takes a seed or a migrant in that language."""
        return is_usable_on_island(backend, self.settings.backend)

    def admit(self, member: Member) -> None:
        """Offer a timed kernel to the island. A new elite ends a stall, and outdates the waiting ideas."""
        elite = self.members.elite
        self.members.admit(member)
        if self.members.elite is not elite:
            self.stall = 0
            if self._is_evolving and not (elite and elite.structure == member.structure):
                self.idea_queue.drop_proposed_ideas()

    def plan(
        self, rng: random.Random, *, external: bool = False, other_llms: Collection[str] = ()
    ) -> Plan | None:
        """Return a plan for a prompt, still without its id, for the mutator furthest behind its share.

        `external` is for a prompt of `ask`. An LLM never waits for those, since they may never be answered.
        The conversations of `other_llms` are left for them.
        """
        repair = self.turns.repair(other_llms, is_greedy=self._is_evolving and not self.is_stalled)
        if not self.members:
            return repair or self._draft(TRANSLATE, idea=self.design_brief())
        if self._is_opening():
            return self._plan_design()
        in_flight = [
            turn.plan for turn in self.conversations.in_flight.values() if external or not turn.is_external
        ]
        activity = IslandActivity(bool(in_flight), bool(self.idea_queue.branches), repair is not None)
        names = [name for name in self._round_robin.order() if self.strategy.permits(role_of(name), activity)]
        if not external and self._awaits_first_design(in_flight):
            return repair
        if activity.ideas_wait or any(plan.role is Role.IDEATE for plan in in_flight):
            names = [name for name in names if role_of(name) is not Role.IDEATE]  # no more are needed yet
        if activity.ideas_wait:  # they go before a crossover, which uses none
            names.sort(key=lambda name: role_of(name) is Role.CROSSOVER)
        for name in names:
            match role_of(name):
                case Role.REPAIR:
                    plan = repair
                case Role.REFINE:
                    plan = self.turns.refinement(other_llms, waits_for_diagnosis=not external)
                case Role.CROSSOVER:
                    plan = self._plan_crossover(name, rng)
                case Role.IDEATE:
                    plan = self._draft(name, self._parent(rng).id)
                case _:
                    plan = self._plan_change(name, rng)
            if plan:
                return plan
        return None

    def next_idea(self, rng: random.Random) -> Idea:
        """Return the next queued idea, or else one from the playbook."""
        branch = self.idea_queue.next_branch(rng)
        return branch.idea if branch else self._own_ideas.from_playbook(self._preferred_tags(), rng)

    def design_brief(self) -> Idea:
        """Return what to ask of its next new design."""
        number = self._designs_requested if self.settings.backend else self._designs.requested
        return briefs.new_design(number, self.backends, self._own_ideas.applicable(self.tags))

    def started(self, plan: Plan, parent: Member | None) -> None:
        """Record that an attempt has begun."""
        if plan.idea and (
            plan.role is not Role.TUNE or self.latest_idea is None or not self.parents.children
        ):
            self.latest_idea = plan.idea
        if plan.added:
            return
        if plan.mutator in self.tuning_quota:
            self.tuning_quota.started(plan, parent)
            return
        self.conversations.started(plan)
        if not plan.on_draft:  # `tell` hands that turn out at once, whatever the shares
            self._round_robin.advance(plan.mutator)
        self.idea_queue.started(plan)
        if plan.is_new_design and not plan.earlier:
            self._designs_requested += 1
            self._designs.requested += 1
        if parent and plan.idea and not (plan.repairs or plan.on_draft):
            self.parents.started(plan, parent)
            self.strategy.started(parent)
            self._own_ideas.started(plan.idea)

    def finished(self, plan: Plan, attempt: Attempt, parent: Member | None) -> None:
        """Record an attempt's end, and queue the ideas, turn or follow-up that it leads to."""
        if attempt.ideas and (plan.added or (parent and Role.IDEATE in self._by_role)):
            count = self.settings_of(Role.IDEATE).branches
            self.idea_queue.branches += [Branches(idea, parent, count) for idea in attempt.ideas]
        is_prompted = plan.id in self.conversations.in_flight
        if plan.role is Role.IDEATE or not (is_prompted or plan.added):
            self.conversations.in_flight.pop(plan.id, None)
            return
        self.conversations.finished(plan, attempt)
        if trial := self._idea_stats.trial_of(plan.id):
            self.idea_queue.consider(trial)
        if is_prompted and attempt.candidate:
            self.tuning_quota.earn()
        if trial and trial.won and trial.best and self._designs.of(trial.best).id == self.parents.focus:
            self.stall = 0
        elif is_prompted and not plan.repairs and attempt.outcome not in (Outcome.IMPROVED, *_NO_RESULT):
            self.stall += 1
        if self.is_stalled:
            self.parents.focus = None

    def _is_opening(self) -> bool:
        """Return whether it should still ask for new designs first. A user's idea goes even before those."""
        is_due = self._is_evolving and self._designs_requested < self.settings.designs
        return is_due and Role.REWRITE in self._by_role and not self.idea_queue.branches

    def _awaits_first_design(self, in_flight: list[Plan]) -> bool:
        """Return whether the best kernel is still a seed, which the opening designs may soon outclass."""
        is_opening = self._is_evolving and self._designs_requested <= self.settings.designs
        is_seed = self._designs.of(self.members.best.id).first.plan.role is Role.SEED
        return (
            is_opening
            and is_seed
            and not self.idea_queue.branches
            and any(plan.is_new_design for plan in in_flight)
        )

    def _plan_design(self) -> Plan:
        return self._draft(self._by_role[Role.REWRITE][0], self.members.best.id, idea=self.design_brief())

    def _plan_change(self, mutator: str, rng: random.Random) -> Plan | None:
        """Return a plan that implements an idea. Beside `edit`, `rewrite` is only for new designs."""
        if self._is_evolving and role_of(mutator) is Role.REWRITE and Role.EDIT in self._by_role:
            return self._plan_design() if self.is_stalled else None
        branch = self.idea_queue.next_branch(rng)
        if branch and branch.parent is None:
            plan = self._draft(mutator, self._parent(rng, self.members.best).id, idea=branch.idea)
            return replace(plan, keeps_idea=True)
        if self._is_evolving:
            if self.is_stalled and (trial := self.idea_queue.next_follow_up(rng)) and trial.best:
                plan = self._draft(mutator, trial.best, idea=briefs.follow_up(trial.idea))
                return replace(plan, follows=trial.plan.id)
            if idea := self.idea_queue.next_carry_over(leader := self.parents.leader()):
                return self._draft(mutator, leader.id, idea=idea)
        if branch and branch.parent:
            return self._draft(
                mutator, self._parent(rng, self._successor(branch.parent)).id, idea=branch.idea
            )
        parent, tags = self._parent(rng), self._preferred_tags()
        if Role.IDEATE in self._by_role:  # the model may have ideas, so the choice is left to it
            in_flight = [turn.plan.idea for turn in self.conversations.in_flight.values()]
            brief = self._own_ideas.brief_for(parent.structure, tags, in_flight, rng)
            return self._draft(mutator, parent.id, idea=brief)
        return self._draft(mutator, parent.id, idea=self._own_ideas.from_playbook(tags, rng))

    def _successor(self, parent: Member) -> Member:
        """Return the kernel that now stands in for the parent that an idea was made for.

        That is its fastest setting, or under `evolve` the best kernel, if that descends from it.
        """
        leader = self.parents.leader()
        if self._is_evolving and parent.structure in self._idea_stats.ancestry(leader.id).structures:
            return leader
        return self.members.fastest_setting(parent.structure) or parent

    def _plan_crossover(self, mutator: str, rng: random.Random) -> Plan | None:
        parent = self._parent(rng)
        if not (mate := self.parents.mate_for(parent, rng, is_wide=self.is_stalled)):
            return None
        tags = tuple(dict.fromkeys(parent.tags + mate.tags))[:4]
        idea = Idea(f"Combine the strengths of {parent.id} and {mate.id}.", tags)
        return self._draft(mutator, parent.id, mate.id, idea=idea)

    def _parent(self, rng: random.Random, proposed: Member | None = None) -> Member:
        return self.strategy.parent(proposed) or self.parents.pick(rng, is_wide=self.is_stalled)

    def _preferred_tags(self) -> tuple[str, ...]:
        return () if self.is_stalled else self.tags

    def _draft(self, mutator: str, *parents: str, idea: Idea | None = None) -> Plan:
        return Plan("", self.name, mutator, parents, idea)
