"""Triton kernels for the library's softmax, and a judge for them."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from evolve.config import FitnessSettings
from evolve.core.knobs import Knobs
from evolve.core.records import Problem
from evolve.fitness import Judge
from evolve.problems import library

PROBLEM = library.locate("softmax")
SEED = PROBLEM.with_name("seed_triton.py").read_text()
CHAMPION = """\
import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(x_ptr, out_ptr, COLS: tl.constexpr):
    offsets = tl.program_id(0) * COLS + tl.arange(0, COLS)
    x = tl.load(x_ptr + offsets).to(tl.float32)
    weights = tl.exp(x - tl.max(x, axis=0))
    tl.store(out_ptr + offsets, weights / tl.sum(weights, axis=0))


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        softmax_kernel[(x.shape[0],)](x, out, x.shape[1], num_warps=8)
        return out
"""


def open_judge():
    """Return a judge for the timed shape alone."""
    one_shape = PROBLEM.read_text() + "\ndef get_shapes(device):\n    return [{}]\n"
    return Judge(Problem("softmax", one_shape), FitnessSettings(), "cuda")


def renamed(source, number):
    """Return a kernel under a new name, which no compiler cache knows."""
    return source.replace("softmax_kernel", f"softmax_kernel_{number}")


def distinct(count):
    """Return the seed at one setting of its knobs after another."""
    knobs = Knobs(SEED)
    settings = itertools.cycle(itertools.product(*(knob.choices for knob in knobs.knobs)))
    return [renamed(knobs.set_to(next(settings)), number) for number in range(count)]


def side_by_side(judge, work, items):
    with ThreadPoolExecutor(judge.workers) as threads:
        return list(threads.map(work, items))
