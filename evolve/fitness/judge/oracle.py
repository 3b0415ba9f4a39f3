"""Runs the reference with one set of weights: as PyTorch would, and in float64."""

import copy
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn

from evolve.fitness import precision, trees, weights
from evolve.fitness.arena import raw_bytes
from evolve.fitness.judge import families
from evolve.fitness.judge.tolerance import chunks
from evolve.records import Precision

Answer = dict[str, torch.Tensor]  # the outputs, and any input that the reference overwrites
_TIE_BREAKS = 12


class Oracle:
    def __init__(self, model: nn.Module, setting: Precision, device: torch.device) -> None:
        self.model = model
        self._precision = setting
        self._device = device
        self._double: nn.Module | None = None

    def eager(self, inputs: list[Any]) -> Answer:
        return self._eager(inputs)[0]

    def survey(self, inputs: list[Any]) -> tuple[Answer, int]:
        """The answer, and the bytes that were written for it. An input that is only handed back has none."""
        answer, given = self._eager(inputs)
        theirs = {one.untyped_storage().data_ptr() for one in given.values()}
        return answer, sum(
            one.nbytes
            for path, one in answer.items()
            if path in given or one.untyped_storage().data_ptr() not in theirs
        )

    def _eager(self, inputs: list[Any]) -> tuple[Answer, Answer]:
        """The answer, and the copies of the inputs that the reference was given."""
        given = trees.map_tensors(torch.clone, inputs)
        result = precision.run_eager(self.model, given, self._precision, self._device)
        before, after = trees.tensors(inputs, "input"), trees.tensors(given, "input")
        overwritten = {path: one for path, one in after.items() if _was_written(one, before[path])}
        return trees.outputs(result, self._device) | overwritten, after

    def truth(self, inputs: list[Any], dtypes: dict[str, torch.dtype]) -> Answer:
        """Computed in float64. It is kept in float32 unless the output is float64, to halve its memory."""
        answer = self._in_float64(trees.map_tensors(_to_double, inputs), dtypes)
        return {
            path: one.to(max(dtypes[path], torch.float32, key=_size)) if one.is_floating_point() else one
            for path, one in answer.items()
        }

    def tied(self, inputs: list[Any], path: str, answer: torch.Tensor) -> torch.Tensor:
        """Which elements of an integer output change when the inputs move within their rounding."""
        tied = torch.zeros_like(answer, dtype=torch.bool)
        generator = torch.Generator(self._device)
        for seed in range(_TIE_BREAKS):
            for sign in (1, -1):  # what wins a tie one way loses it the other
                generator.manual_seed(seed)
                moved = trees.map_tensors(partial(families.jitter, generator=generator, sign=sign), inputs)
                other = self._in_float64(trees.map_tensors(_to_double, moved), [path])[path]
                if other.shape == answer.shape:
                    tied |= other != answer
        return tied

    def _in_float64(self, inputs: list[Any], paths: Collection[str]) -> Answer:
        if self._double is None:
            double = copy.deepcopy(self.model)
            weights.convert(double, self._device, torch.float64)
            self._double = double
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)  # for tensors that `forward` makes
        try:
            answer = trees.outputs(self._double(*inputs), self._device) | trees.tensors(inputs, "input")
        finally:
            torch.set_default_dtype(usual)
        return {path: answer[path] for path in paths}


def _was_written(copy: torch.Tensor, original: torch.Tensor) -> bool:
    """A write may happen to change nothing. Versions miss one through `.data`, and count a `squeeze_` too."""
    return bool(copy._version and copy.shape == original.shape) or not identical(copy, original)


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bit for bit, so NaN equals NaN."""
    if not (a.is_contiguous() and b.is_contiguous()):
        a, b = a.contiguous(), b.contiguous()
    a, b = raw_bytes(a), raw_bytes(b)
    if not any(number % 8 for number in (len(a), len(b), a.storage_offset(), b.storage_offset())):
        a, b = a.view(torch.int64), b.view(torch.int64)
    return len(a) == len(b) and all(torch.equal(*pair) for pair in chunks(a, b))


def _size(dtype: torch.dtype) -> int:
    return dtype.itemsize


def _to_double(tensor: torch.Tensor) -> torch.Tensor:
    wide = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else None
    return tensor.to(dtype=wide, copy=True)
