"""Finds the bytes of a call's tensors that it need not move, such as the unused pages of a KV cache.

A row whose gradient is zero does not reach the results. That also holds for the losers of a `max`, which must
be read all the same. So the finding counts only if other values in those rows leave the results as they were.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from evolve.fitness.judge.answers.oracle import Oracle
from evolve.tensors import trees, weights
from evolve.tensors.tolerance import Answer, widened

_SELECTING = ("index", "gather", "scatter", "embedding", "take", "slice", "select", "mask", "where")
_FAR_OFF = 100  # times a standard normal value
_RUN_TO_RUN = 0.01  # atomic additions make some references differ by themselves


def count(oracle: Oracle, inputs: list[Any]) -> int:
    """Return how many bytes are neither read nor written, of those that the tensors' sizes suggest."""
    with suppress(RuntimeError):  # autograd has no room, or no formula; the tensors then count whole
        call = _Call(oracle, inputs)
        if any(word in operator for operator in call.operators for word in _SELECTING):
            return call.unwritten_bytes() + call.unread_bytes()
    return 0


class _OperatorNames(TorchDispatchMode):
    """Collects the names of the operators that run."""

    def __init__(self, names: set[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = names

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._names.add(str(operator))
        return operator(*args, **kwargs or {})


class _Call:
    """One call of the reference. Its results are its new outputs, and the rows of inputs that it changes."""

    def __init__(self, oracle: Oracle, inputs: list[Any]) -> None:
        self.operators: set[str] = set()
        self._oracle = oracle
        self._inputs = inputs
        self._given = trees.tensors(inputs, "input")
        self._answer, layouts = oracle.eager(inputs, _OperatorNames(self.operators))
        self._outputs = [path for path, layout in layouts.items() if not self._given.keys() & layout.shares]
        self._changed = {
            path: (widened(tensor) != widened(self._answer[path])).any(dim=-1)
            for path, tensor in self._given.items()
            if path in self._answer
        }

    def unwritten_bytes(self) -> int:
        """Return the bytes that stay as they were, in the inputs that it writes to."""
        return sum(_bytes_of(~rows, self._given[path]) for path, rows in self._changed.items())

    def unread_bytes(self) -> int:
        """Return the bytes of the float inputs and weights that its results do not depend on."""
        return sum(
            _bytes_of(rows, tensor)
            for path, tensor, rows in self._rows_without_gradient()
            if rows.any() and self._ignores(path, tensor, rows)
        )

    def _results(self, answer: Answer) -> list[torch.Tensor]:
        changed = [answer[path][rows] for path, rows in self._changed.items() if path in answer]
        return [answer[path] for path in self._outputs if path in answer] + changed

    def _rows_without_gradient(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Yield each float input and weight with its path, and a mask of the rows that have no gradient."""
        model = copy.deepcopy(self._oracle.model)
        leaves = trees.map_tensors(lambda tensor: widened(tensor.detach()), self._inputs)
        originals = self._given | weights.named(self._oracle.model)
        for weight in weights.named(model).values():
            weight.data = widened(weight.data)
        floats = {
            path: tensor.requires_grad_()
            for path, tensor in (trees.tensors(leaves, "input") | weights.named(model)).items()
            if tensor.is_floating_point() and tensor.dim() > 1 and tensor.is_contiguous()
        }
        with torch.enable_grad():
            arguments = trees.map_tensors(torch.clone, leaves)
            answer = trees.tensors(model(*arguments), "output") | trees.tensors(arguments, "input")
            results = [result for result in self._results(answer) if result.requires_grad]
        if floats and results:
            incoming = [torch.randn_like(result) for result in results]
            gradients = torch.autograd.grad(results, [*floats.values()], incoming, materialize_grads=True)
            for path, gradient in zip(floats, gradients, strict=True):
                yield path, originals[path].detach(), ~gradient.any(dim=-1)

    def _ignores(self, path: str, tensor: torch.Tensor, rows: torch.Tensor) -> bool:
        """Return whether the results stay the same when these rows of one tensor get other values."""
        values = widened(tensor)
        other = torch.where(rows[..., None], _FAR_OFF * torch.randn_like(values), values).to(tensor.dtype)
        oracle = self._oracle if path in self._given else self._oracle.with_weights({path: other})
        inputs = trees.map_tensors(lambda old: other if old is self._given.get(path) else old, self._inputs)
        pairs = zip(self._results(oracle.eager(inputs).answer), self._results(self._answer), strict=False)
        return all(
            torch.equal(new, old) or torch.dist(new.float(), old.float()) < _RUN_TO_RUN * old.float().norm()
            for new, old in pairs
        )


def _bytes_of(rows: torch.Tensor, tensor: torch.Tensor) -> int:
    return tensor.nbytes * int(rows.sum()) // max(rows.numel(), 1)
