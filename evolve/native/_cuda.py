"""CUDA C++ kernels, launched on PyTorch's current stream."""

import ctypes
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from evolve.native import _cubin
from evolve.native._driver import call, driver
from evolve.native._signature import Signature
from evolve.native._toolchain import BuildError, build_folder, macros

Extent = int | Sequence[int]
_ARCHITECTURE_WITHOUT_GPU = "90a"
_DEFAULT_SHARED_BYTES = 48 << 10
# Bytes of local memory for each thread, by kernel name, for those that have been launched.
local_bytes: dict[str, int] = {}
# What the assembler says will slow a kernel down, by its name, for those that have been built.
warnings: dict[str, str] = {}
_WARNING = re.compile(
    r"Potential Performance Loss: (.*?)(?: (?:for|in) (?:the )?function)? '(\w+)'$", re.MULTILINE
)


class Kernel:
    """`kernel[grid, block](...)`, or `kernel[grid, block, shared_bytes](...)`."""

    def __init__(self, module: "Module", name: str) -> None:
        self._module = module
        self._name = name
        self._signature = Signature(module._source, name)
        self._functions: dict[int, Any] = {}  # by device

    def __getitem__(self, launch: tuple[Any, ...]) -> Callable[..., None]:
        if not isinstance(launch, tuple) or len(launch) not in (2, 3):
            raise TypeError(f"launch with {self._name}[grid, block](...) or [grid, block, shared_bytes](...)")
        return lambda *arguments: self._launch(arguments, *launch)

    def _launch(self, arguments: Sequence[Any], grid: Extent, block: Extent, shared_bytes: int = 0) -> None:
        import torch

        values = self._signature.convert(arguments, "cuda")
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = torch.cuda.current_stream()
        function = self._function(stream.device_index)
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function, limit, shared_bytes)
        sizes = (*_three(grid), *_three(block), shared_bytes)
        call("cuLaunchKernel", function, *sizes, stream.cuda_stream, ctypes.addressof(pointers), 0)

    def _function(self, device: int) -> Any:
        if device not in self._functions:
            call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device)))
            loaded = call("cuModuleLoadData", self._module._cubin)
            status, function = driver().cuModuleGetFunction(loaded, self._name.encode())
            if status != driver().CUresult.CUDA_SUCCESS:
                raise BuildError(f'{self._name} must be declared `extern "C" __global__`')
            local = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
            local_bytes[self._name] = call("cuFuncGetAttribute", local, function)
            self._functions[device] = function
        return self._functions[device]


class Module:
    """Each `extern "C" __global__` function of the source is an attribute."""

    def __init__(self, source: str, cubin: bytes) -> None:
        self._source = source
        self._cubin = cubin

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, kernel := Kernel(self, name))
        return kernel


def cuda(source: str, **defines: object) -> Module:
    """Build CUDA C++ for the current GPU. Keyword arguments become macros, which is how knobs reach it."""
    architecture, options = _architecture(), macros(defines)
    toolchain = f"{_cubin.nvrtc_version()} {_cubin.nvcc()}"
    path = build_folder(source, architecture, toolchain, *options) / "kernel.cubin"
    log = path.with_suffix(".log")
    if not (path.exists() and log.exists()):
        cubin, text = _cubin.compile_cubin(source, architecture, options)
        draft = path.with_suffix(f".{os.getpid()}")
        for file, content in ((log, text.encode()), (path, cubin)):
            draft.write_bytes(content)
            draft.replace(file)
    warnings.update({name: loss for loss, name in _WARNING.findall(log.read_text("utf-8"))})
    return Module(source, path.read_bytes())


def _architecture() -> str:
    import torch

    if not torch.cuda.is_available():
        return _ARCHITECTURE_WITHOUT_GPU
    major, minor = torch.cuda.get_device_capability()
    return f"{major}{minor}{'a' if major >= 9 else ''}"  # "a" unlocks instructions such as wgmma


def _three(extent: Extent) -> tuple[int, ...]:
    return (*([extent] if isinstance(extent, int) else extent), 1, 1)[:3]
