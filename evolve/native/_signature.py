"""Turns Python arguments into C ones, and refuses those that the declared types would misread."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from evolve.native._parameters import OTHER, TENSOR_MAP, Parameter
from evolve.native._toolchain import BuildError

_TensorMap = ctypes.c_byte * 128
_INTEGERS: dict[str, Any] = {
    **{"char": ctypes.c_byte, "signed char": ctypes.c_byte, "unsigned char": ctypes.c_ubyte},
    **{"short": ctypes.c_short, "unsigned short": ctypes.c_ushort},
    **{"int": ctypes.c_int, "unsigned int": ctypes.c_uint},
    **{"long": ctypes.c_long, "unsigned long": ctypes.c_ulong},
    **{"long long": ctypes.c_longlong, "unsigned long long": ctypes.c_ulonglong},
}
_OTHER_NUMBERS: dict[str, Any] = {"bool": ctypes.c_bool, "float": ctypes.c_float, "double": ctypes.c_double}
_DTYPES = {
    "bool": ("bool",),
    "float": ("float32", "complex64"),
    "double": ("float64", "complex128"),
    **dict.fromkeys(["__half", "__half2"], ("float16",)),
    **dict.fromkeys(["__nv_bfloat16", "__nv_bfloat162"], ("bfloat16",)),
}


class Signature:
    """The parameters of one function that runs on `device`."""

    def __init__(self, name: str, parameters: Sequence[Parameter], device: str) -> None:
        self._name = name
        self._converters = [
            _converter(parameter, f"argument {number} of {name}", device)
            for number, parameter in enumerate(parameters, 1)
        ]

    def convert(self, arguments: Sequence[Any]) -> list[Any]:
        """Return the arguments as C values. Raises an error if one does not fit its parameter."""
        if len(arguments) != len(self._converters):
            expected = "1 argument" if len(self._converters) == 1 else f"{len(self._converters)} arguments"
            raise TypeError(f"{self._name} takes {expected}, but got {len(arguments)}")
        return [convert(argument) for convert, argument in zip(self._converters, arguments, strict=True)]


def check_on_meta(name: str, parameters: Sequence[Parameter], arguments: Sequence[Any]) -> None:
    """Raise BuildError if arguments do not fit a function. Meta tensors stand in, so devices cannot count."""
    on_meta = [argument.to("meta") if hasattr(argument, "data_ptr") else argument for argument in arguments]
    try:
        Signature(name, parameters, "meta").convert(on_meta)
    except TypeError as error:
        raise BuildError(str(error)) from None


def _converter(parameter: Parameter, place: str, device: str) -> Callable[[Any], Any]:
    if parameter.is_pointer:
        return partial(_pointer, place, parameter.type, device)
    if parameter.type == TENSOR_MAP:
        return lambda tensor_map: _TensorMap.from_address(tensor_map.getPtr())
    if parameter.type in _INTEGERS:
        return partial(_integer, place, parameter.type)
    if parameter.type in _OTHER_NUMBERS:
        return partial(_OTHER_NUMBERS[parameter.type])
    raise BuildError(f"cannot pass {place} from Python; declare a pointer, an integer, a float or a bool")


def _pointer(place: str, pointee: str, device: str, tensor: Any) -> ctypes.c_void_p:
    if tensor is None:
        return ctypes.c_void_p()
    if not hasattr(tensor, "data_ptr"):
        raise TypeError(f"{place} is a pointer, which takes a tensor, but got {type(tensor).__name__}")
    if tensor.device.type != device:
        raise TypeError(f"{place} must be on {device}, but got a tensor on {tensor.device}")
    if not _can_read(pointee, tensor.dtype):
        raise TypeError(
            f"{place} is declared `{pointee}*`, but got a tensor of {tensor.dtype}; "
            "convert it, or to reinterpret its bytes, use `.view(dtype)` or declare `void*`"
        )
    return ctypes.c_void_p(tensor.data_ptr())


@cache
def _can_read(pointee: str, dtype: Any) -> bool:
    """Return whether a pointer takes a dtype. Kernels use bytes as scratch, and integers for raw bits."""
    name = str(dtype).removeprefix("torch.")
    if pointee == OTHER or name in ("uint8", "int8"):
        return True
    if pointee in _DTYPES:
        return name in _DTYPES[pointee]
    return dtype.is_floating_point or ctypes.sizeof(_INTEGERS[pointee]) in (1, dtype.itemsize)


def _integer(place: str, declared: str, number: Any) -> Any:
    """Return a C integer. A negative number may be passed as an unsigned one, such as a mask of -1."""
    converted = _INTEGERS[declared](number)
    if converted.value != number and not -(1 << 8 * ctypes.sizeof(converted) - 1) <= number < 0:
        raise OverflowError(f"{place} is declared `{declared}`, which cannot hold {number}")
    return converted
