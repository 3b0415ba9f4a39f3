"""Finds out what the reference does with its inputs, by following them through its operators."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from evolve.fitness.judge.answers.choices import chosen_indices, named_arguments
from evolve.tensors import trees
from evolve.tensors.spec import is_float8

COPYING = {"_to_copy", "clone", "_unsafe_view", "cat", "stack", "repeat", "flip", "roll", "constant_pad_nd"}
_COMPUTING = {"copy", "sum", "cumsum", "mean", "mm", "bmm", "_int_mm", "amax", "amin", "floor_divide"}
READING_FIRST = {"index", "gather", "index_select", "embedding"}  # their first argument is only data
_DIVIDING = {"div", "floor_divide", "remainder", "fmod", "pow", "lshift", "rshift"}  # by their second
_TESTING = {"eq", "ne", "lt", "le", "gt", "ge", "logical_not", "logical_and", "logical_or"}
_NEGATIVE_TESTS = {("lt", 0), ("ge", 0), ("le", -1), ("gt", -1)}
# On a GPU, a bad argument of these trips an assertion that ends the whole CUDA context.
_ASSERTING = ("index", "gather", "scatter", "take", "put", "embedding", "nll_loss", "binary_cross_entropy")


@dataclass
class Usage:
    """What the reference does with its inputs. Each is given by its path, such as `input[1]`."""

    read: set[str] = field(default_factory=set)  # used in any way
    indices: set[str] = field(default_factory=set)  # used as an index, a size or a divisor
    tested: set[str] = field(default_factory=set)  # compared, or read by Python
    markers: dict[str, list[int]] = field(default_factory=dict)  # the values that it singles out
    choosing: set[str] = field(default_factory=set)  # operators such as topk, if their indices are used
    asserts: bool = False  # it calls an operator that checks its arguments on the device
    rounds: bool = False  # it rounds real-valued data to whole numbers, or to 8-bit floats
    float8_eps: float = 0.0  # that of the coarsest 8-bit float that it rounds to

    def only_computes_with(self, path: str) -> bool:
        """Return whether an input is used in arithmetic alone, and never as an index or in a test."""
        return path in self.read - self.indices - self.tested


@dataclass(frozen=True)
class _Provenance:
    """Where a tensor's values came from."""

    inputs: frozenset[str] = frozenset()
    is_copy: bool = False  # it holds an input's own values
    has_data: bool = False  # real-valued data went into it, so comparing it says nothing about an input
    choice: str | None = None  # the operator whose indices it holds


def trace_usage(
    run: Callable[[], Any], inputs: Mapping[str, torch.Tensor], data: Collection[torch.Tensor]
) -> Usage:
    """Call `run`, which passes `inputs` to the reference. `data` are its real-valued inputs and weights."""
    tracer = _UsageTracer()
    for path, tensor in inputs.items():
        tracer.origins[tensor.untyped_storage()] = _Provenance(frozenset([path]), is_copy=True)
    for tensor in data:
        tracer.origins[tensor.untyped_storage()] = _Provenance(has_data=True)
    with _HostReads(tracer), tracer:
        result = run()
    tracer.note_use(dense_tensors(result))
    return tracer.usage


