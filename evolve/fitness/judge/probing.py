"""Checks kernels at sizes that a problem's ranges allow, and that it does not list."""

import random
import time
from collections import deque
from collections.abc import Sequence

import torch

from evolve.errors import UsageError
from evolve.fitness import modules
from evolve.fitness.judge.contestant import Contestant
from evolve.fitness.judge.reference import Reference
from evolve.fitness.judge.remote import Failure
from evolve.fitness.judge.stages import stage
from evolve.fitness.problem import FILE_NAME
from evolve.fitness.shapes import Ranges, ShapeSpec
from evolve.records import UNLISTED, Stage

_TRAPS_KEPT = 4
_SWEEP_SECONDS = 30
_FEWEST_SWEPT = 32
_FEW_OUTPUTS = 64
_NEAR_MISS = 1000  # times the limit


class Prober:
    def __init__(self, ranges: Ranges, references: Sequence[Reference]) -> None:
        self.notes: tuple[str, ...] = ()
        self._ranges = ranges
        self._references = references
        self._rng = random.Random()  # unseeded, so that no kernel can be written for these sizes
        self._traps: deque[ShapeSpec] = deque(maxlen=_TRAPS_KEPT)  # a kernel's children inherit its faults

    def largest_bytes(self) -> int:
        """Runs the reference at the ends and a few sizes between, and refuses ranges that it cannot take."""
        sizes = [0]
        for shape in self._ranges.ends() + self._ranges.sample(self._rng):
            try:
                sizes.append(self._references[shape.index].at(shape).bytes)
            except Exception as error:  # noqa: BLE001 - a problem file may raise anything
                raise UsageError(
                    f"the reference fails at {shape.label}, so narrow get_ranges or give it a step: "
                    f"{modules.explain(error, FILE_NAME)}"
                ) from None
        return max(sizes)

    def sample(self, contestant: Contestant) -> int:
        """For every kernel. Returns the number of shapes that it was checked at."""
        shapes = [*self._traps, *self._ranges.ends(), *self._ranges.sample(self._rng)]
        return sum(self._probe(contestant, shape) for shape in {one.label: one for one in shapes}.values())

    def sweep(self, contestant: Contestant, source: str) -> int:
        """For a kernel that is about to win."""
        deadline, checked = time.monotonic() + _SWEEP_SECONDS, 0
        for shape in self._ranges.sweep(source, self._rng):
            checked += self._probe(contestant, shape)
            if checked >= _FEWEST_SWEPT and time.monotonic() > deadline:
                break
        return checked

    def _probe(self, contestant: Contestant, shape: ShapeSpec) -> bool:
        """False if the reference has no answer there."""
        try:
            reference = self._references[shape.index].at(shape)
        except (torch.AcceleratorError, torch.OutOfMemoryError, MemoryError):
            raise  # a fault of the harness
        except Exception as error:
            if shape in self._ranges.ends():  # it had one at the start
                raise
            self.notes = (
                f"not checked at sizes where the reference fails, such as {shape.label}: "
                f"{modules.explain(error, FILE_NAME):.200}",
            )
            return False
        contestant.renew_time_to_build()  # a kernel may be compiled anew for each size
        with stage(Stage.SHAPES):
            try:
                _call(contestant, reference)
            except Failure as failure:
                failure.args = (f"{UNLISTED}: {failure}",)
                if shape not in self._traps:
                    self._traps.append(shape)
                raise
        return True


def _call(contestant: Contestant, reference: Reference) -> None:
    case = reference.case(reference.stability[0])
    try:
        contestant.call(reference, case)
    except Failure as failure:
        # With few outputs, one that cancels to nearly zero by chance sets a limit that no kernel can meet.
        few = any(one.truth.numel() <= _FEW_OUTPUTS for one in case.expected.values())
        if not (few and 1 < (failure.tolerance_used or 0) < _NEAR_MISS):
            raise
        for _ in range(2):
            contestant.call(reference, case := reference.own_case())
    contestant.call_guarded(reference, case)
