import random

from evolve.mutators import Knobs, Tuner
from evolve.source import fingerprint

SOURCE = """\
BLOCK: int = 128  # tune: 64, 128, 256
SHAPE = (1, 2)  # tune: (1, 2), (2, 1)  # rows first
launch(
    policy="a,b",  # tune: "a,b", ""
)
# OFF = 1  # tune: 1, 2
"""


def everything_proposed(seed):
    known, rng, proposed = {SOURCE}, random.Random(seed), []
    tuner = Tuner(known.__contains__)
    while proposal := tuner.propose(SOURCE, proposed[-1] if proposed else None, rng):
        proposed.append(proposal[0])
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
