"""Triton, which runs in its interpreter where there is no GPU."""

import linecache
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from evolve.backends.base import AnnounceBuild, Backend, LaunchedKernel, WithoutDevice, announcing
from evolve.core.records import DeviceKind
from evolve.core.source import SourceUsage


class TritonBackend(Backend):
    """Triton kernels, which are compiled at their first launch."""

    name = "triton"
    title = "Triton"
    device = "cuda"
    is_default = True
    without_device = WithoutDevice.INTERPRET
    build_errors = ("CompilationError", "OutOfResources", "PTXASError")
    kernelbench_backend = "triton"
    solution_language = "triton"

    def __init__(self) -> None:
        self._compiled: list[Any] = []  # in this worker
        self._note_launch: Callable[[LaunchedKernel], None] | None = None

    def recognises(self, usage: SourceUsage) -> bool:
        return "triton" in usage.packages

    def missing_tool(self, device: DeviceKind) -> str | None:
        if device != "cuda":  # the interpreter builds nothing
            return None
        compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
        if not any(map(shutil.which, compilers)):
            return "no C compiler, which Triton needs for its launchers; install gcc, or set CC"
        if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
            package = f"python3.{sys.version_info.minor}-dev"
            return f"no Python.h, which Triton needs for its launchers; install it (on Ubuntu, {package})"
        return None

    def watch_builds(self, announce: AnnounceBuild, *, gpu: bool) -> None:
        if gpu:
            with suppress(ImportError):
                self._patch_compiler(announce)

    def prepare_worker(self, *, gpu: bool) -> None:
        from triton.runtime import Autotuner, driver

        if gpu:
            driver.active.get_current_target()  # builds Triton's own helpers, before the device is locked
        else:  # the interpreter has no clock, so the first choice wins
            Autotuner._bench = lambda *_, **__: [0.0]
            _convert_as_a_gpu_does()

    def spilled_bytes(self) -> dict[str, int]:
        return {kernel.name: 4 * getattr(kernel, "n_spills", 0) for kernel in self._compiled}

    def compile_only(self, capability: int, shared_bytes: int, note: Callable[[bytes], object]) -> None:
        from triton.backends.compiler import GPUTarget
        from triton.runtime import Autotuner, JITFunction, OutOfResources, driver

        launch = JITFunction.run

        def compile_kernel(function: Any, *args: Any, **kwargs: Any) -> Any:
            kernel = launch(function, *args, **kwargs | {"warmup": True})
            if kernel.metadata.shared > shared_bytes:
                raise OutOfResources(kernel.metadata.shared, shared_bytes, "shared memory")
            note(kernel.asm["cubin"])
            return kernel

        driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: 0,
                get_current_stream=lambda _: 0,
                get_current_target=lambda: GPUTarget("cuda", capability, 32),
            )
        )
        JITFunction.run, Autotuner._bench = compile_kernel, lambda *_, **__: [0.0]

    def watch_launches(self, note: Callable[[LaunchedKernel], None]) -> None:
        self._note_launch = note

    def _patch_compiler(self, announce: AnnounceBuild) -> None:
        from triton import compiler
        from triton.runtime import JITFunction

        compile_kernel, launch = compiler.compile, JITFunction.run
        launched: set[int] = set()

        def compile_and_load(*args: Any, **kwargs: Any) -> Any:
            kernel = compile_kernel(*args, **kwargs)
            self._compiled.append(kernel)
            # Loading it now saves a second wait for the device. Launching it reports any error again.
            with suppress(Exception):
                _ = kernel.run
            return kernel

        def prepare_and_launch(function: Any, *args: Any, **kwargs: Any) -> Any:
            if id(function) not in launched:  # the first launch parses and hashes the function, which is slow
                launched.add(id(function))
                with announce():
                    launch(function, *args, **kwargs | {"warmup": True})
            kernel = launch(function, *args, **kwargs)
            if self._note_launch:
                file = function.fn.__code__.co_filename
                source = "".join(linecache.getlines(file))
                self._note_launch(LaunchedKernel(kernel.name, kernel.asm["cubin"], Path(file).name, source))
            return kernel

        compiler.compile, JITFunction.run = announcing(compile_and_load, announce), prepare_and_launch


def _convert_as_a_gpu_does() -> None:
    """Make the interpreter widen 8-bit floats with PyTorch. Its own conversion turns a NaN into a number."""
    import torch
    from triton.runtime import interpreter

    narrow = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
    wide = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
    original = interpreter._convert_float

    def convert(values: Any, source: Any, target: Any, rounding: Any) -> Any:
        if str(source.scalar) not in narrow or str(target.scalar) not in wide:
            return original(values, source, target, rounding)
        result = torch.tensor(values.copy()).view(narrow[str(source.scalar)]).to(wide[str(target.scalar)])
        return result.view(torch.uint32 if result.itemsize == 4 else torch.uint16).numpy()

    interpreter._convert_float = convert
