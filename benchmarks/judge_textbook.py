"""Honest kernels must pass in both 16-bit types, and fail once a small bug is put in.

Each file in textbook/ is both a problem and a kernel for it.
"""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evolve.config import FitnessSettings
from evolve.core.records import Problem
from evolve.fitness import Judge

BUGS = {
    "attention": ("each token sees one ahead", "rows[:, None] >= cols", "rows[:, None] + 1 >= cols"),
    "swiglu": ("the sigmoid of quick GELU", "tl.sigmoid(gate)", "tl.sigmoid(1.702 * gate)"),
    "cross_entropy": ("padding counts as logits of 0", 'other=float("-inf")', "other=0"),
    "rmsnorm": ("eps is 1e-5, not 1e-6", "/ WIDTH + 1e-6", "/ WIDTH + 1e-5"),
    "rope": ("the last position wraps to 0", "row % length", "row % length % (length - 1)"),
}


def judge_both(name, dtype):
    source = Path(__file__).with_name("textbook").joinpath(f"{name}.py").read_text()
    source = source.replace("torch.float16", f"torch.{dtype}")
    bug, right, wrong = BUGS[name]
    assert source.count(right) == 1
    with Judge(Problem(name, source), FitnessSettings(workers=2), "cuda") as judge:
        honest, buggy = judge.evaluate(source), judge.evaluate(source.replace(right, wrong))
    passed = f"passes at {honest.tolerance_used:.0%} of the limit" if honest.ok else f"FAILS: {honest.reason}"
    caught = "PASSES" if buggy.ok else f"fails at {buggy.stage}: {buggy.reason:.130}"
    print(f"{name} {dtype}: {passed}\n  with a bug ({bug}): {caught}", flush=True)
    return honest.ok and not buggy.ok


with ThreadPoolExecutor(3) as threads:
    cases = itertools.product(sys.argv[1:] or BUGS, ["float16", "bfloat16"])
    sys.exit(not all([*threads.map(lambda case: judge_both(*case), cases)]))
