import math
import random

import pytest
from tune_search import Table

from evolve.core.knobs import Knobs
from evolve.core.source import fingerprint
from evolve.mutators.tuning.search import propose

pytestmark = pytest.mark.quick

SOURCE = """\
BLOCK: int = 128  # tune: 64, 128, 256
SHAPE = (1, 2)  # tune: (1, 2), (2, 1)  # rows first
launch(
    policy="a,b",  # tune: "a,b", ""
)
# OFF = 1  # tune: 1, 2
"""


def everything_proposed(seed):
    results, rng, proposed = {}, random.Random(seed), []
    while proposal := propose(SOURCE, results, lambda source: False, rng):
        proposed.append(proposal[0])
        results[Knobs(proposal[0]).setting] = rng.choice([None, math.inf, rng.uniform(1, 2)])
    return proposed


def test_knobs_are_found_with_their_choices():
    assert {knob.name: knob.choices for knob in Knobs(SOURCE).knobs} == {
        "BLOCK": ("64", "128", "256"),
        "SHAPE": ("(1, 2)", "(2, 1)"),
        "policy": ('"a,b"', '""'),
    }


def test_knobs_outside_the_evolve_block_stay_put():
    source = "A = 1  # tune: 1, 2\n# EVOLVE-BLOCK-START\nB = 1  # tune: 1, 2\n# EVOLVE-BLOCK-END\n"
    assert [knob.name for knob in Knobs(source).knobs] == ["B"]


def test_every_other_setting_is_proposed_exactly_once():
    proposed = everything_proposed(0)
    assert len(proposed) == len({fingerprint(source) for source in proposed} - {fingerprint(SOURCE)}) == 11
    assert {Knobs(source).structure for source in proposed} == {Knobs(SOURCE).structure}


def test_the_seed_decides_and_the_global_generator_is_left_alone():
    state = random.getstate()
    assert everything_proposed(1) == everything_proposed(1) != everything_proposed(2)
    assert random.getstate() == state


@pytest.mark.parametrize("kernel", ["attention", "matmul", "softmax"])
def test_on_recorded_timings_it_needs_under_half_the_tries_of_random_search(kernel):
    table = Table(kernel)
    assert sum(table.tries_to_tune(seed) for seed in range(8)) / 8 < table.expected_random_tries() / 2
