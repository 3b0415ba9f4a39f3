"""Runs the reference with one set of weights: as PyTorch would, and in float64."""

import copy
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from evolve.core.records import Precision
from evolve.fitness import precision
from evolve.fitness.arena import raw_bytes
from evolve.fitness.judge.inputs.quantisation import Quantisation, may_be_quantised, trace_quantisation
from evolve.fitness.judge.inputs.usage import Usage, trace_usage
from evolve.tensors import trees, weights
from evolve.tensors.output_layout import OutputLayout, output_layouts
from evolve.tensors.strides import laid_out_like
from evolve.tensors.tolerance import Answer, chunks

Mode = AbstractContextManager[Any] | None  # what the reference runs under


class EagerRun(NamedTuple):
    """What eager PyTorch gave: its outputs and overwritten inputs, and the outputs' layouts."""

    answer: Answer
    layouts: dict[str, OutputLayout]


class Oracle:
    """The reference with one set of weights."""

    def __init__(self, model: nn.Module, setting: Precision, device: torch.device) -> None:
        self.model = model
        self._precision = setting
        self._device = device
        self._double: nn.Module | None = None

    def with_weights(self, changed: Mapping[str, torch.Tensor]) -> "Oracle":
        """Return an oracle for a copy of the model, in which these weights are replaced."""
        if not changed:
            return self
        model = copy.deepcopy(self.model)
        for name, place in weights.named(model).items():
            if name in changed and not place.is_floating_point():  # they may be tried in a wider dtype
                place.data = place.data.to(changed[name].dtype)
        weights.copy_into(model, dict(changed), [])
        return Oracle(model, self._precision, self._device)

    def eager(self, inputs: list[Any], mode: Mode = None) -> EagerRun:
        """Run the reference as PyTorch would, on copies of the inputs."""
        given = trees.map_tensors(_copy, inputs)
        before, after = trees.tensors(inputs, "input"), trees.tensors(given, "input")
        versions = {path: tensor._version for path, tensor in after.items()}
        with mode or nullcontext():
            result = precision.run_eager(self.model, given, self._precision, self._device)
        outputs = trees.outputs(result, self._device)
        overwritten = {
            path: tensor
            for path, tensor in after.items()
            if _was_written(tensor, before[path], versions[path])
        }
        return EagerRun(outputs | overwritten, output_layouts(outputs, after, weights.named(self.model)))

    def usage(self, inputs: list[Any], data: Collection[str]) -> Usage:
        """Return what the reference does with its inputs. `data` are the paths of the real-valued ones."""
        given = trees.map_tensors(_copy, inputs)
        tensors, learned = trees.tensors(given, "input"), weights.learned(self.model)
        integers = {name: weight for name, weight in learned.items() if may_be_quantised(weight)}
        return trace_usage(
            lambda: precision.run_eager(self.model, given, self._precision, self._device),
            tensors | integers,
            [
                *(tensors[path] for path in data),
                *(learned[name] for name in learned.keys() - integers.keys()),
            ],
        )

    def quantisation(self, inputs: list[Any], masks: Collection[str]) -> Quantisation:
        """Return how the reference uses its quantised inputs and weights. `masks` are neither."""

        def traced(arguments: list[Any]) -> dict[str, torch.Tensor]:
            every = trees.tensors(arguments, "input") | weights.named(self.model)
            dense = {path: tensor for path, tensor in every.items() if tensor.layout == torch.strided}
            return {path: tensor for path, tensor in dense.items() if path not in masks}

        if not any(tensor.ndim and may_be_quantised(tensor) for tensor in traced(inputs).values()):
            return Quantisation()
        given = trees.map_tensors(_copy, inputs)
        return trace_quantisation(
            lambda: precision.run_eager(self.model, given, self._precision, self._device), traced(given)
        )

    def truth(self, inputs: list[Any], dtypes: dict[str, torch.dtype], mode: Mode = None) -> Answer:
        """Run the reference in float64. Narrower outputs are kept in float32, to halve their memory."""
        answer = self._in_float64(trees.map_tensors(_to_double, inputs), dtypes, mode)
        return {
            path: output.to(max(dtypes[path], torch.float32, key=_size))
            if output.is_floating_point()
            else output
            for path, output in answer.items()
        }

    def _in_float64(self, inputs: list[Any], paths: Collection[str], mode: Mode) -> Answer:
        if self._double is None:
            double = copy.deepcopy(self.model)
            weights.convert(double, self._device, torch.float64)
            self._double = double
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)  # for tensors that `forward` makes
        try:
            with mode or nullcontext():
                result = self._double(*inputs)
        finally:
            torch.set_default_dtype(usual)
        answer = trees.outputs(result, self._device) | trees.tensors(inputs, "input")
        return {path: answer[path] for path in paths}


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy with the same strides, since the outputs' strides follow from them."""
    return laid_out_like(tensor, tensor.clone())


def _was_written(copy: torch.Tensor, original: torch.Tensor, version: int) -> bool:
    """Return whether the reference wrote to an input, even if that changed no value.

    The version counter alone misses a write through `.data`, and counts a `squeeze_` too.
    """
    return (copy._version > version and copy.shape == original.shape) or not identical(copy, original)


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return whether two tensors are equal bit for bit, so that NaN equals NaN."""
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
