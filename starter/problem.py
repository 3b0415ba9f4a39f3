"""A problem to start from. Put your own operator in Model, and a plain kernel for it in seed.py."""

import torch


class Model(torch.nn.Module):
    """The reference. A kernel must give its answers, about as accurately."""

    def forward(self, x):
        return torch.softmax(x, dim=-1)


def get_inputs(rows=4096, cols=2048):
    """The arguments of forward. Draw them at random: the judge varies them further."""
    return [torch.randn(rows, cols)]


def get_init_inputs():
    """The arguments of the constructor."""
    return []


def get_shapes(device):
    """What is timed. A kernel's time is the weighted mean, so weigh each shape by how often it is called."""
    if device == "cpu":
        return [{"rows": 8, "weight": 10}, {"rows": 256}]
    return [{"rows": 8, "dtype": torch.float16, "weight": 10}, {"rows": 4096, "dtype": torch.float16}]


def get_ranges(device):
    """Kernels must be right at every size within these: (low, high), or (low, high, step)."""
    return {"rows": (1, 256 if device == "cpu" else 8192)}
