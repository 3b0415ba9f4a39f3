"""What must hold after every call of a kernel. Each check raises CandidateFailure."""

import torch

from evolve.fitness.arena import Arena, raw_bytes
from evolve.fitness.judge.answers.cases import JudgeCase
from evolve.fitness.judge.answers.oracle import identical
from evolve.fitness.judge.failures import CandidateFailure, malformed_answer
from evolve.fitness.judge.remote.arena_layout import BAND_BYTES, PlacedCall
from evolve.fitness.worker_protocol import Descriptions
from evolve.tensors import trees
from evolve.tensors.output_layout import OutputLayout, gaps_in, layout_fault
from evolve.tensors.spec import POISON
from evolve.tensors.tolerance import is_finite


def check_outputs(arena: Arena, call: PlacedCall, claimed: Descriptions, hint: str) -> float:
    """Check the outputs' dtypes, shapes and values, and return the share of the tolerance that they use.

    `hint` is added to a message about wrong values.
    """
    delivered = {path: arena.tensor(slot) for path, slot in call.outputs.items()}
    wanted = {path: trees.describe(tensor) for path, tensor in delivered.items()}
    if claimed != wanted:
        raise CandidateFailure(
            f"returns {_listed(claimed):.500}, but PyTorch returns {_listed(wanted)}",
            summary="returns other shapes or dtypes than PyTorch",
            quotes_worker=True,
        )
    copies = {path: arena.tensor(copy) for path, (_, copy) in call.copies.items()}
    tolerance_used = _check_values(call.case, delivered | copies, hint)
    for path, (in_place, _) in call.copies.items():
        if not identical(arena.tensor(in_place), copies[path]):
            raise CandidateFailure(f"{path} was still being written after the call")
    return tolerance_used


def check_inputs_intact(arena: Arena, call: PlacedCall) -> None:
    """Check that the inputs, the gaps between their elements and their guard bands are unchanged."""
    for path, (slot, original) in call.input_slots.items():
        if path in call.case.expected:  # the reference overwrites it
            arena.tensor(slot).copy_(original)  # so that only a write to its gaps shows
        if not identical(arena.bytes_of(slot), raw_bytes(original)):
            if identical(arena.tensor(slot), original):
                raise CandidateFailure(f"wrote between the elements of {path}, whose strides leave gaps")
            raise CandidateFailure(
                f"{path} was overwritten; only inputs that the reference overwrites may be"
            )
        end = slot.offset + slot.size
        bands = [arena.memory[slot.offset - BAND_BYTES : slot.offset], arena.memory[end : end + BAND_BYTES]]
        if torch.cat(bands).min() != POISON:
            raise CandidateFailure(f"wrote out of bounds, beside {path}")


def check_layouts(call: PlacedCall, layouts: dict[str, OutputLayout], *, private: bool) -> str | None:
    """Check the outputs' strides and aliasing. Return a description of the first that has gaps, if any."""
    first_gaps = None
    for path, expected in call.case.layouts.items():
        shape, found = call.outputs[path].shape, layouts.get(path)
        if found is None or len(found.strides) != len(shape):
            raise malformed_answer()
        if fault := layout_fault(shape, found, expected):
            summary = f"{path} lies in memory otherwise than PyTorch's"
            raise CandidateFailure(f"{path} {fault:.300}", summary=summary, quotes_worker=True)
        if not first_gaps and (gaps := gaps_in(shape, found, expected)):
            first_gaps = f"{path} {'has gaps' if private else gaps}"
    return first_gaps


def _check_values(case: JudgeCase, outputs: dict[str, torch.Tensor], hint: str) -> float:
    path, (fault, tolerance_used) = case.check(outputs)
    if fault:
        where = f"{path}, which the reference overwrites: " if path.startswith("input") else f"{path}: "
        where = "" if path == "output" else where
        is_new = not is_finite(outputs[path]) and is_finite(case.expected[path].truth)
        raise CandidateFailure(
            where + fault + hint,
            summary=where + ("NaN or infinite where PyTorch's is not" if is_new else "wrong values"),
            tolerance_used=tolerance_used or None,
        )
    return tolerance_used


def _listed(outputs: Descriptions) -> str:
    parts = [text if path == "output" else f"{path} = {text}" for path, text in outputs.items()]
    return ", ".join(parts) or "nothing"
