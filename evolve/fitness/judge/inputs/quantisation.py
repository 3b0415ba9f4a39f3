"""Finds the scales of quantised tensors, by following those tensors through the reference's operators.

Quantised values are 8-bit floats, 8-bit integers, or bits that are unpacked from wider integers. A scale is a
smaller tensor of positive floats that multiplies them, before or after a matmul.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from evolve.fitness.judge.inputs.distributions import Tensors, is_variable
from evolve.fitness.judge.inputs.usage import COPYING, READING_FIRST, dense_tensors, operator_name
from evolve.tensors.spec import is_float8

_MOVING = COPYING | READING_FIRST | {"copy", "index_put", "repeat_interleave"}
_UNPACKING = {"and", "bitwise_and", "rshift", "bitwise_right_shift"}
_OFFSETTING = {"add", "sub", "sum", "or", "bitwise_or", "xor", "bitwise_xor", "lshift", "bitwise_left_shift"}
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "int_mm", "grouped_mm", "convolution"}
_SCALED_MATMULS = {"scaled_mm", "scaled_mm_v2", "scaled_grouped_mm", "weight_int8pack_mm"}


@dataclass
class Quantisation:
    """How a reference uses quantised tensors."""

    scales: set[str] = field(default_factory=set)  # the paths of inputs, and the names of weights
    has_8_bit_matmul: bool = False  # both operands of some matmul are quantised


@dataclass(frozen=True)
class _Contents:
    """What a tensor holds."""

    elements: int = 0  # of the largest quantised or packed tensor that it comes from
    is_quantised: bool = False  # it holds quantised values, with or without their scales
    unscaled: int = 0  # how many scales it still lacks: two after a matmul of quantised operands
    factors: frozenset[str] = frozenset()  # the possible scales that it is a product of


def may_be_quantised(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has 8-bit floats or integers."""
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    return is_integer or is_float8(tensor.dtype)


def trace_quantisation(run: Callable[[], Any], tensors: Tensors) -> Quantisation:
    """Call `run`, which passes `tensors` to the reference. They must not include masks."""
    tracer = _QuantisationTracer(tensors)
    with tracer:
        run()
    return tracer.found


class _QuantisationTracer(TorchDispatchMode):
    """Follows quantised values and possible scales through each operator, and notes where they meet."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found = Quantisation()
        self._sizes = {path: tensor.numel() for path, tensor in tensors.items()}
        self._contents = WeakIdKeyDictionary()  # by storage, which a tensor shares with its views
        for path, tensor in tensors.items():
            if may_be_quantised(tensor):
                is_byte = tensor.itemsize == 1
                self._contents[tensor.untyped_storage()] = _Contents(tensor.numel(), is_byte, int(is_byte))
            elif is_variable(tensor) and tensor.numel() and bool((tensor > 0).all()):
                self._contents[tensor.untyped_storage()] = _Contents(factors=frozenset([path]))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if not op.is_view:
            storages = (tensor.untyped_storage() for tensor in dense_tensors([args, kwargs]))
            operands = [self._contents.get(storage, _Contents()) for storage in storages]
            contents = self._result_of(operator_name(op), operands) if operands else _Contents()
            for tensor in dense_tensors(result):
                is_rounded = is_float8(tensor.dtype) and not contents.is_quantised
                self._contents[tensor.untyped_storage()] = (
                    _Contents(tensor.numel(), True, 1) if is_rounded else contents
                )
        return result

    def _result_of(self, name: str, operands: list[_Contents]) -> _Contents:
        bare, elements = name.strip("_"), max(operand.elements for operand in operands)
        if name in _MOVING:
            return operands[0] if name in READING_FIRST and operands[0].factors else _merged(operands)
        if bare in ("mul", "div"):
            return self._product(operands)
        if bare in _UNPACKING and elements:
            return _Contents(elements, True, 1)
        if bare in _OFFSETTING:
            return replace(_merged(operands), factors=frozenset())
        if bare in _MATMULS | _SCALED_MATMULS:
            self.found.has_8_bit_matmul |= sum(operand.is_quantised for operand in operands) > 1
            if bare in _MATMULS:
                return _Contents(elements, False, sum(operand.unscaled for operand in operands))
            self.found.scales.update(*(operand.factors for operand in operands))
        return _Contents()

    def _product(self, operands: list[_Contents]) -> _Contents:
        """Return what a product holds, and note its scales."""
        if len(operands) == 1 or all(operand.factors for operand in operands):
            return _merged(operands)
        values, scale = sorted(operands[:2], key=lambda operand: bool(operand.factors))
        if not (values.unscaled and scale.factors):
            return _Contents()
        if any(self._sizes[path] >= values.elements for path in scale.factors):
            return _Contents()
        self.found.scales |= scale.factors
        return replace(values, unscaled=max(0, values.unscaled - len(scale.factors)))


def _merged(operands: list[_Contents]) -> _Contents:
    return _Contents(
        max(operand.elements for operand in operands),
        any(operand.is_quantised for operand in operands),
        max(operand.unscaled for operand in operands),
        frozenset().union(*(operand.factors for operand in operands)),
    )
