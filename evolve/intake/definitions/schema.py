"""Declares the fields of a definition and of a workload. A field that is not declared here is refused."""

from typing import Annotated, Any, Literal

import msgspec

Size = Annotated[int, msgspec.Meta(ge=0)]
Scalar = bool | int | float
DtypeName = Literal[
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float4_e2m1",
    "float4_e2m1fn_x2",
    "int64",
    "int32",
    "int16",
    "int8",
    "bool",
]


class _Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A record that takes no other fields than its own."""


class ConstantAxis(_Strict, frozen=True, tag="const"):
    """A size that every workload shares."""

    value: Size
    description: str | None = None


class VariableAxis(_Strict, frozen=True, tag="var"):
    """A size that each workload gives."""

    description: str | None = None


class DerivedAxis(_Strict, frozen=True, tag="expr"):
    """A size that is computed from other axes."""

    expression: str
    description: str | None = None


class Operand(_Strict, frozen=True):
    """An input or an output. Its shape lists axes and numbers, and is None for a Python scalar."""

    shape: list[str] | None
    dtype: DtypeName
    description: str | None = None
    optional: bool = False  # the reference also takes None for it, which no workload can ask for

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


class Definition(_Strict, frozen=True):
    """An operator: its axes, its operands, and source that defines `run`."""

    name: str
    axes: dict[str, ConstantAxis | VariableAxis | DerivedAxis]
    inputs: dict[str, Operand]
    outputs: dict[str, Operand]
    reference: str
    constraints: list[str] | None = None  # Python expressions in the axes and the inputs
    custom_inputs_entrypoint: str | None = None  # a function in `reference` that makes inputs
    description: str | None = None
    op_type: str | None = None
    tags: list[str] | None = None
    hf_id: str | None = None


class RandomInput(_Strict, frozen=True, tag="random"):
    """An input that is drawn at random, as is one that a workload leaves out."""


class ScalarInput(_Strict, frozen=True, tag="scalar"):
    """A Python scalar."""

    value: Scalar


class StoredInput(_Strict, frozen=True, tag="safetensors"):
    """A tensor in a file."""

    path: str
    tensor_key: str


class CustomInput(_Strict, frozen=True, tag="custom"):
    """An input that the definition's own function makes."""


class WorkloadRecord(_Strict, frozen=True):
    """One call of an operator."""

    uuid: str
    axes: dict[str, Any]  # their sizes; msgspec would not name an axis whose size is none
    inputs: dict[str, RandomInput | ScalarInput | StoredInput | CustomInput]
    tolerance: dict[str, Any] | None = None


class Trace(_Strict, frozen=True):
    """A workload as FlashInfer-Bench stores it, with the result of any solution that has run on it."""

    definition: str
    workload: WorkloadRecord
    solution: Any = None
    evaluation: Any = None
