"""Searches a kernel's knobs. DEAP breeds settings from the fastest, and a surrogate picks one to time."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence

from evolve.core.knobs import Knobs, Setting
from evolve.core.records import Idea
from evolve.mutators.tuning.surrogate import Genes, most_promising
from evolve.utils.rng import deap_tools

_BREEDERS = 4
_BROOD = 96
_REMEMBERED = 32  # the surrogate sees this many of the fastest settings, and as many of the latest


def propose(
    parent: str,
    results: Mapping[Setting, float | None],
    is_known: Callable[[str], bool],
    rng: random.Random,
) -> tuple[str, Idea] | None:
    """New source, and what changed in it. None once every setting has been tried.

    `results` has the parent's structure's settings so far, oldest first, each with its time: infinite if
    it failed, and None if it has none yet.
    """
    knobs = Knobs(parent)
    taken = {knobs.setting, *results}
    for setting in itertools.chain(_bred(knobs, results, taken, rng), _every_setting(knobs, rng)):
        if setting not in taken:
            taken.add(setting)
            if not is_known(source := knobs.set_to(setting)):
                return source, Idea(knobs.describe(setting), ("tuning",))
    return None


def _bred(
    knobs: Knobs, results: Mapping[Setting, float | None], taken: set[Setting], rng: random.Random
) -> Iterator[Setting]:
    times = {setting: time_us for setting, time_us in results.items() if time_us} or {knobs.setting: 1.0}
    fastest = sorted(times, key=times.__getitem__)[:_REMEMBERED]
    timed = [(_genes(knobs, one), times[one]) for one in dict.fromkeys(fastest + [*times][-_REMEMBERED:])]
    pending = [_genes(knobs, one) for one in results if one not in times][-_REMEMBERED:]
    brood = _breed([genes for genes, _ in timed[:_BREEDERS]], knobs, rng)
    if options := [genes for genes in brood if _setting(knobs, genes) not in taken]:
        yield _setting(knobs, most_promising(options, timed, pending))


def _breed(breeders: Sequence[Genes], knobs: Knobs, rng: random.Random) -> list[Genes]:
    """Most mutations step to a neighbouring choice, and some leap."""
    last = [len(knob.choices) - 1 for knob in knobs.knobs]
    brood = []
    with deap_tools(rng) as tools:
        for _ in range(min(_BROOD, 2 * math.prod(top + 1 for top in last))):
            genes, _ = tools.cxUniform(list(breeders[0]), list(rng.choice(breeders)), rng.random())
            reach = rng.choice([1, 1, max(last)])
            low = [max(0, gene - reach) for gene in genes]
            high = [min(top, gene + reach) for gene, top in zip(genes, last, strict=True)]
            tools.mutUniformInt(genes, low, high, min(1, rng.uniform(1, 5) / len(genes)))
            brood.append(tuple(genes))
    return list(dict.fromkeys(brood))


def _genes(knobs: Knobs, setting: Setting) -> Genes:
    """A value that is not among its knob's choices counts as the middle one."""
    return tuple(
        knob.choices.index(value) if value in knob.choices else len(knob.choices) // 2
        for knob, value in zip(knobs.knobs, setting, strict=True)
    )


def _setting(knobs: Knobs, genes: Genes) -> Setting:
    return tuple(knob.choices[gene] for knob, gene in zip(knobs.knobs, genes, strict=True))


def _every_setting(knobs: Knobs, rng: random.Random) -> Iterator[Setting]:
    yield from itertools.product(*(rng.sample(knob.choices, len(knob.choices)) for knob in knobs.knobs))
