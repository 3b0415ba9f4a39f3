"""Finds the way of breaking ties under which a kernel's outputs are right, if there is one.

The reference is run again with other choices. Rows choose independently, so each keeps the run that suits it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from evolve.fitness.judge.answers.choices import BreakTies, Choice
from evolve.tensors.tolerance import Answer, Expected, KeepsNaN, first_fault, widened

_MOST_RUNS = 256
_MOST_OUTCOMES = 16  # of a row, for that many runs to have met each of them
_RUNS_TO_SHOW_A_TIE = 32
_WORTH_A_SEARCH = 0.25  # of the limit on a row's largest error


@dataclass(frozen=True)
class Ties:
    """The choices that a case's reference made, and a way to run it with others."""

    choices: Sequence[Choice]  # eager's, which the expected outputs follow
    run: Callable[[BreakTies], Answer]

    def resolve(self, expected: Mapping[str, Expected], outputs: Answer) -> dict[str, Expected]:
        """Return the expected outputs under the valid choices that come closest to the kernel's."""
        outputs = {path: widened(output) for path, output in outputs.items()}
        guides = {
            number: outputs[path]
            for number, choice in enumerate(self.choices)
            for path, wanted in expected.items()
            if not wanted.dtype.is_floating_point and _holds(wanted.truth, choice.indices)
        }
        search = _Search(self.choices, expected, outputs)
        for runs in range(1, _MOST_RUNS + 1):
            mode = BreakTies(self.choices, runs - 1, guides)
            search.add(self.run(mode), mode.picked)
            if runs.bit_count() == 1:
                closest = search.closest()
                is_hopeless = runs >= _RUNS_TO_SHOW_A_TIE and search.has_a_wrong_row_with_no_tie()
                if is_hopeless or not first_fault(closest, outputs)[1].fault:
                    break
        return closest


class _Search:
    """Keeps, for each row, the run of the reference that is closest to the kernel's outputs."""

    def __init__(self, choices: Sequence[Choice], expected: Mapping[str, Expected], outputs: Answer) -> None:
        self._expected = expected
        self._outputs = outputs
        self._last = choices[-1]
        self._rows = math.gcd(*(choice.rows for choice in choices))
        self._by_row = [path for path in expected if self._has_rows(outputs[path])]
        self._best = {path: wanted.truth for path, wanted in expected.items()}
        self._lowest: Answer = {}
        self._highest: Answer = {}
        self._excess = self._row_excess(self._best)
        self._searched = self._excess > _WORTH_A_SEARCH
        self._outcomes: list[torch.Tensor] = []  # for each run, a checksum of each searched row

    def add(self, answer: Answer, picked: Sequence[torch.Tensor]) -> None:
        """Take in the answer of another run, with the indices that it picked.

        Those tell outcomes apart too. With sparse values, many choices give one answer and a few give rare
        ones, so a small number of answers does not show that all have been met.
        """
        if any(answer[path].shape != truth.shape for path, truth in self._best.items()):
            return
        answer = {path: widened(answer[path]).to(truth.dtype) for path, truth in self._best.items()}
        for path, values in answer.items():
            self._lowest[path] = torch.minimum(self._lowest.get(path, values), values)
            self._highest[path] = torch.maximum(self._highest.get(path, values), values)
        excess, checksums = self._row_excess(answer), self._excess.new_zeros(self._rows, dtype=torch.float64)
        is_better = excess < self._excess
        for path in self._by_row:
            self._best[path] = answer[path].where(self._spread_over(is_better, path), self._best[path])
            checksums += _checksums(self._as_rows(answer[path]))
        for indices in picked:
            checksums += _checksums(indices.reshape(self._rows, -1))
        self._excess = torch.minimum(self._excess, excess)
        self._outcomes.append(checksums[self._searched])

    def closest(self) -> dict[str, Expected]:
        """Return the best truth so far. Where the choices are too many to try, it is only bounded."""
        truths, is_open = dict(self._best), (self._excess > 1) & (self._outcome_counts() > _MOST_OUTCOMES)
        for path in self._lowest:
            lowest, highest = self._lowest[path].double(), self._highest[path].double()
            margin = (highest - lowest).nan_to_num(0, 0, 0)
            if path in self._by_row:
                margin = self._spread_over(self._as_rows(margin).amax(1), path)
            output = self._outputs[path].double()
            bounded = output.where(output.isfinite(), lowest).clamp(lowest - margin, highest + margin)
            is_bounded = self._spread_over(is_open, path) if path in self._by_row else margin >= 0
            truths[path] = bounded.to(truths[path].dtype).where(is_bounded, truths[path])
        return {
            path: replace(wanted, truth=truths[path].contiguous()) for path, wanted in self._expected.items()
        }

    def has_a_wrong_row_with_no_tie(self) -> bool:
        """Return whether some row is wrong, and the same in every run, so that no search can help."""
        return bool(((self._excess > 1) & (self._outcome_counts() <= 1)).any())

    def _outcome_counts(self) -> torch.Tensor:
        counts = torch.zeros_like(self._searched, dtype=torch.int64)
        if self._outcomes:
            counts[self._searched] = 1 + (torch.stack(self._outcomes).sort(0).values.diff(dim=0) > 0).sum(0)
        return counts

    def _row_excess(self, answer: Answer) -> torch.Tensor:
        """Return each row's largest error over its limit, were this answer the truth."""
        worst = torch.zeros(self._rows, device=self._last.indices.device)
        for path in self._by_row:
            expected = self._expected[path]
            assert not isinstance(expected, KeepsNaN)
            excess = expected.excess(self._outputs[path], answer[path])
            worst = torch.maximum(worst, self._as_rows(excess).amax(1).float())
        return worst

    def _has_rows(self, output: torch.Tensor) -> bool:
        """Return whether an output's leading axes run over the rows. A wrong guess only slows the search."""
        shape = self._rows_first(output).shape
        return bool(shape.numel()) and any(
            shape[:axes].numel() == self._rows for axes in range(len(shape) + 1)
        )

    def _rows_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a view with the axis of the choice last, if the tensor has one."""
        dim, scores = self._last.arguments.get("dim"), self._last.scores
        if dim is None or not tensor.ndim or tensor.ndim != scores.ndim:
            return tensor
        moved = tensor.movedim(dim, -1)
        return moved if moved.shape[:-1] == scores.movedim(dim, -1).shape[:-1] else tensor

    def _as_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._rows_first(tensor).reshape(self._rows, -1)

    def _spread_over(self, by_row: torch.Tensor, path: str) -> torch.Tensor:
        """Return a tensor of an output's shape, in which each element has its row's value."""
        spread = by_row.new_empty(self._outputs[path].shape)
        view = self._rows_first(spread)
        view.copy_(by_row[:, None].expand(-1, spread.numel() // self._rows).reshape(view.shape))
        return spread


def _checksums(rows: torch.Tensor) -> torch.Tensor:
    weights = torch.linspace(1, 2, rows.shape[1], dtype=torch.float64, device=rows.device).exp()
    return rows.double().nan_to_num(0, 0, 0) @ weights


def _holds(output: torch.Tensor, indices: torch.Tensor) -> bool:
    return output.numel() == indices.numel() and torch.equal(output.flatten().long(), indices.flatten())
