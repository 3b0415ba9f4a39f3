"""Small models, and ways to extract and patch them within the test's own process."""

import runpy

import torch
import torch.nn.functional as F
from torch import nn

from evolve.core.records import Bench
from evolve.models import extraction
from evolve.models.applying import Kernel
from evolve.models.manifest import Subject
from evolve.models.winners import Winner
from evolve.models.workloads import Workload

CPU = torch.device("cpu")
BENCH = Bench(
    "key",
    "cpu",
    "this CPU",
    {"vector instructions": torch.backends.cpu.get_cpu_capability()},
    "strict",
    (),
    1.0,
)


class Norm(nn.Module):
    def __init__(self, width, eps=1e-3):
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


def swap_halves(x):
    left, right = x.chunk(2, dim=-1)
    return torch.cat((-right, left), dim=-1)


class Tiny(nn.Module):
    """It has a place of each kind: a module, a helper and an operator."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(Norm(32) for _ in range(3))

    def forward(self, x):
        for norm in self.norms:
            x = F.softmax(swap_halves(norm(x)), dim=-1)
        return x


class Calling(nn.Module):
    def __init__(self, function, **weights):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterDict(weights)

    def forward(self, *inputs):
        return self.function(*inputs, **self.weights)


def workload(model, *shapes):
    def draw(seed):
        generator = torch.Generator().manual_seed(seed)
        return [one if torch.is_tensor(one) else torch.randn(one, generator=generator) for one in shapes]

    return Workload(model.eval(), CPU, draw)


def extracted(work, folder, top=20):
    with torch.no_grad():
        return extraction.extract(work, Subject("example", "tiny"), folder, top)


def loaded(folder, name):
    return runpy.run_path(str(folder / name / "problem.py"))


def stand_in(folder, problem, *edits):
    """A winner that is the reference itself, after some edits."""
    source = (folder / problem.name / "problem.py").read_text().replace("class Model(", "class ModelNew(")
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    return Winner(problem, f"{problem.name}{abs(hash(source))}", source, BENCH, 1.0)


def kernels(folder, manifest, in_graphs="opaque"):
    return [Kernel(stand_in(folder, one), in_graphs=in_graphs) for one in manifest.problems]
