"""One island: decides which mutator goes next, on which parent and with which idea."""

import random
from collections import Counter, deque
from dataclasses import dataclass, replace

from evolve.config import IslandSettings, MutatorSettings
from evolve.population import playbook
from evolve.population.members import Member, Members
from evolve.population.selection import select
from evolve.records import Attempt, Backend, Idea, Plan

_GRACE_TUNES = 4  # a new structure gets this many settings before its rank decides
_GRACE_SLOWDOWN = 2  # unless it is this many times slower than the island's best
_TRANSLATION = Idea("Translate the reference into a first kernel.", ("translation",))
_REPAIRS_KEPT = 8


@dataclass(frozen=True)
class _Branch:
    """One implementation of an idea that is still to be asked for."""

    idea: Idea
    parent: Member


class Island:
    def __init__(
        self, settings: IslandSettings, mutators: dict[str, MutatorSettings], backend: Backend
    ) -> None:
        self.name = settings.name
        self.settings = settings
        self.mutators = mutators
        self.backend = backend
        self.members = Members(settings.size)
        self.attempts: Counter[str] = Counter()  # by mutator
        self.evaluations = 0
        self.latest_idea: Idea | None = None
        self.tuned_out: set[str] = set()  # structures with no setting left to try
        self._llm_attempts_ended = 0
        self._children: Counter[str] = Counter()  # by structure, those in flight too
        self._tunes: Counter[str] = Counter()
        self._ideas_used: Counter[Idea] = Counter()
        self._ideating: dict[str, Member] = {}  # by attempt
        self._branches: list[_Branch] = []
        self._repairs: deque[Plan] = deque(maxlen=_REPAIRS_KEPT)

    @property
    def has_ideas_waiting(self) -> bool:
        return bool(self._branches)

    def speaks(self, backend: Backend) -> bool:
        """An island that names its back end takes no seed or migrant of another."""
        return self.settings.backend in (None, backend) or backend == "torch"

    def plan(self, rng: random.Random, *, llm: bool, tune: bool) -> Plan | None:
        """A plan, still without its id, for the permitted mutator that is furthest behind its share."""
        if not self.members:
            return (self._plan_repair() or self._draft("translate", idea=_TRANSLATION)) if llm else None
        names = [name for name in self.mutators if (tune if name == "tune" else llm)]
        names.sort(key=lambda name: (self.attempts[name] / self.mutators[name].weight, name != "ideate"))
        if self._branches:  # waiting ideas go before a crossover, which uses none
            names.sort(key=lambda name: name == "crossover")
        return next(filter(None, (self._plan_with(name, rng) for name in names)), None)

    def tune_is_within_share(self) -> bool:
        """Tuning earns its turns as the LLM's attempts end, and so spends them on the newest kernels."""
        others = sum(one.weight for name, one in self.mutators.items() if name != "tune")
        if "tune" not in self.mutators or not others:
            return True
        rounds = self._llm_attempts_ended / others
        return self.attempts["tune"] < (rounds + 1) * self.mutators["tune"].weight

    def started(self, plan: Plan, parent: Member | None) -> None:
        self.attempts[plan.mutator] += 1
        if plan.idea and (plan.mutator != "tune" or self.attempts.keys() == {"tune"}):
            self.latest_idea = plan.idea
        if plan.repairs:
            others = (one for one in self._repairs if one.repairs != plan.repairs)
            self._repairs = deque(others, _REPAIRS_KEPT)
        if parent is None or plan.repairs:
            return
        if plan.mutator == "tune":
            self._tunes[parent.structure] += 1
        elif plan.mutator == "ideate":
            self._ideating[plan.id] = parent
        elif plan.idea:
            self._children[parent.structure] += 1
            self._ideas_used[plan.idea] += 1
            if branch := next((one for one in self._branches if one.idea == plan.idea), None):
                self._branches.remove(branch)

    def finished(self, plan: Plan, attempt: Attempt, *, mendable: bool) -> None:
        self._llm_attempts_ended += plan.mutator != "tune"
        parent = self._ideating.pop(plan.id, None)
        if parent and "ideate" in self.mutators:
            branches = [_Branch(idea, parent) for idea in attempt.ideas]
            self._branches += branches * self.mutators["ideate"].branches
        if mendable and plan.mutator not in ("ideate", "tune"):
            self._queue_repair(plan, attempt)

    def _queue_repair(self, plan: Plan, attempt: Attempt) -> None:
        """A rejected kernel is mended itself. A reply that gave none is tried again on its parent."""
        if "repair" in self.mutators and plan.repair_depth < self.mutators["repair"].tries:
            parents = [attempt.candidate] if attempt.candidate else plan.parents[:1]
            draft = self._draft("repair", *parents, idea=plan.idea)
            self._repairs.append(replace(draft, repairs=plan.id, repair_depth=plan.repair_depth + 1))

    def _plan_with(self, mutator: str, rng: random.Random) -> Plan | None:
        match mutator:
            case "tune":
                return self._plan_tune(rng)
            case "repair":
                return self._plan_repair()
            case "crossover":
                return self._plan_crossover(rng)
            case "ideate":
                has_enough = self._branches or self._ideating
                return None if has_enough else self._draft(mutator, self._parent(rng).id)
        if self._branches:
            branch = self._branches[0]
            tuned = (member for member in self.members if member.structure == branch.parent.structure)
            return self._draft(mutator, next(tuned, branch.parent).id, idea=branch.idea)
        return self._draft(mutator, self._parent(rng).id, idea=self._from_playbook(rng))

    def _plan_tune(self, rng: random.Random) -> Plan | None:
        leaders = self.members.leaders()
        tunable = [one for one in leaders if one.candidate.tunable and one.structure not in self.tuned_out]
        if not tunable:
            return None
        limit = _GRACE_SLOWDOWN * leaders[0].time_us
        new = (one for one in tunable if self._tunes[one.structure] < _GRACE_TUNES and one.time_us <= limit)
        parent = next(new, None) or select(
            self.settings.selection, tunable, lambda one: self._tunes[one.structure], rng
        )
        mates = [one.id for one in self.members if one.structure == parent.structure and one is not parent]
        return self._draft("tune", parent.id, *rng.sample(mates, min(1, len(mates))))

    def _plan_repair(self) -> Plan | None:
        return self._repairs[-1] if self._repairs else None

    def _plan_crossover(self, rng: random.Random) -> Plan | None:
        parent = self._parent(rng)
        # A seed has no idea to give.
        mates = [one for one in self.members.leaders() if one is not parent and one.tags]
        if not mates or not parent.tags:
            return None
        mate = select(self.settings.selection, mates, lambda _: 0, rng)
        idea = Idea(
            f"Combine the strengths of {parent.id} and {mate.id}.",
            tuple(dict.fromkeys(parent.tags + mate.tags))[:4],
        )
        return self._draft("crossover", parent.id, mate.id, idea=idea)

    def _parent(self, rng: random.Random) -> Member:
        return select(
            self.settings.selection, self.members.leaders(), lambda one: self._children[one.structure], rng
        )

    def _from_playbook(self, rng: random.Random) -> Idea:
        """The least used idea, among those that suit the island's tags if any do."""
        ideas = playbook.ideas_for(self.backend)
        suited = [idea for idea in ideas if set(idea.tags) & set(self.settings.tags)] or ideas
        return min(rng.sample(suited, len(suited)), key=self._ideas_used.__getitem__)

    def _draft(self, mutator: str, *parents: str, idea: Idea | None = None) -> Plan:
        return Plan("", self.name, mutator, parents, idea)
