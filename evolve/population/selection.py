"""Picks a parent, with DEAP's selectors."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from evolve.population.members import Member
from evolve.rng import deap_tools

_TOURNAMENT_SIZE = 3


class _Fitness(NamedTuple):
    values: tuple[float]  # greater is better, and above 0: DEAP's roulette knows no other kind


class _Entrant(NamedTuple):
    member: Member
    fitness: _Fitness


def select(
    method: str, ranked: Sequence[Member], children: Callable[[Member], int], rng: random.Random
) -> Member:
    """`ranked` is fastest first. Under `rank`, a member that has had many children gives others a turn."""
    entrants = [
        _Entrant(member, _Fitness((rank**-2 / (1 + children(member) if method == "rank" else 1),)))
        for rank, member in enumerate(ranked, 1)
    ]
    with deap_tools(rng) as tools:
        if method == "tournament":
            chosen = tools.selTournament(entrants, 1, _TOURNAMENT_SIZE)
        else:
            chosen = {"rank": tools.selRoulette, "best": tools.selBest, "random": tools.selRandom}[method](
                entrants, 1
            )
    # Rounding can leave the roulette's pointer past the last entrant.
    return (chosen or entrants)[0].member
