"""Keeps compiling apart from running: it has its own time limit, and needs no turn on the GPU."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from evolve.fitness import modules, trees
from evolve.fitness.wire import Channel

_BUILD_ERRORS = {"BuildError", "CompilationError", "OutOfResources", "PTXASError"}


def is_build_error(error: BaseException) -> bool:
    return any(kind.__name__ in _BUILD_ERRORS for one in modules.causes(error) for kind in type(one).__mro__)


def announce_builds(judge: Channel, *, triton: bool) -> None:
    """Tell the judge whenever a compiler starts or ends, for kernels are often built inside `forward`."""

    def announced(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            judge.send({"building": 1})
            try:
                return function(*args, **kwargs)
            finally:
                judge.send({"building": -1})

        return call

    subprocess.run = announced(subprocess.run)
    if triton:
        with suppress(ImportError):
            from triton import compiler

            compiler.compile = announced(compiler.compile)


@contextmanager
def work_held_back() -> Iterator[None]:
    """Inside, Triton kernels compile but do not launch, and PyTorch allocates but does not compute."""
    from triton.runtime import Autotuner, JITFunction

    launch = JITFunction.run

    def compile_only(function: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = launch(function, *args, **kwargs | {"warmup": True})
        _ = kernel.run  # builds the launcher
        return kernel

    def compile_every_config(tuner: Any, *args: Any, **kwargs: Any) -> None:
        for config in tuner.configs:
            with suppress(Exception):  # the autotuner, too, passes over a config that does not build
                tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    with (
        patch.object(JITFunction, "run", compile_only),
        patch.object(Autotuner, "run", compile_every_config),
        _ShapesOnly(),  # type: ignore[no-untyped-call]
    ):
        yield


class _ShapesOnly(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = list(trees.tensors((args, kwargs), "").values())
        if op.is_view or not any(tensor.is_cuda for tensor in given):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        args, kwargs = trees.map_tensors(lambda tensor: _blank(tensor, "meta"), (args, kwargs))
        result = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        return trees.map_tensors(lambda tensor: _blank(tensor, "cuda"), result)


def _blank(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
