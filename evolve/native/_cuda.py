"""Builds CUDA C++ kernels, and launches them on PyTorch's current stream."""

import ctypes
import math
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from evolve.native import _cubin
from evolve.native._driver import call, driver
from evolve.native._parameters import BuiltProgram
from evolve.native._signature import Signature
from evolve.native._toolchain import BuildError, build_folder, macros

Extent = int | Sequence[int]
_ARCHITECTURE_WITHOUT_GPU = "90a"
_DEFAULT_SHARED_BYTES = 48 << 10
_PORTABLE_CLUSTER_BLOCKS = 8
_WAITS_FOR_PREDECESSOR = re.compile(r"griddepcontrol\.wait|cudaGridDependencySynchronize")
# Bytes of local memory for each thread, by kernel name, for those that have been launched.
local_bytes: dict[str, int] = {}
# What the assembler says will slow a kernel down, by its name, for those that have been built.
warnings: dict[str, str] = {}
_WARNING = re.compile(
    r"Potential Performance Loss: (.*?)(?: (?:for|in) (?:the )?function)? '(\w+)'(?: in line \d+)?$",
    re.MULTILINE,
)


class CudaKernel:
    """A kernel to launch as `kernel[grid, block](...)`, or `kernel[grid, block, shared_bytes](...)`.

    A call also takes `cluster=SIZE`, `cooperative=True` and `dependent=True`.
    """

    def __init__(self, module: "Module", name: str) -> None:
        self._module = module
        self._name = name
        self._signature = Signature(name, module._program.parameters(name), "cuda")
        self._functions: dict[int, Any] = {}  # by device

    def __getitem__(self, launch: tuple[Any, ...]) -> Callable[..., None]:
        if not isinstance(launch, tuple) or len(launch) not in (2, 3):
            raise TypeError(f"launch with {self._name}[grid, block](...) or [grid, block, shared_bytes](...)")
        return lambda *arguments, **options: self._launch(arguments, options, *launch)

    def _launch(
        self,
        arguments: Sequence[Any],
        options: dict[str, Any],
        grid: Extent,
        block: Extent,
        shared_bytes: int = 0,
    ) -> None:
        import torch

        values = self._signature.convert(arguments)
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = torch.cuda.current_stream()
        function = self._function(stream.device_index)
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function, limit, shared_bytes)
        if not options:
            sizes = (*_dim3(grid), *_dim3(block), shared_bytes)
            call("cuLaunchKernel", function, *sizes, stream.cuda_stream, ctypes.addressof(pointers), 0)
            return
        config = driver().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = _dim3(grid)
        config.blockDimX, config.blockDimY, config.blockDimZ = _dim3(block)
        config.sharedMemBytes, config.hStream = shared_bytes, stream.cuda_stream
        attributes = self._launch_attributes(function, **options)
        config.attrs, config.numAttrs = attributes, len(attributes)
        call("cuLaunchKernelEx", config, function, ctypes.addressof(pointers), 0)

    def _launch_attributes(
        self, function: Any, cluster: Extent | None = None, cooperative: bool = False, dependent: bool = False
    ) -> list[Any]:
        attributes = []

        def add(kind: str) -> Any:
            attributes.append(attribute := driver().CUlaunchAttribute())
            attribute.id = getattr(driver().CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{kind}")
            return attribute.value

        if cluster is not None:
            size = add("CLUSTER_DIMENSION").clusterDim
            size.x, size.y, size.z = _dim3(cluster)
            if math.prod(_dim3(cluster)) > _PORTABLE_CLUSTER_BLOCKS:
                allow = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                call("cuFuncSetAttribute", function, allow, 1)
        if cooperative:
            add("COOPERATIVE").cooperative = 1
        if dependent:
            if not self._module._waits_for_predecessor:
                raise TypeError(
                    f"with dependent=True, {self._name} may start before the previous kernel's results are "
                    "written, so it must run `griddepcontrol.wait` before it touches global memory"
                )
            add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
        return attributes

    def _function(self, device: int) -> Any:
        if device not in self._functions:
            call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device)))
            loaded = call("cuModuleLoadData", self._module._program.binary)
            status, function = driver().cuModuleGetFunction(loaded, self._name.encode())
            if status != driver().CUresult.CUDA_SUCCESS:
                raise BuildError(f'{self._name} must be declared `extern "C" __global__`')
            local = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
            local_bytes[self._name] = call("cuFuncGetAttribute", local, function)
            self._functions[device] = function
        return self._functions[device]


class Module:
    """A built CUDA source. Each of its `extern "C" __global__` functions is an attribute."""

    def __init__(self, source: str, program: BuiltProgram) -> None:
        self._program = program
        self._waits_for_predecessor = bool(_WAITS_FOR_PREDECESSOR.search(source))

    def __getattr__(self, name: str) -> CudaKernel:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, kernel := CudaKernel(self, name))
        return kernel


def cuda(source: str, **defines: object) -> Module:
    """Build CUDA C++ for the current GPU. Keyword arguments become macros, which is how knobs reach it."""
    return Module(source, BuiltProgram(source, partial(_build, _architecture(), macros(defines))))


def _build(architecture: str, options: list[str], source: str) -> bytes:
    """Return the machine code, which is compiled unless the cache has it."""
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
    return path.read_bytes()


def _architecture() -> str:
    import torch

    if not torch.cuda.is_available():
        return _ARCHITECTURE_WITHOUT_GPU
    major, minor = torch.cuda.get_device_capability()
    return architecture_of(10 * major + minor)


def architecture_of(capability: int) -> str:
    """Return the target to compile for. The suffix "a" unlocks instructions such as wgmma."""
    return f"{capability}{'a' if capability >= 90 else ''}"


def _dim3(extent: Extent) -> tuple[int, ...]:
    return (*([extent] if isinstance(extent, int) else extent), 1, 1)[:3]
