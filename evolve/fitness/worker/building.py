"""Keeps compiling apart from running: it has its own time limit, and gives up the turn on the device."""

import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

import torch

from evolve.fitness.wire import Channel
from evolve.native import _cubin
from evolve.problems import user_code

_BUILD_ERRORS = {"BuildError", "CompilationError", "OutOfResources", "PTXASError"}


def is_build_error(error: BaseException) -> bool:
    return any(
        kind.__name__ in _BUILD_ERRORS for one in user_code.causes(error) for kind in type(one).__mro__
    )


class Builds:
    """Tells the judge whenever a compiler starts or ends, for kernels are often built inside `forward`."""

    def __init__(self, judge: Channel, *, gpu: bool) -> None:
        self.triton_kernels: list[Any] = []
        self.on_triton_launch: Callable[[Any], None] | None = None
        self._judge = judge
        self._gpu = gpu
        self._under_way = False
        subprocess.run = self._announcing(subprocess.run)
        subprocess.call = self._announcing(subprocess.call)
        _cubin.compile_cubin = self._announcing(_cubin.compile_cubin)
        if gpu:
            with suppress(ImportError):
                self._watch_triton()

    @contextmanager
    def announced(self, *, stirs: bool = False) -> Iterator[None]:
        """`stirs` marks work that touches the GPU, though it computes nothing."""
        if self._under_way or threading.current_thread() is not threading.main_thread():
            yield
            return
        if self._gpu and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()  # the next to have the turn finds the GPU idle
        self._under_way = True
        self._judge.send({"notice": "building", "stirs": stirs})
        try:
            yield
        finally:
            self._judge.send({"notice": "built"})
            self._judge.receive()  # the turn is ours again
            self._under_way = False

    def _announcing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.announced():
                return function(*args, **kwargs)

        return call

    def _watch_triton(self) -> None:
        from triton import compiler
        from triton.runtime import JITFunction

        compile_kernel, launch = compiler.compile, JITFunction.run
        launched: set[int] = set()

        def compile_and_load(*args: Any, **kwargs: Any) -> Any:
            kernel = compile_kernel(*args, **kwargs)
            self.triton_kernels.append(kernel)
            # Loaded now, it does not cost a second wait for the turn. Launching it reports any error again.
            with suppress(Exception):
                _ = kernel.run
            return kernel

        def prepare_and_launch(function: Any, *args: Any, **kwargs: Any) -> Any:
            if id(function) not in launched:  # the first launch parses and hashes the function, which is slow
                launched.add(id(function))
                with self.announced():
                    launch(function, *args, **kwargs | {"warmup": True})
            kernel = launch(function, *args, **kwargs)
            if self.on_triton_launch:
                self.on_triton_launch(kernel)
            return kernel

        compiler.compile, JITFunction.run = self._announcing(compile_and_load), prepare_and_launch
