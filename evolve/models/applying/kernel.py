"""A winner, ready to run: directly, or as an operator in a graph of torch.compile."""

from collections.abc import Sequence
from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import nn

from evolve.export.carried.embedding import Embedded
from evolve.export.carried.layouts import Machine
from evolve.fitness import trees, weights
from evolve.fitness.strides import WIDEST_LOAD, laid_out_like
from evolve.models.manifest import Layout
from evolve.models.tracing.arguments import empty, layout_of
from evolve.models.winners import Winner
from evolve.standing import machine_of

_numbers = count()
_kernels: "WeakValueDictionary[str, Kernel]" = WeakValueDictionary()


class Kernel:
    def __init__(self, winner: Winner, *, in_graphs: bool) -> None:
        self.problem = winner.problem
        self.machine = Machine(*machine_of(winner.bench))
        self.in_graphs = in_graphs
        self.calls = 0
        self.handle = f"{winner.problem.name}_{winner.id}_{next(_numbers)}"
        self._code = Embedded(f"evolved_{winner.id}", winner.source)
        self._runners: dict[tuple[int, torch.device], _Runner] = {}
        _kernels[self.handle] = self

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


def _run(handle: str, case: int, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A compiled graph keeps the strides, but not always the alignment."""
    kernel = _kernels[handle]
    judged = zip(inputs, kernel.problem.cases[case].inputs, strict=True)
    return kernel.run(case, [_as_judged(one, layout) for one, layout in judged])


def _as_judged(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    is_aligned = tensor.data_ptr() % WIDEST_LOAD == layout.lead * tensor.itemsize
    if is_aligned and (tensor.stride() == layout.strides or layout_of(tensor).strides == layout.strides):
        return tensor
    return laid_out_like(empty(layout, torch.device("meta")), tensor.clone())


def _run_on_fakes(handle: str, case: int, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [
        inputs[0].new_empty_strided(one.shape, one.strides, dtype=getattr(torch, one.dtype))
        for one in _kernels[handle].problem.cases[case].results
    ]


_library = torch.library.Library("evolve", "FRAGMENT")
_library.define(
    "run(str kernel, int shape, Tensor[] inputs) -> Tensor[]", tags=[torch.Tag.needs_exact_strides]
)
_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("evolve::run", _run_on_fakes, lib=_library)
run_in_graph = torch.ops.evolve.run.default
