"""Flattens and maps arguments and results that are nested in mappings, lists and tuples.

PyTorch's pytrees cannot do this job. They take a subclass of list or Mapping for one leaf, which would hide
its tensors from every check, and they give a named tuple other paths than the plain tuple that a kernel may
return in its place.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from evolve.tensors.spec import dtype_name

Tree = TypeVar("Tree")
CONTAINERS = (list, tuple, Mapping)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to each leaf. The containers become plain dicts, lists and tuples."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Tree) -> Tree:
    """Apply a function to each tensor, and keep the other leaves."""
    mapped: Tree = map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)
    return mapped


def leaves(tree: Any, name: str) -> dict[str, Any]:
    """Return each leaf but None, by a path such as `output[0]`."""
    if isinstance(tree, CONTAINERS):
        items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return {path: leaf for key, item in items for path, leaf in leaves(item, f"{name}[{key!r}]").items()}
    return {} if tree is None else {name: tree}


def tensors(tree: Any, name: str) -> dict[str, torch.Tensor]:
    """Return each tensor, by a path such as `input[0]`."""
    return {path: leaf for path, leaf in leaves(tree, name).items() if isinstance(leaf, torch.Tensor)}


def tensor_list(tree: Any) -> list[torch.Tensor]:
    """Return the tensors in order. It builds no paths, so it is cheap enough for every call of a kernel."""
    if not isinstance(tree, (list, tuple)):
        tree = tree.values() if isinstance(tree, Mapping) else [tree]
    found = []
    for item in tree:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, CONTAINERS):
            found += tensor_list(item)
    return found


def outputs(tree: Any, device: torch.device) -> dict[str, torch.Tensor]:
    """Return a model's results by path. Numbers become tensors, and complex values pairs of reals."""
    found = {}
    for path, leaf in leaves(tree, "output").items():
        # A subclass could put off its work until the comparison looks at it.
        if type(leaf) not in (torch.Tensor, torch.nn.Parameter, bool, int, float):
            raise TypeError(
                f"{path} is a {type(leaf).__name__}; forward must return plain tensors or numbers"
            )
        found[path] = leaf.detach() if isinstance(leaf, torch.Tensor) else torch.tensor(leaf, device=device)
    return {
        path: torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        for path, tensor in found.items()
    }


def describe(tensor: torch.Tensor) -> str:
    """Return a tensor's dtype and shape, such as `float16[4, 8]`."""
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
