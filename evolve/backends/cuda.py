"""CUDA C++, built by `evolve.native.cuda` or by PyTorch's `load_inline`."""

from collections.abc import Callable
from typing import Any

from evolve.backends.base import AnnounceBuild, Backend, LaunchedKernel, WithoutDevice, announcing
from evolve.core.records import DeviceKind
from evolve.core.source import SourceUsage


class CudaBackend(Backend):
    """CUDA kernels, compiled to cubins by NVRTC or nvcc."""

    name = "cuda"
    title = "CUDA"
    device = "cuda"
    is_portable = False
    without_device = WithoutDevice.COMPILE
    native_builder = "cuda"
    build_errors = ("BuildError",)

    def recognises(self, usage: SourceUsage) -> bool:
        builders = {"cuda", "native.cuda", "evolve.native.cuda"}
        return bool(usage.calls & builders) or "cuda_sources" in usage.keywords

    def missing_tool(self, device: DeviceKind) -> str | None:
        from evolve.native import BuildError, _cubin

        try:
            _cubin.require_compiler()
        except BuildError as error:
            return str(error)
        return None

    def watch_builds(self, announce: AnnounceBuild, *, gpu: bool) -> None:
        from evolve.native import _cubin

        _cubin.compile_cubin = announcing(_cubin.compile_cubin, announce)

    def spilled_bytes(self) -> dict[str, int]:
        from evolve.native import _cuda

        return _cuda.local_bytes

    def compiler_warnings(self) -> dict[str, str]:
        from evolve.native import _cuda

        return _cuda.warnings

    def compile_only(self, capability: int, shared_bytes: int, note: Callable[[bytes], object]) -> None:
        from evolve.native import _cuda
        from evolve.native._signature import check_on_meta

        build = _cuda._build

        def build_and_note(*arguments: Any) -> bytes:
            note(cubin := build(*arguments))
            return cubin

        def check_arguments(kernel: _cuda.CudaKernel, arguments: Any, *_: Any) -> None:
            check_on_meta(kernel._name, kernel._module._program.parameters(kernel._name), arguments)

        _cuda._architecture = lambda: _cuda.architecture_of(capability)
        _cuda._build = build_and_note  # type: ignore[assignment]
        _cuda.CudaKernel._launch = check_arguments  # type: ignore[method-assign, assignment]

    def watch_launches(self, note: Callable[[LaunchedKernel], None]) -> None:
        from evolve.native._cuda import CudaKernel

        launch = CudaKernel._launch

        def note_and_launch(kernel: CudaKernel, *arguments: Any) -> None:
            program = kernel._module._program
            note(LaunchedKernel(kernel._name, program.binary, "kernel.cu", program.built_source))
            launch(kernel, *arguments)

        CudaKernel._launch = note_and_launch  # type: ignore[method-assign, assignment]
