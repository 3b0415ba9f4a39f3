"""Turns Python arguments into C ones, by the types that the function declares."""

import ctypes
import re
from collections.abc import Sequence
from typing import Any

from evolve.native._toolchain import BuildError

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_TensorMap = ctypes.c_byte * 128
# The first word that a declaration holds decides, so "long int" is a long.
_BY_VALUE: dict[str, Any] = {
    "CUtensorMap": _TensorMap,
    "double": ctypes.c_double,
    "float": ctypes.c_float,
    "bool": ctypes.c_bool,
    **dict.fromkeys(["long", "int64_t", "uint64_t", "size_t", "ptrdiff_t"], ctypes.c_int64),
    **dict.fromkeys(["short", "int16_t", "uint16_t"], ctypes.c_int16),
    **dict.fromkeys(["char", "int8_t", "uint8_t"], ctypes.c_int8),
    **dict.fromkeys(["int", "unsigned", "int32_t", "uint32_t"], ctypes.c_int32),
}


class Signature:
    def __init__(self, source: str, name: str) -> None:
        attribute = r"(?:__\w+__\s*\((?:[^()]|\([^()]*\))*\)\s*)*"
        pattern = rf"\bvoid\s+{attribute}{re.escape(name)}\s*\(([^()]*)\)"
        match = re.search(pattern, _COMMENT.sub("", source))
        if not match:
            raise BuildError(f"the source has no function `void {name}(...)`")
        self._name = name
        self._types = [
            _c_type(part.strip()) for part in match[1].split(",") if part.strip() not in ("", "void")
        ]

    def convert(self, arguments: Sequence[Any], device: str) -> list[Any]:
        if len(arguments) != len(self._types):
            raise TypeError(f"{self._name} takes {len(self._types)} arguments, but got {len(arguments)}")
        return [self._convert(*pair, device) for pair in zip(arguments, self._types, strict=True)]

    def _convert(self, argument: Any, c_type: Any, device: str) -> Any:
        if c_type is _TensorMap:
            return _TensorMap.from_address(argument.getPtr())
        return self._pointer(argument, device) if c_type is ctypes.c_void_p else c_type(argument)

    def _pointer(self, tensor: Any, device: str) -> ctypes.c_void_p:
        if tensor is None:
            return ctypes.c_void_p()
        if not hasattr(tensor, "data_ptr"):
            raise TypeError(f"{self._name} takes a tensor for each pointer, but got {type(tensor).__name__}")
        if tensor.device.type != device:
            raise TypeError(f"{self._name} runs on {device}, but got a tensor on {tensor.device}")
        return ctypes.c_void_p(tensor.data_ptr())


def _c_type(declaration: str) -> Any:
    if "*" in declaration or "[" in declaration:
        return ctypes.c_void_p
    words = re.findall(r"\w+", declaration)
    for word, c_type in _BY_VALUE.items():
        if word in words and "&" not in declaration:
            return c_type
    raise BuildError(f"cannot pass `{declaration}` from Python; use a pointer, an integer, a float or a bool")
