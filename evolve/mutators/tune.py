"""Searches a kernel's knobs with DEAP's operators, and never repeats a setting."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator

from evolve.mutators.knobs import Knobs, Setting
from evolve.records import Idea
from evolve.rng import deap_tools

_BRED_TRIES = 40


class Tuner:
    def __init__(self, is_known: Callable[[str], bool]) -> None:
        self._is_known = is_known
        self._taken: dict[str, set[Setting]] = defaultdict(set)  # by structure; saves asking twice

    def propose(self, parent: str, mate: str | None, rng: random.Random) -> tuple[str, Idea] | None:
        """New source, and what changed in it. None once every setting has been tried."""
        knobs = Knobs(parent)
        taken = self._taken[knobs.structure]
        bred = (_breed(knobs, Knobs(mate or parent), rng) for _ in range(_BRED_TRIES))
        for setting in itertools.chain(bred, _every_setting(knobs, rng)):
            if setting not in taken:
                taken.add(setting)
                if not self._is_known(source := knobs.set_to(setting)):
                    return source, Idea(knobs.describe(setting), ("tuning",))
        return None


def _breed(parent: Knobs, mate: Knobs, rng: random.Random) -> Setting:
    """Genes are positions in the lists of choices, so a mutation can step to a neighbouring value."""
    genes, other = _genes(parent, rng), _genes(mate, rng)
    last = [len(knob.choices) - 1 for knob in parent.knobs]
    reach = rng.choice([1, 1, 2, max(last)])
    with deap_tools(rng) as tools:
        tools.cxUniform(genes, other, 0.3)
        low = [max(0, gene - reach) for gene in genes]
        high = [min(top, gene + reach) for gene, top in zip(genes, last, strict=True)]
        tools.mutUniformInt(genes, low, high, min(1, 1.5 / len(genes)))
    return tuple(knob.choices[gene] for knob, gene in zip(parent.knobs, genes, strict=True))


def _genes(knobs: Knobs, rng: random.Random) -> list[int]:
    return [
        knob.choices.index(knob.value) if knob.value in knob.choices else rng.randrange(len(knob.choices))
        for knob in knobs.knobs
    ]


def _every_setting(knobs: Knobs, rng: random.Random) -> Iterator[Setting]:
    yield from itertools.product(*(rng.sample(knob.choices, len(knob.choices)) for knob in knobs.knobs))