class BoundsChecked(TorchDispatchMode):
    """Makes an index out of bounds raise an error, by first running on the CPU any op that may assert."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _may_assert(op):
            reads_floats = operator_name(op) == "binary_cross_entropy"

            def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
                is_data = tensor.is_floating_point() and not reads_floats
                return torch.empty_like(tensor, device="cpu") if is_data else tensor.to("cpu", copy=True)

            with suppress(NotImplementedError):  # the CPU lacks this dtype
                op(*trees.map_tensors(on_cpu, args), **trees.map_tensors(on_cpu, kwargs or {}))
        return op(*args, **kwargs or {})


class _UsageTracer(TorchDispatchMode):
    """Follows the inputs through each operator, and fills in a `Usage`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.usage = Usage()
        self.origins = WeakIdKeyDictionary()  # by storage, which a tensor shares with its views

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        operands, name = dense_tensors([args, kwargs]), operator_name(op)
        if op.is_view or name.endswith("_like") or name.startswith("new_"):
            return result
        self.usage.asserts = self.usage.asserts or _may_assert(op)
        self.note_use(operands)
        self._note_markers(name, named_arguments(op, args, kwargs))
        if name in (*_TESTING, "_local_scalar_dense") or (name == "_to_copy" and result.dtype == torch.bool):
            self.usage.tested |= self.inputs_behind(operands)
        else:
            self.usage.indices |= self.inputs_behind(_index_operands(op, args, operands, result))
        origins = [self._origin(tensor) for tensor in operands]
        merged = _Provenance(
            frozenset().union(*(origin.inputs for origin in origins)),
            name in COPYING and all(origin.is_copy or not origin.inputs for origin in origins),
            any(origin.has_data for origin in origins),
        )
        for tensor in dense_tensors(result):
            self.origins[tensor.untyped_storage()] = merged
        if merged.has_data and name in ("round", "_to_copy", "copy"):
            self._note_rounding(name, operands[-1].dtype, result.dtype)
        if (indices := chosen_indices(op, result)) is not None:
            self.origins[indices.untyped_storage()] = _Provenance(merged.inputs, False, merged.has_data, name)
        return result

    def inputs_behind(self, tensors: Iterable[torch.Tensor]) -> set[str]:
        """Return the inputs that these tensors were computed from, without any real-valued data."""
        return {
            path for origin in map(self._origin, tensors) if not origin.has_data for path in origin.inputs
        }

    def note_use(self, tensors: Iterable[torch.Tensor]) -> None:
        """Record that these tensors are read, with the inputs and the choices that they came from."""
        for origin in map(self._origin, tensors):
            self.usage.read |= origin.inputs
            self.usage.choosing |= {origin.choice} if origin.choice else set()

    def _note_rounding(self, name: str, source: torch.dtype, target: torch.dtype) -> None:
        is_narrowed = is_float8(target) and not is_float8(source)
        self.usage.rounds = self.usage.rounds or is_narrowed or name == "round"
        if is_narrowed:
            self.usage.float8_eps = max(self.usage.float8_eps, torch.finfo(target).eps)

    def _note_markers(self, name: str, arguments: Mapping[str, Any]) -> None:
        if "ignore_index" in arguments:
            labels, marker = arguments["target"], arguments["ignore_index"]
        elif name.startswith("_embedding_bag") and arguments["padding_idx"] >= 0:
            labels, marker = arguments["indices"], arguments["padding_idx"]
        elif name in _TESTING and type(other := arguments.get("other")) is int:
            labels = arguments["self"]
            marker = -1 if (name, other) in _NEGATIVE_TESTS else other if name in ("eq", "ne") else None
        else:
            return
        if marker is not None and self._origin(labels).is_copy:
            for path in self.inputs_behind([labels]):
                self.usage.markers[path] = list(dict.fromkeys([*self.usage.markers.get(path, []), marker]))

    def _origin(self, tensor: torch.Tensor) -> _Provenance:
        origin: _Provenance = self.origins.get(tensor.untyped_storage(), _Provenance())
        return origin


class _HostReads(TorchFunctionMode):
    """Notices the ways of reading a tensor that run no operator."""

    def __init__(self, tracer: _UsageTracer) -> None:
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("tolist", "numpy", "__array__", "data_ptr"):
            self._tracer.usage.tested |= self._tracer.inputs_behind(args[:1])
            self._tracer.note_use(args[:1])
        return function(*args, **kwargs or {})


def _index_operands(op: Any, args: Any, operands: list[torch.Tensor], result: Any) -> list[torch.Tensor]:
    """Return the integer operands that cannot take any value. An unknown operator may be indexing."""
    name = operator_name(op).strip("_").replace("bitwise_left_", "l").replace("bitwise_right_", "r")
    if name in _DIVIDING:
        suspects = [] if result.is_floating_point() else dense_tensors(args[1:])
    elif (
        torch.Tag.pointwise in op.tags
        or operator_name(op) in COPYING | _COMPUTING
        or name in ("and", "or", "xor")
    ):
        suspects = []
    else:
        suspects = operands[1:] if name in READING_FIRST else operands
    return [tensor for tensor in suspects if not tensor.is_floating_point() and tensor.dtype != torch.bool]


def _may_assert(op: Any) -> bool:
    return operator_name(op).lstrip("_").startswith(_ASSERTING)


def operator_name(op: Any) -> str:
    """Return an operator's name, which its in-place form shares."""
    return str(op.overloadpacket.__name__).rstrip("_")


def dense_tensors(tree: Any) -> list[torch.Tensor]:
    """Return the tensors in a tree, but for sparse ones."""
    return [tensor for tensor in trees.tensors(tree, "").values() if tensor.layout == torch.strided]
