"""Describes a kernel's recorded calls, and reads and writes calls.pt, which holds them."""

import numbers
import pickle
import re
import warnings
from collections.abc import Mapping, Sequence
from inspect import Signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import torch
from torch.utils import _pytree as pytree

from evolve.core.errors import UsageError
from evolve.problems.recording.sampling import SampleProposal, Sampler
from evolve.problems.recording.values import Integers, Values, combined, summarise
from evolve.problems.samples import Blobs, StoredTensor, blobs_of
from evolve.tensors.spec import TensorSpec, dtype_name

_FORMAT = "evolve calls 2"
_FORMATS = ("evolve calls 1", _FORMAT)  # the first has no samples
_ALWAYS_READ = 1000  # calls
_SMALL = 1 << 16  # elements
Natural = Annotated[int, msgspec.Meta(ge=0)]
# A file's names end up in the code of a problem, so they must be identifiers.
Identifier = Annotated[str, msgspec.Meta(pattern=r"^[^\W\d]\w*\Z")]


class RecordedTensor(msgspec.Struct, frozen=True, tag="Tensor"):
    """A `TensorSpec` as calls.pt stores it."""

    dtype: Identifier
    shape: tuple[Natural, ...]
    strides: tuple[Natural, ...]
    offset: Natural  # in elements, past an aligned address

    @classmethod
    def of(cls, spec: TensorSpec) -> Self:
        """Return the stored form of a spec."""
        return cls(dtype_name(spec.dtype), spec.shape, spec.strides, spec.misalignment // spec.dtype.itemsize)


class Dtype(msgspec.Struct, frozen=True, tag="Dtype"):
    """An argument that is a `torch.dtype`."""

    name: Identifier


class Items(msgspec.Struct, frozen=True, tag="Items"):
    """An argument that is a list, a tuple or a dict. It is a pytree node."""

    is_list: bool
    items: "tuple[Node, ...]"
    keys: tuple[str | int, ...] | None = None  # of a dict


Leaf = RecordedTensor | Dtype | bool | int | float | str | None
Node = Leaf | Items
pytree.register_pytree_node(
    Items,
    lambda node: (list(node.items), (node.is_list, node.keys)),
    lambda items, context: Items(context[0], tuple(items), context[1]),
)


class Arguments(msgspec.Struct, frozen=True):
    """A call's arguments, without the values in its tensors."""

    positional: tuple[Node, ...]
    keywords: tuple[tuple[Identifier, Node], ...] = ()


class CallSample(msgspec.Struct, frozen=True):
    """The real values of one call."""

    tensors: tuple[StoredTensor, ...]
    is_typical: bool  # it was drawn at random, and not kept for being extreme


class RecordedCall(msgspec.Struct):
    """All calls with the same arguments, with a summary of their tensors' values."""

    arguments: Arguments
    values: list[Values | None]  # for each tensor
    count: Annotated[int, msgspec.Meta(gt=0)] = 1
    samples: list[CallSample] = []


class Recording(NamedTuple):
    """The contents of calls.pt."""

    calls: list[RecordedCall]
    blobs: Blobs  # of the samples


class Reading(NamedTuple):
    """What was read from one call's arguments, before the call was made."""

    call: RecordedCall
    proposal: SampleProposal | None


class Unrecordable(Exception):
    """An argument holds something that calls.pt cannot describe."""

    def __init__(self, argument: int | str, what: str) -> None:
        self.argument = argument  # its position or its keyword
        self.what = what

    def explain(self, names: Sequence[str]) -> str:
        """Return the message for the user. `names` are the function's positional parameters."""
        at = self.argument
        name = (
            f"'{at}'" if isinstance(at, str) else f"'{names[at]}'" if at < len(names) else f"number {at + 1}"
        )
        return (
            f"the argument {name} holds {self.what}, which cannot be recorded; use dense tensors, numbers, "
            "strings, dtypes and None, alone or in lists, tuples and dicts"
        )


class CallCounter:
    """Counts calls. Those that differ only in their tensors' values count as the same."""

    def __init__(self, *, samples: bool) -> None:
        self._sampler = Sampler() if samples else None
        self.calls: dict[str, RecordedCall] = {}  # by the arguments' text, in which 1, 1.0 and True differ

    def read(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Reading:
        """Describe a call's arguments, and summarise the values that are due to be read.

        Reading values waits for the GPU, so large tensors and floats are read less often as a call repeats.
        """
        tensors: list[torch.Tensor] = []
        arguments = Arguments(
            tuple(describe(value, place, tensors) for place, value in enumerate(positional)),
            tuple((name, describe(value, name, tensors)) for name, value in keywords.items()),
        )
        count = known.count if (known := self.calls.get(repr(arguments))) else 0
        is_due = count % (1 + count // _ALWAYS_READ) == 0
        # A rare length or label matters most, and those are small.
        are_due = [
            is_due or (not tensor.is_floating_point() and tensor.numel() <= _SMALL) for tensor in tensors
        ]
        wanted = (
            not count or (due and not tensor.is_floating_point())
            for tensor, due in zip(tensors, are_due, strict=True)
        )
        values = [summarise(tensor) if read else None for tensor, read in zip(tensors, wanted, strict=True)]
        proposal = (
            self._sampler.consider(repr(arguments), tensors, are_due)
            if self._sampler and any(are_due)
            else None
        )
        return Reading(RecordedCall(arguments, values), proposal)

    def recording(self) -> Recording:
        """Return the calls so far, with their samples."""
        kept = self._sampler.kept() if self._sampler else []
        for kind, call in self.calls.items():
            call.samples = [
                CallSample(sample.tensors, sample.is_typical) for sample in kept if sample.kind == kind
            ]
        return Recording(list(self.calls.values()), self._sampler.blobs if self._sampler else {})

    def add(self, reading: Reading) -> None:
        """Count a call that has succeeded."""
        call, proposal = reading
        if self._sampler and proposal:
            self._sampler.keep(proposal)
        known = self.calls.setdefault(repr(call.arguments), call)
        if known is not call:
            known.count += 1
            for place, (old, new) in enumerate(zip(known.values, call.values, strict=True)):
                if isinstance(old, Integers) and isinstance(new, Integers):
                    known.values[place] = combined([old, new])
                else:
                    known.values[place] = old or new


def positional_names(signature: Signature) -> list[str]:
    """Return the names of the parameters that can be passed by position."""
    return [
        name
        for name, parameter in signature.parameters.items()
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]


def describe(value: Any, argument: int | str, tensors: list[torch.Tensor]) -> Node:
    """Return the stored form of an argument, and append its tensors to `tensors`.

    It also refuses each container that a problem file could not rebuild, which a pytree walk would accept.
    """
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            raise Unrecordable(argument, "a sparse, nested or quantized tensor")
        tensors.append(value)
        return RecordedTensor.of(TensorSpec.of(value))
    if isinstance(value, torch.dtype):
        return Dtype(dtype_name(value))
    if value is None or type(value) in (bool, str):
        return value  # type: ignore[no-any-return]
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if type(value) in (list, tuple, torch.Size):
        return Items(type(value) is list, tuple(describe(item, argument, tensors) for item in value))
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        return Items(False, tuple(describe(item, argument, tensors) for item in value.values()), tuple(value))
    raise Unrecordable(argument, f"an object of the class {type(value).__name__}")


def save(recording: Recording, path: Path) -> None:
    """Write a recording to a file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            calls = msgspec.to_builtins(recording.calls)
            torch.save({"format": _FORMAT, "calls": calls, "blobs": recording.blobs}, file)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def load(path: Path, names: Sequence[str], *, samples: bool) -> Recording:
    """Read what `evolve.record` saved, or a saved list of argument tuples. `names` are the parameters'."""
    content = _read(path)
    if isinstance(content, dict) and content.get("format") in _FORMATS:
        recording = _decode(content, path)
    elif isinstance(content, dict) and str(content.get("format")).startswith("evolve calls"):
        raise UsageError(f"{path} was recorded by a newer release; upgrade evolve")
    elif isinstance(content, list | tuple):
        recording = _count_calls(content, path, names, CallCounter(samples=samples))
    else:
        raise UsageError(f"{path} must hold a list of argument tuples, not a {type(content).__name__}")
    if not recording.calls:
        raise UsageError(f"{path} holds no calls")
    if samples:
        return recording
    return Recording([msgspec.structs.replace(call, samples=[]) for call in recording.calls], {})


def _decode(content: dict[str, Any], path: Path) -> Recording:
    try:
        calls = msgspec.convert(content.get("calls"), list[RecordedCall])
        stored = [tensor for call in calls for sample in call.samples for tensor in sample.tensors]
        return Recording(calls, blobs_of(stored, content.get("blobs", {})))
    except (msgspec.ValidationError, LookupError, TypeError) as error:
        raise UsageError(f"the recording {path} is damaged: {error}") from None


def _count_calls(content: Sequence[Any], path: Path, names: Sequence[str], counter: CallCounter) -> Recording:
    for number, entry in enumerate(content, 1):
        if not isinstance(entry, list | tuple):
            raise UsageError(
                f"{path} must hold a list of argument tuples, but entry {number} is a "
                f"{type(entry).__name__}; one call with one argument is [(x,)]"
            )
        try:
            counter.add(counter.read(entry, {}))
        except Unrecordable as error:
            raise UsageError(f"{path}, call {number}: {error.explain(names)}") from None
    return counter.recording()


def _read(path: Path) -> object:
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise UsageError(f"the file of calls {path} does not exist") from None
    except Exception as error:  # noqa: BLE001 - what a damaged file raises depends on where it breaks off
        wanted = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if wanted:
            raise UsageError(
                f"{path} holds an object made by {wanted[1]}, and loading that would run code; "
                "save only tensors, numbers and strings"
            ) from None
        cause = (
            error.strerror
            if isinstance(error, OSError)
            else "it was not written by torch.save, or is cut off"
        )
        raise UsageError(f"cannot read the file of calls {path}: {cause}") from None
