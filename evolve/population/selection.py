"""Picks parents: greedily, with one of DEAP's selectors, or with a user's."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evolve.config import is_plug_in
from evolve.core.errors import UsageError
from evolve.core.records import Plan
from evolve.population.designs import Designs
from evolve.population.ideas.idea_stats import IdeaStats
from evolve.population.members import Member, Members
from evolve.utils.plugins import Plugins, blamed_on
from evolve.utils.rng import deap_tools

_TOURNAMENT_SIZE = 3
_EPSILON = math.log(1.03)  # times this close count as equal
_OPTIMISM = 0.25  # the share of its time above the floor that an untouched kernel is hoped to lose
_MATE_SLOWDOWN = 1.1  # until a stall, a mate takes at most this many times its partner's time


@dataclass(frozen=True)
class SelectorEntry:
    """What a user's selector sees of a kernel."""

    id: str
    time_us: float
    tags: tuple[str, ...]
    children: int


class _Fitness(NamedTuple):
    """A fitness, as DEAP's selectors read it."""

    values: tuple[float, ...]  # greater is better; DEAP's roulette also needs them above 0
    weights: tuple[float, ...] = (1,)


class _Individual(NamedTuple):
    """A member, as DEAP's selectors take it."""

    member: Member
    fitness: _Fitness


class Selector:
    """Picks parents by an island's `selection` and `lexicase` settings."""

    def __init__(self, method: str, lexicase: float, plugins: Plugins) -> None:
        self._method = method
        self._lexicase = lexicase
        self._plugins = plugins

    def __call__(
        self,
        ranked: Sequence[Member],
        children: Callable[[Member], int],
        rng: random.Random,
        favourite: Callable[[], Member] | None = None,
    ) -> Member:
        """Return one of `ranked`, which is fastest first. Under `rank`, having children lowers its chance.

        `greedy` takes the `favourite`, and with none it is `rank`.
        """
        if ranked[0].times_us and rng.random() < self._lexicase:
            return _by_lexicase(ranked, rng)
        if is_plug_in(self._method):
            return self._by_plug_in(ranked, children, rng)
        if self._method == "greedy" and favourite:
            return favourite()
        method = "rank" if self._method == "greedy" else self._method
        individuals = [
            _Individual(member, _Fitness((rank**-2 / (1 + children(member) if method == "rank" else 1),)))
            for rank, member in enumerate(ranked, 1)
        ]
        with deap_tools(rng) as tools:
            if method == "tournament":
                chosen = tools.selTournament(individuals, 1, _TOURNAMENT_SIZE)
            else:
                selectors = {"rank": tools.selRoulette, "best": tools.selBest, "random": tools.selRandom}
                chosen = selectors[method](individuals, 1)
        # Rounding can leave the roulette's pointer past the last individual.
        return (chosen or individuals)[0].member

    def _by_plug_in(
        self, ranked: Sequence[Member], children: Callable[[Member], int], rng: random.Random
    ) -> Member:
        entries = [
            SelectorEntry(member.id, member.time_us, member.tags, children(member)) for member in ranked
        ]
        function = self._plugins.load(self._method)
        with blamed_on(self._method):
            chosen = function(list(entries), rng)
        if chosen not in entries:
            raise UsageError(
                f"the plug-in {self._method} must return one of the kernels that it is given, "
                f"not {chosen!r:.60}"
            )
        return ranked[entries.index(chosen)]


class ParentPicker:
    """Picks the parents of an island's prompts."""

    def __init__(self, members: Members, designs: Designs, idea_stats: IdeaStats, select: Selector) -> None:
        self.focus: str | None = None  # the design that a restart has turned the island to
        self.children = Counter[str]()  # by structure, those in flight too
        self._members = members
        self._designs = designs
        self._idea_stats = idea_stats
        self._select = select
        self._crossed: set[frozenset[str]] = set()  # pairs of structures

    def leader(self) -> Member:
        """Return the kernel to beat: the island's best, or after a restart that of the design in focus."""
        return self._best_of_each_design().get(self.focus or "", self._members.best)

    def hoped_us(self, member: Member) -> float:
        """Return the time that further work may bring a kernel to. Only a design's best has a bonus."""
        design = self._designs.of(member.id)
        is_best = design.best is None or design.best.structure == member.structure
        return (
            optimistic_us(member, design.trial_count)
            if is_best or member is self._members.elite
            else member.time_us
        )

    def pick(self, rng: random.Random, *, is_wide: bool) -> Member:
        """Return a parent. The greedy choice is the best kernel of the most promising design."""
        if self.focus:
            return self.leader()

        def favourite() -> Member:
            return min(self._best_of_each_design().values(), key=self.hoped_us)

        return self._select(self._members.leaders(), self._children_of, rng, None if is_wide else favourite)

    def mate_for(self, parent: Member, rng: random.Random, *, is_wide: bool) -> Member | None:
        """Return a kernel with something to give a parent: another design, or a win that it lacks."""
        mates = [
            member
            for member in self._members.leaders()
            if member.tags  # a seed has no idea to give
            and (is_wide or member.time_us <= _MATE_SLOWDOWN * parent.time_us)
            and (member.design != parent.design or self._idea_stats.has_won(member.structure))
            and frozenset((parent.structure, member.structure)) not in self._crossed
        ]
        ancestors = self._idea_stats.ancestry(parent.id).structures if mates else set()
        mates = [member for member in mates if member.structure not in ancestors]
        return self._select(mates, lambda _: 0, rng, lambda: mates[0]) if mates and parent.tags else None

    def started(self, plan: Plan, parent: Member) -> None:
        """Record that an idea's implementation has begun."""
        self.children[parent.structure] += 1
        if len(plan.parents) > 1:
            self._crossed.add(frozenset(map(self._idea_stats.structure_of, plan.parents)))

    def _children_of(self, member: Member) -> int:
        return self.children[member.structure]

    def _best_of_each_design(self) -> dict[str, Member]:
        """Return each design's fastest member. The elite stands for its own, since it can win."""
        best = self._members.best
        return {member.design: member for member in reversed([*self._members])} | {best.design: best}


def optimistic_us(member: Member, tries: int) -> float:
    """Return the time that a kernel is hoped to reach. The hope shrinks with each try."""
    return member.time_us * (1 - _OPTIMISM * (1 - member.floor_share) / (1 + tries))


def _by_lexicase(members: Sequence[Member], rng: random.Random) -> Member:
    """Pick by epsilon-lexicase: go through the shapes in random order, and keep about the fastest at each."""
    individuals = [
        _Individual(
            member, _Fitness(tuple(-math.log(us) for us in member.times_us), (1,) * len(member.times_us))
        )
        for member in members
    ]
    with deap_tools(rng) as tools:
        chosen: list[_Individual] = tools.selEpsilonLexicase(individuals, 1, _EPSILON)
    return chosen[0].member
