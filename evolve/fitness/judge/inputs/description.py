"""Describes a call's inputs: for a prompt to read, and for shape dispatch to test."""

from collections.abc import Iterable
from typing import Any

import torch

from evolve.tensors import trees
from evolve.tensors.spec import misalignment


def signature(inputs: list[Any], results: Iterable[torch.Tensor]) -> str:
    """Return the dtypes, shapes and unusual strides of a call's inputs and outputs, as one line."""
    arguments = ", ".join(map(_argument, trees.leaves(inputs, "").values()))
    return f"({arguments}) -> {', '.join(map(_argument, results)) or 'None'}"


def traits(inputs: list[Any]) -> dict[str, str]:
    """Return Python expressions in `inputs` that read no tensor's values, each with its value as text."""
    found: dict[str, str] = {}
    for path, leaf in trees.leaves(inputs, "inputs").items():
        if isinstance(leaf, torch.Tensor):
            found |= {f"{path}.shape[{axis}]": str(size) for axis, size in enumerate(leaf.shape)}
            found[f"{path}.numel()"] = str(leaf.numel())
            found[f"{path}.dtype"] = str(leaf.dtype)
            found[f"{path}.is_contiguous()"] = str(leaf.is_contiguous())
        elif not isinstance(leaf, float):
            found[path] = repr(leaf)
    return found


def _argument(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    strides = "" if value.is_contiguous() else f" with strides {value.stride()}"
    return trees.describe(value) + strides + (" not aligned to 16 bytes" if misalignment(value) else "")
