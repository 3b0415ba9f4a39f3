"""A winner, ready to run."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from evolve.backends import backend_of
from evolve.core.speedup import machine_of
from evolve.models.applying.launches import shorten_launches
from evolve.models.manifest import Layout
from evolve.models.winners import Winner
from evolve.runtime.embedding import Embedded
from evolve.runtime.guards import Machine
from evolve.tensors import trees, weights
from evolve.tensors.spec import WIDEST_LOAD

# How torch.compile takes a kernel: it follows its code and makes the launches itself, or calls it as a whole.
GraphForm = Literal["traced", "opaque"]


class Kernel:
    def __init__(self, winner: Winner, *, in_graphs: GraphForm | None) -> None:
        self.problem = winner.problem
        self.machine = Machine(*machine_of(winner.bench))
        self.in_graphs = in_graphs
        self._code = Embedded(f"evolved_{winner.id}", winner.source)
        self._runners: dict[tuple[int, torch.device], _Runner] = {}

    @property
    def calls(self) -> int:
        return sum(one.calls for one in self._runners.values())

    def runner(self, case: int, device: torch.device) -> "_Runner":
        """It takes inputs that are laid out as in that case."""
        if (runner := self._runners.get((case, device))) is None:
            with torch._C.DisableTorchFunction(), torch.cuda.device(device if device.type == "cuda" else -1):
                model = self._code.module.ModelNew()
                weights.convert(model, device, None)
            if device.type == "cuda" and backend_of(self._code.text).name == "triton":
                shorten_launches(self._code.module)
            runner = self._runners[case, device] = _Runner(model, self.problem.cases[case].results, device)
        return runner


class Route(NamedTuple):
    kernel: Kernel
    case: int
    weights: tuple[str, ...]  # that it takes after the arguments
    result: Any  # its outline


class _Runner:
    """Gives the results the layouts that the model expects, in memory of their own."""

    def __init__(self, model: nn.Module, layouts: Sequence[Layout], device: torch.device) -> None:
        self.calls = 0
        self._forward = model.forward
        self._layouts = layouts
        self._gpu = device if device.type == "cuda" and torch.cuda.device_count() > 1 else None
        self._returns_views: bool | None = None

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.calls += 1
        with torch._C.DisableTorchFunction():
            if self._gpu is None:
                made = self._forward(*inputs)
            else:
                with torch.cuda.device(self._gpu):
                    made = self._forward(*inputs)
            results = [made] if type(made) is torch.Tensor else list(trees.tensors(made, "").values())
            if self._returns_views is None:
                self._returns_views = _has_views(results, inputs)
            for at, (_, shape, strides, _) in enumerate(self._layouts):
                if self._returns_views:
                    results[at] = results[at].clone()
                if results[at].stride() != strides:
                    results[at] = results[at].contiguous().as_strided(shape, strides)
            return results

    def traced(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """For torch.compile to follow. It raises if that would split the graph."""
        with torch._dynamo.error_on_graph_break(True):
            made = self._forward(*inputs)
        return list(map(_copy_in, self._layouts, trees.tensors(made, "").values()))


def _copy_in(layout: Layout, result: torch.Tensor) -> torch.Tensor:
    """The result has its elements in the layout's order. The compiler drops a copy that is not needed."""
    order = sorted(range(len(layout.shape)), key=lambda at: -layout.strides[at])
    dense = result.clone(memory_format=torch.contiguous_format).view([layout.shape[at] for at in order])
    return dense.permute([order.index(at) for at in range(len(order))])


def _has_views(results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> bool:
    memories = [one.untyped_storage().data_ptr() for one in (*results, *inputs)]
    is_shared = any(memories.count(one) > 1 for one in memories[: len(results)])
    return is_shared or any(one.data_ptr() % WIDEST_LOAD for one in results)


def needs_gradients(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any([one.requires_grad for one in tensors])  # noqa: C419
