"""Picks a parent, with one of DEAP's selectors or a user's."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evolve.config import is_plug_in
from evolve.core.errors import UsageError
from evolve.population.members import Member
from evolve.utils.plugins import Plugins, blamed_on
from evolve.utils.rng import deap_tools

_TOURNAMENT_SIZE = 3
_EPSILON = math.log(1.03)  # times this close count as equal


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
        self, ranked: Sequence[Member], children: Callable[[Member], int], rng: random.Random
    ) -> Member:
        """Return one of `ranked`, which is fastest first. Under `rank`, having children lowers its chance."""
        if ranked[0].times_us and rng.random() < self._lexicase:
            return _by_lexicase(ranked, rng)
        if is_plug_in(self._method):
            return self._by_plug_in(ranked, children, rng)
        individuals = [
            _Individual(
                member, _Fitness((rank**-2 / (1 + children(member) if self._method == "rank" else 1),))
            )
            for rank, member in enumerate(ranked, 1)
        ]
        with deap_tools(rng) as tools:
            if self._method == "tournament":
                chosen = tools.selTournament(individuals, 1, _TOURNAMENT_SIZE)
            else:
                selectors = {"rank": tools.selRoulette, "best": tools.selBest, "random": tools.selRandom}
                chosen = selectors[self._method](individuals, 1)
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
