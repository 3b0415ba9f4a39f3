"""Keeps the inputs that a problem declares fixed the same from one case to the next."""

from collections.abc import Collection
from typing import Any

import torch

from evolve.core.errors import UsageError
from evolve.fitness.judge.answers.oracle import identical
from evolve.tensors import trees
from evolve.tensors.spec import TensorSpec


class FixedInputs:
    """The values of the fixed inputs at one shape, which are those of its first draw."""

    def __init__(self, positions: Collection[int], inputs: list[Any], overwritten: Collection[str]) -> None:
        for position in positions:
            if not -len(inputs) <= position < len(inputs):
                raise UsageError(f"get_fixed_inputs lists {position}, but there are {len(inputs)} inputs")
        paths, tensors = paths_at(inputs, positions), trees.tensors(inputs, "input")
        if written := [path for path in paths if path in overwritten]:
            raise UsageError(f"get_fixed_inputs lists {written[0]}, but the reference writes to it")
        self.values = {path: tensors[path] for path in paths}

    def among(self, inputs: list[Any]) -> dict[str, torch.Tensor]:
        """Return the fixed ones of a call's inputs, by their paths."""
        return {
            path: tensor for path, tensor in trees.tensors(inputs, "input").items() if path in self.values
        }

    def put_into(self, inputs: list[Any]) -> list[Any]:
        """Return a new draw of the inputs, with these values in place of its fixed ones."""
        paths = iter(trees.tensors(inputs, "input"))
        return trees.map_tensors(lambda drawn: self.values.get(next(paths), drawn), inputs)

    def share_with(self, other: "FixedInputs") -> None:
        """Take the values of another shape if they fit, so that one ModelNew meets both."""
        if _specs(self.values) == _specs(other.values):
            self.values = other.values


def paths_at(inputs: list[Any], positions: Collection[int]) -> list[str]:
    """Return the paths of the tensors at some positions of a call. A position that it lacks has none."""
    present = (position % len(inputs) for position in positions if -len(inputs) <= position < len(inputs))
    return [path for position in present for path in trees.tensors(inputs[position], f"input[{position}]")]


def are_identical(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> bool:
    """Return whether two calls' fixed inputs have the same layouts and the same bits."""
    return _specs(first) == _specs(second) and all(
        first[path] is second[path] or identical(first[path], second[path]) for path in first
    )


def _specs(tensors: dict[str, torch.Tensor]) -> dict[str, TensorSpec]:
    return {path: TensorSpec.of(tensor) for path, tensor in tensors.items()}
