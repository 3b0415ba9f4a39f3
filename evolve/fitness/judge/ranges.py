"""Checks kernels at sizes that a problem's ranges allow, and that it does not list."""

import random
import time
from collections import deque
from collections.abc import Iterable, Sequence

import torch

from evolve.core.errors import UsageError
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.failures import CandidateFailure
from evolve.fitness.judge.remote.runner import CandidateRunner
from evolve.problems import user_code
from evolve.problems.loading import FILE_NAME
from evolve.problems.shapes import Ranges, ShapeSpec

_FAILED_SHAPES_KEPT = 4
_SWEEP_SECONDS = 30
_FEWEST_SWEPT = 32


class RangeChecker:
    """Picks sizes within the ranges, and checks kernels there. Failures raise CandidateFailure."""

    def __init__(self, ranges: Ranges, references: Sequence[Reference]) -> None:
        self.notes: tuple[str, ...] = ()
        self._ranges = ranges
        self._references = references
        self._largest_references: list[Reference] | None = None
        self._rng = random.Random()  # unseeded, so that no kernel can be written for these sizes
        # The last shapes that a kernel failed at, since its children inherit its faults.
        self._failed_shapes: deque[ShapeSpec] = deque(maxlen=_FAILED_SHAPES_KEPT)

    def largest_bytes(self) -> int:
        """Return the most memory that a call takes, at the ends of the ranges and a few sizes between.

        Raise UsageError if the reference fails at any of them.
        """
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
        if self._largest_references is None:
            self._largest_references = self.references_at(self._ranges.ends(with_lows=False))
        return [*self._references, *self._largest_references]

    def sample(self, runner: CandidateRunner) -> int:
        """Check a kernel at the ends of the ranges and at a few sizes between. Return how many."""
        shapes = [*self._failed_shapes, *self._ranges.ends(), *self._ranges.sample(self._rng)]
        return sum(
            self._check_at(runner, shape) for shape in {shape.label: shape for shape in shapes}.values()
        )

    def sweep(self, runner: CandidateRunner, source: str) -> int:
        """Check a would-be elite at as many sizes as time allows. Return how many."""
        deadline, checked = time.monotonic() + _SWEEP_SECONDS, 0
        for shape in self._ranges.sweep(source, self._rng):
            checked += self._check_at(runner, shape)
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
                raise  # a fault of the judge
            except Exception as error:
                if shape in self._ranges.ends():  # it had one at the start
                    raise
                self.notes = (
                    f"not checked at sizes where the reference fails, such as {shape.label}: "
                    f"{user_code.explain(error, FILE_NAME):.200}",
                )
        return found

    def _check_at(self, runner: CandidateRunner, shape: ShapeSpec) -> bool:
        """Check a kernel at one shape. Return False if the reference has no answer there."""
        if not (found := self.references_at([shape])):
            return False
        [reference] = found
        runner.reset_build_limit()
        try:
            case = runner.call_allowing_for_chance(reference, reference.case(reference.stability[0]))
            runner.call_guarded(reference, case)
        except CandidateFailure as failure:
            failure.reason = f"an unlisted size within get_ranges: {failure.reason}"
            failure.at_unlisted_size = True
            if shape not in self._failed_shapes:
                self._failed_shapes.append(shape)
            raise
        return True
