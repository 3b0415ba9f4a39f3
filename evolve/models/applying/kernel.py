"""A winner, ready to run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from evolve.export.carried.embedding import Embedded
from evolve.export.carried.layouts import Machine
from evolve.fitness import trees, weights
from evolve.fitness.strides import WIDEST_LOAD
from evolve.models.manifest import Layout
from evolve.models.winners import Winner
from evolve.standing import machine_of


class Kernel:
    def __init__(self, winner: Winner, *, in_graphs: bool) -> None:
        self.problem = winner.problem
        self.machine = Machine(*machine_of(winner.bench))
        self.in_graphs = in_graphs
        self.calls = 0
        self._code = Embedded(f"evolved_{winner.id}", winner.source)
        self._runners: dict[tuple[int, torch.device], _Runner] = {}

    def run(self, case: int, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs must be laid out as in that case."""
        with torch._C.DisableTorchFunction():
            device = inputs[0].device
            if (runner := self._runners.get((case, device))) is None:
                model = self._code.module.ModelNew()
                weights.convert(model, device, None)
                runner = self._runners[case, device] = _Runner(model, self.problem.cases[case].results)
            self.calls += 1
            if device.index is None or device.index == torch.cuda.current_device():
                return runner(inputs)
            with torch.cuda.device(device):
                return runner(inputs)


class Route(NamedTuple):
    kernel: Kernel
    case: int
    weights: tuple[str, ...]  # that it takes after the arguments
    result: Any  # its outline


class _Runner:
    """Gives the results the layouts that the model expects, in memory of their own."""

    def __init__(self, model: nn.Module, layouts: Sequence[Layout]) -> None:
        self._forward = model.forward
        self._layouts = layouts
        self._returns_views: bool | None = None

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        made = self._forward(*inputs)
        results = [made] if type(made) is torch.Tensor else list(trees.tensors(made, "").values())
        if self._returns_views is None:
            memories = [one.untyped_storage().data_ptr() for one in (*results, *inputs)]
            is_shared = any(memories.count(one) > 1 for one in memories[: len(results)])
            self._returns_views = is_shared or any(one.data_ptr() % WIDEST_LOAD for one in results)
        if self._returns_views:
            results = [one.clone() for one in results]
        return [
            one
            if one.shape == layout.shape and one.stride() == layout.strides
            else one.contiguous().as_strided(layout.shape, layout.strides)
            for one, layout in zip(results, self._layouts, strict=True)
        ]


def needs_gradients(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any([one.requires_grad for one in tensors])  # noqa: C419
