"""Searches a kernel's knobs, from the model's own values outwards. A surrogate picks each setting to time.

It first picks among the neighbours of the fastest setting, and then among the offspring that DEAP breeds.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence

from evolve.core.knobs import Knobs, Setting
from evolve.core.records import Idea
from evolve.mutators.tuning.surrogate import Genes, most_promising
from evolve.utils.rng import deap_tools

_PARENTS = 4
_OFFSPRING = 96
_NEAR_TRIES_PER_KNOB = 2
_REMEMBERED = 32  # the surrogate sees this many of the fastest settings, and as many of the latest


def propose(
    parent: str,
    results: Mapping[Setting, float | None],
    is_known: Callable[[str], bool],
    rng: random.Random,
) -> tuple[str, Idea] | None:
    """Return the source with a new setting, and what changed; None once every setting has been tried.

    `results` has the time of each setting that was tried on the parent's structure, oldest first. It is
    infinite if the setting failed, and None if it is still in flight.
    """
    knobs = Knobs(parent)
    taken = {knobs.setting, *results}
    for setting in itertools.chain(_suggested(knobs, results, taken, rng), _every_setting(knobs, rng)):
        if setting not in taken:
            taken.add(setting)
            if not is_known(source := knobs.set_to(setting)):
                return source, Idea(knobs.describe(setting), ("tuning",))
    return None


def _suggested(
    knobs: Knobs, results: Mapping[Setting, float | None], taken: set[Setting], rng: random.Random
) -> Iterator[Setting]:
    """Yield the surrogate's choice among the untried neighbours, and then among the untried offspring."""
    times = {setting: time_us for setting, time_us in results.items() if time_us} or {knobs.setting: 1.0}
    fastest = sorted(times, key=times.__getitem__)[:_REMEMBERED]
    timed = [
        (_genes(knobs, setting), times[setting])
        for setting in dict.fromkeys(fastest + [*times][-_REMEMBERED:])
    ]
    pending = [_genes(knobs, setting) for setting in results if setting not in times][-_REMEMBERED:]
    near = {
        _genes(knobs, setting): setting for setting in _neighbours(knobs, fastest[0]) if setting not in taken
    }
    if near and len(results) <= _NEAR_TRIES_PER_KNOB * len(knobs.knobs):
        yield near[most_promising(rng.sample(list(near), len(near)), timed, pending)]
    offspring = _breed([genes for genes, _ in timed[:_PARENTS]], knobs, rng)
    if options := [genes for genes in offspring if _setting(knobs, genes) not in taken]:
        yield _setting(knobs, most_promising(options, timed, pending))


def _neighbours(knobs: Knobs, setting: Setting) -> Iterator[Setting]:
    """Yield the settings that differ in one knob, by one step. From an unlisted value, any is a step."""
    for number, (knob, value) in enumerate(zip(knobs.knobs, setting, strict=True)):
        at = knob.choices.index(value) if value in knob.choices else None
        for place, choice in enumerate(knob.choices):
            if at is None or abs(place - at) == 1:
                yield (*setting[:number], choice, *setting[number + 1 :])


def _breed(parents: Sequence[Genes], knobs: Knobs, rng: random.Random) -> list[Genes]:
    """Return offspring by crossover and mutation. Most mutations step to a neighbouring choice."""
    last = [len(knob.choices) - 1 for knob in knobs.knobs]
    offspring = []
    with deap_tools(rng) as tools:
        for _ in range(min(_OFFSPRING, 2 * math.prod(top + 1 for top in last))):
            genes, _ = tools.cxUniform(list(parents[0]), list(rng.choice(parents)), rng.random())
            reach = rng.choice([1, 1, max(last)])
            low = [max(0, gene - reach) for gene in genes]
            high = [min(top, gene + reach) for gene, top in zip(genes, last, strict=True)]
            tools.mutUniformInt(genes, low, high, min(1, rng.uniform(1, 5) / len(genes)))
            offspring.append(tuple(genes))
    return list(dict.fromkeys(offspring))


def _genes(knobs: Knobs, setting: Setting) -> Genes:
    """Return the index of each value among its knob's choices. One that is not listed gets the middle."""
    return tuple(
        knob.choices.index(value) if value in knob.choices else len(knob.choices) // 2
        for knob, value in zip(knobs.knobs, setting, strict=True)
    )


def _setting(knobs: Knobs, genes: Genes) -> Setting:
    return tuple(knob.choices[gene] for knob, gene in zip(knobs.knobs, genes, strict=True))


def _every_setting(knobs: Knobs, rng: random.Random) -> Iterator[Setting]:
    yield from itertools.product(*(rng.sample(knob.choices, len(knob.choices)) for knob in knobs.knobs))
