"""Checks kernels at sizes that a problem's ranges allow, and that it does not list."""

import random
import time
from collections import deque
from collections.abc import Iterable, Sequence

import torch

from evolve.core.errors import UsageError
from evolve.core.records import UNLISTED, Stage
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.remote import CandidateFailure
from evolve.fitness.judge.runner import CandidateRunner
from evolve.fitness.judge.stages import call_allowing_for_chance, stage
from evolve.problems import user_code
from evolve.problems.loading import FILE_NAME
from evolve.problems.shapes import Ranges, ShapeSpec

_TRAPS_KEPT = 4
_SWEEP_SECONDS = 30
_FEWEST_SWEPT = 32


class RangeChecker:
    def __init__(self, ranges: Ranges, references: Sequence[Reference]) -> None:
        self.notes: tuple[str, ...] = ()
        self._ranges = ranges
        self._references = references
        self._tops: list[Reference] | None = None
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
                    f"{user_code.explain(error, FILE_NAME)}"
                ) from None
        return max(sizes)

    def hard_references(self) -> list[Reference]:
        """Return where the hard cases are tried: at the listed shapes, and at the top of each range."""
        if self._tops is None:
            self._tops = self.references_at(self._ranges.ends(with_lows=False))
        return [*self._references, *self._tops]

    def sample(self, runner: CandidateRunner) -> int:
        """For every kernel. Returns the number of shapes that it was checked at."""
        shapes = [*self._traps, *self._ranges.ends(), *self._ranges.sample(self._rng)]
        return sum(self._probe(runner, shape) for shape in {one.label: one for one in shapes}.values())

    def sweep(self, runner: CandidateRunner, source: str) -> int:
        """For a kernel that is about to win."""
        deadline, checked = time.monotonic() + _SWEEP_SECONDS, 0
        for shape in self._ranges.sweep(source, self._rng):
            checked += self._probe(runner, shape)
            if checked >= _FEWEST_SWEPT and time.monotonic() > deadline:
                break
        return checked

    def references_at(self, shapes: Iterable[ShapeSpec], spare_bytes: int = 0) -> list[Reference]:
        """Return the reference at each of the shapes where it has an answer."""
        found = []
        for shape in shapes:
            try:
                found.append(self._references[shape.index].at(shape, spare_bytes))
            except (torch.AcceleratorError, torch.OutOfMemoryError, MemoryError):
                raise  # a fault of the harness
            except Exception as error:
                if shape in self._ranges.ends():  # it had one at the start
                    raise
                self.notes = (
                    f"not checked at sizes where the reference fails, such as {shape.label}: "
                    f"{user_code.explain(error, FILE_NAME):.200}",
                )
        return found

    def _probe(self, runner: CandidateRunner, shape: ShapeSpec) -> bool:
        """False if the reference has no answer there."""
        if not (found := self.references_at([shape])):
            return False
        [reference] = found
        runner.renew_time_to_build()  # a kernel may be compiled anew for each size
        with stage(Stage.SHAPES):
            try:
                case = call_allowing_for_chance(runner, reference, reference.case(reference.stability[0]))
                runner.call_guarded(reference, case)
            except CandidateFailure as failure:
                failure.args = (f"{UNLISTED}: {failure}",)
                if shape not in self._traps:
                    self._traps.append(shape)
                raise
        return True
