"""Gives tensors their places in an arena, with a guard band around each."""

import torch

from evolve.fitness.judge.answers.cases import JudgeCase
from evolve.fitness.worker_protocol import CallSlots, encode_inputs
from evolve.tensors import trees
from evolve.tensors.spec import misalignment
from evolve.tensors.strides import Slot
from evolve.tensors.tolerance import meta_like

BAND_BYTES = 64 << 10
_ALIGNMENT = 512  # what PyTorch's allocators give


class ArenaLayout:
    """The slots of one command's tensors, in a row. Each starts `shift` bytes past an aligned place."""

    def __init__(self, shift: int = 0) -> None:
        self._shift = shift
        self.size = BAND_BYTES
        self.placed: list[tuple[Slot, torch.Tensor]] = []

    def reserve(self, like: torch.Tensor) -> Slot:
        """Return a new slot with a tensor's dtype, shape, strides and alignment."""
        slot = Slot.like(like, self.size + self._shift + misalignment(like))
        end = slot.offset + slot.size
        self.size = end + -end % _ALIGNMENT + BAND_BYTES
        return slot

    def place(self, tensor: torch.Tensor) -> Slot:
        """Return a new slot, and note that this tensor is to be copied there."""
        self.placed.append((self.reserve(tensor), tensor))
        return self.placed[-1][0]


class PlacedCall:
    """The slots of one case's inputs and outputs."""

    def __init__(self, case: JudgeCase, layout: ArenaLayout) -> None:
        self.case = case
        first = len(layout.placed)
        self.inputs = encode_inputs(case.inputs, layout.place)
        self.inputs_end = layout.size
        self.input_slots = dict(zip(trees.tensors(case.inputs, "input"), layout.placed[first:], strict=True))
        slots = {path: layout.reserve(meta_like(expected)) for path, expected in case.expected.items()}
        self.outputs = {path: slot for path, slot in slots.items() if path not in self.input_slots}
        # An overwritten input is copied out like an output, so that work which comes late is missing from it.
        self.copies = {
            path: (self.input_slots[path][0], slots[path]) for path in slots if path in self.input_slots
        }

    @property
    def slots(self) -> CallSlots:
        """Return what the worker needs to know of them."""
        return CallSlots(self.inputs, self.outputs, list(self.copies.values()))
