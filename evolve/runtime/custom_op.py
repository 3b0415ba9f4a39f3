"""Defines the custom operator that stands for a whole call in a graph of torch.compile."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

import torch

from evolve.tensors import trees

_NAMESPACE = "evolved"
_ARGUMENTS = "int model, str outline, Tensor[] read, Tensor{}[] written, SymInt[] ints, float[] floats"

Runner = Callable[[int, Sequence[Any], Sequence[torch.Tensor]], Any]  # a model's number, inputs and weights


class CustomOp:
    """One export's operator. Its schema is flat, so a call's nesting travels in a string, the `outline`.

    `result` has the structure of what a call returns, with a number for each new tensor and a path for each
    input that is returned.
    """

    def __init__(
        self,
        stem: str,
        result: Any,
        overwrites: Sequence[int],
        run: Runner,
        fake: Runner,
        *,
        may_be_random: bool,
    ) -> None:
        self._may_be_random = may_be_random
        self._result = result
        self._overwrites = overwrites
        self._new_paths = [path for path, leaf in trees.leaves(result, "").items() if isinstance(leaf, int)]
        # The same export may be imported twice, under two names.
        names = (f"{stem}_{number}" for number in count())
        name = next(name for name in names if not hasattr(getattr(torch.ops, _NAMESPACE), name))
        returns = ", ".join(["Tensor"] * len(self._new_paths))
        arguments = _ARGUMENTS.format("(a!)" if overwrites else "")
        # `torch.library.custom_op` would add layers of Python that cost several times as much for each call.
        qualified = f"{_NAMESPACE}::{name}"
        torch.library.define(qualified, f"({arguments}, Tensor[] weights) -> ({returns})")
        torch.library.impl(qualified, "default", self._implemented_by(run))
        torch.library.register_fake(qualified, self._implemented_by(fake))
        self._op = getattr(getattr(torch.ops, _NAMESPACE), name).default

    def call(self, model: int, inputs: Sequence[Any], weights: list[torch.Tensor]) -> Any:
        """Call the operator, and return its results in their structure. torch.compile traces this."""
        parts: dict[str, list[Any]] = {"read": [], "written": [], "int": [], "float": []}
        outlines = [
            _flatten(argument, "written" if at in self._overwrites else "read", parts)
            for at, argument in enumerate(inputs)
        ]
        if self._may_be_random and parts["read"]:
            # The compiler merges equal calls, but never two of `empty`.
            parts["read"].append(torch.empty(0, device=parts["read"][0].device))
        outputs = self._op(model, f"[{', '.join(outlines)}]", *parts.values(), weights)
        return _unflatten_result(
            self._result, [outputs] if len(self._new_paths) == 1 else outputs, trees.tensors(inputs, "input")
        )

    def _implemented_by(self, runner: Runner) -> Callable[..., Any]:
        def implementation(model: int, outline: str, *lists: Any) -> Any:
            read, written, ints, floats, weights = lists
            parts = {"read": iter(read), "written": iter(written), "int": iter(ints), "float": iter(floats)}
            inputs = trees.map_leaves(lambda leaf: _restore_leaf(leaf, parts), _parsed(outline))
            results = trees.leaves(runner(model, inputs, weights), "")
            outputs, taken = [], [*read, *written, *weights]
            for path in self._new_paths:
                # The graph counts on new, contiguous tensors.
                tensor = results[path].contiguous()
                is_view = tensor.storage_offset() or any(
                    tensor.untyped_storage() is other.untyped_storage() for other in taken
                )
                outputs.append(tensor.clone() if is_view else tensor)
                taken.append(tensor)
            return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

        return implementation


def _flatten(value: Any, use: str, parts: dict[str, list[Any]]) -> str:
    """Add a value's tensors and numbers to `parts`, and return the rest as the text of a literal.

    It is written by hand because torch.compile traces it, and an operator cannot take a `TreeSpec`.
    """
    if isinstance(value, Mapping):
        return (
            "{" + "".join([f"{key!r}: {_flatten(item, use, parts)}, " for key, item in value.items()]) + "}"
        )
    if isinstance(value, (list, tuple)):
        items = "".join([f"{_flatten(item, use, parts)}, " for item in value])
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, (str, torch.dtype)):
        return repr(f"str {value}" if isinstance(value, str) else str(value))
    kind = use if isinstance(value, torch.Tensor) else "float" if isinstance(value, float) else "int"
    parts[kind].append(value)
    return repr(kind)


def _restore_leaf(leaf: Any, parts: dict[str, Iterator[Any]]) -> Any:
    """Return the argument that a leaf of an outline stands for."""
    if not isinstance(leaf, str):
        return leaf
    if leaf.startswith("torch."):
        return getattr(torch, leaf.removeprefix("torch."))
    return leaf.removeprefix("str ") if leaf.startswith("str ") else next(parts[leaf])


def _unflatten_result(result: Any, outputs: Sequence[torch.Tensor], given: dict[str, torch.Tensor]) -> Any:
    return trees.map_leaves(
        lambda leaf: None if leaf is None else outputs[leaf] if isinstance(leaf, int) else given[leaf], result
    )


_parsed = lru_cache(maxsize=256)(ast.literal_eval)
