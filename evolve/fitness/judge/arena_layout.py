"""Gives tensors their places in an arena, with a guard band around each input."""

from collections.abc import Mapping
from typing import Any

import torch

from evolve.core.errors import UsageError
from evolve.fitness.judge.answers.cases import JudgeCase
from evolve.fitness.wire import Message
from evolve.tensors import trees
from evolve.tensors.strides import Slot, misalignment
from evolve.tensors.tolerance import blank

BAND_BYTES = 64 << 10
_ALIGNMENT = 512  # what PyTorch's allocators give


class ArenaLayout:
    def __init__(self) -> None:
        self.size = BAND_BYTES
        self.placed: list[tuple[Slot, torch.Tensor]] = []

    def reserve(self, like: torch.Tensor) -> Slot:
        slot = Slot.like(like, self.size + misalignment(like))
        end = slot.offset + slot.size
        self.size = end + -end % _ALIGNMENT + BAND_BYTES
        return slot

    def place(self, tensor: torch.Tensor) -> Slot:
        self.placed.append((self.reserve(tensor), tensor))
        return self.placed[-1][0]

    def encode(self, tree: Any) -> Message:
        """Place the tensors of a tree, and describe it for the worker."""
        if isinstance(tree, torch.Tensor):
            return {"tensor": self.place(tree)}
        if isinstance(tree, Mapping):
            return {"dict": [(key, self.encode(value)) for key, value in tree.items()]}
        if isinstance(tree, list | tuple):
            return {"list" if isinstance(tree, list) else "tuple": [self.encode(item) for item in tree]}
        if isinstance(tree, torch.dtype):
            return {"dtype": str(tree).removeprefix("torch.")}
        if not isinstance(tree, bool | int | float | str | None):
            raise UsageError(
                f"get_inputs returns a {type(tree).__name__}; use tensors, numbers, strings and dtypes"
            )
        return {"value": tree}


class PlacedCall:
    """The places of one case's inputs and outputs."""

    def __init__(self, case: JudgeCase, layout: ArenaLayout) -> None:
        self.case = case
        first = len(layout.placed)
        self.inputs = layout.encode(case.inputs)
        self.inputs_end = layout.size
        self.input_slots = dict(zip(trees.tensors(case.inputs, "input"), layout.placed[first:], strict=True))
        slots = {path: layout.reserve(blank(expected)) for path, expected in case.expected.items()}
        self.outputs = {path: slot for path, slot in slots.items() if path not in self.input_slots}
        # An overwritten input is copied out like an output, so that work which comes late is missing from it.
        self.copies = {
            path: (self.input_slots[path][0], slots[path]) for path in slots if path in self.input_slots
        }

    @property
    def message(self) -> Message:
        return {"inputs": self.inputs, "outputs": self.outputs, "copies": list(self.copies.values())}
