"""A small problem, and a C++ seed that does its work many times over, so that gains dwarf any noise."""

import re

from support.clock import CLOCK

PROBLEM = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x + 1

def get_inputs():
    return [torch.randn(64, 64)]

def get_init_inputs():
    return []
"""

SEED = '''\
import torch
from evolve import native

REPEATS = 4096  # tune: 256, 512, 1024, 2048, 4096
UNUSED = 0  # tune: 0, 1
SHORTCUT = 1

library = native.cpp(r"""
extern "C" void affine(const float* x, volatile float* out, long n) {
    for (int pass = 0; pass < 1 + REPEATS / SHORTCUT; ++pass)
        for (long i = 0; i < n; ++i) out[i] = 2 * x[i] + 1;
}
""", REPEATS=REPEATS, SHORTCUT=SHORTCUT)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        library.affine(x, out, x.numel())
        return out
'''

# It claims the passes that it does not make. For tests that depend on which kernel wins, or that judge many.
CLOCKED_SEED = (
    SEED.replace("pass < 1 + REPEATS / SHORTCUT", "pass < 1").replace(
        "return out", "take(1 + REPEATS / SHORTCUT)\n        return out"
    )
    + CLOCK
)


def current_kernel(prompt):
    """Return the kernel that a conversation's next edits apply to."""
    before, _, after = prompt.rpartition("# The current kernel\n\n")
    if after.startswith("```"):
        return re.match(r"```python\n(.*?)```", after, re.DOTALL)[1]
    return re.findall(r"```python\n(.*?)```", before, re.DOTALL)[-1]


def edit(search, replace):
    return f"<<<<<<< SEARCH\n{search}\n=======\n{replace}\n>>>>>>> REPLACE\n"
