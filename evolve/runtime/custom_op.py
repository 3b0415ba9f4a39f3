"""The custom operator that stands for a whole call in a graph of torch.compile."""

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
    """`result` is what a call returns, with a number for each new tensor and a path for each input."""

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
        self._made = [path for path, leaf in trees.leaves(result, "").items() if isinstance(leaf, int)]
        # The same export may be imported twice, under two names.
        names = (f"{stem}_{number}" for number in count())
        name = next(one for one in names if not hasattr(getattr(torch.ops, _NAMESPACE), one))
        returns = ", ".join(["Tensor"] * len(self._made))
        arguments = _ARGUMENTS.format("(a!)" if overwrites else "")
        # `torch.library.custom_op` would add layers of Python that cost several times as much for each call.
        qualified = f"{_NAMESPACE}::{name}"
        torch.library.define(qualified, f"({arguments}, Tensor[] weights) -> ({returns})")
        torch.library.impl(qualified, "default", self._implemented_by(run))
        torch.library.register_fake(qualified, self._implemented_by(fake))
        self._op = getattr(getattr(torch.ops, _NAMESPACE), name).default

    def call(self, model: int, inputs: Sequence[Any], weights: list[torch.Tensor]) -> Any:
        """torch.compile traces this."""
        parts: dict[str, list[Any]] = {"read": [], "written": [], "int": [], "float": []}
        outlines = [
            _take_apart(one, "written" if at in self._overwrites else "read", parts)
            for at, one in enumerate(inputs)
        ]
        if self._may_be_random and parts["read"]:
            # The compiler merges equal calls, but never two of `empty`.
            parts["read"].append(torch.empty(0, device=parts["read"][0].device))
        made = self._op(model, f"[{', '.join(outlines)}]", *parts.values(), weights)
        return _fill(self._result, [made] if len(self._made) == 1 else made, trees.tensors(inputs, "input"))

    def _implemented_by(self, runner: Runner) -> Callable[..., Any]:
        def implementation(model: int, outline: str, *lists: Any) -> Any:
            read, written, ints, floats, weights = lists
            parts = {"read": iter(read), "written": iter(written), "int": iter(ints), "float": iter(floats)}
            inputs = trees.map_leaves(lambda leaf: _put_back(leaf, parts), _parsed(outline))
            results = trees.leaves(runner(model, inputs, weights), "")
            made, taken = [], [*read, *written, *weights]
            for path in self._made:
                # The graph counts on new, contiguous tensors.
                one = results[path].contiguous()
                is_view = one.storage_offset() or any(
                    one.untyped_storage() is other.untyped_storage() for other in taken
                )
                made.append(one.clone() if is_view else one)
                taken.append(one)
            return made[0] if len(made) == 1 else tuple(made) or None

        return implementation


def _take_apart(value: Any, use: str, parts: dict[str, list[Any]]) -> str:
    """Adds its tensors and numbers to `parts`, and returns the rest as the text of a literal."""
    if isinstance(value, Mapping):
        return (
            "{" + "".join([f"{key!r}: {_take_apart(one, use, parts)}, " for key, one in value.items()]) + "}"
        )
    if isinstance(value, (list, tuple)):
        items = "".join([f"{_take_apart(one, use, parts)}, " for one in value])
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, (str, torch.dtype)):
        return repr(f"str {value}" if isinstance(value, str) else str(value))
    kind = use if isinstance(value, torch.Tensor) else "float" if isinstance(value, float) else "int"
    parts[kind].append(value)
    return repr(kind)


def _put_back(leaf: Any, parts: dict[str, Iterator[Any]]) -> Any:
    if not isinstance(leaf, str):
        return leaf
    if leaf.startswith("torch."):
        return getattr(torch, leaf.removeprefix("torch."))
    return leaf.removeprefix("str ") if leaf.startswith("str ") else next(parts[leaf])


def _fill(result: Any, made: Sequence[torch.Tensor], given: dict[str, torch.Tensor]) -> Any:
    return trees.map_leaves(
        lambda leaf: None if leaf is None else made[leaf] if isinstance(leaf, int) else given[leaf], result
    )


_parsed = lru_cache(maxsize=256)(ast.literal_eval)
