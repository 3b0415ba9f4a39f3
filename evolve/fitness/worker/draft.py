"""Builds a kernel on a machine that may not have its device, and runs none of it.

Its standard input is a socket to the caller. `forward` is called on meta tensors, since that is where Triton
compiles, and each backend leaves out its launches.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from evolve.backends import BACKENDS
from evolve.fitness import confinement, error_kinds
from evolve.fitness.drafts import BuildDraft, BuildReport
from evolve.fitness.judge.failures import without_paths
from evolve.fitness.wire import Channel
from evolve.fitness.worker import disassembly
from evolve.fitness.worker.session import FILE_NAME
from evolve.problems import user_code
from evolve.problems.loading import LoadedProblem

_META = torch.device("meta")
_MOST_LOOPS = 12


def build(job: BuildDraft) -> BuildReport:
    """Return the first error that the judge would give too, or else what the compiled kernels use."""
    folder, cubins = Path(job.folder), dict[bytes, None]()
    is_for_gpu = job.device == "cuda"
    if is_for_gpu:
        _describe_gpu(job)
    for backend in BACKENDS.values():
        backend.compile_only(job.capability, job.shared_bytes, cubins.setdefault)
    try:
        with torch.no_grad(), _MetaForCuda() if is_for_gpu else nullcontext():
            candidate = user_code.load(job.source, folder / FILE_NAME).ModelNew
            problem = LoadedProblem(job.problem, folder, _META, kind=job.device)
            for shape in problem.shapes:
                problem.build(candidate, shape)(*problem.inputs(shape, seed=0))
    except Exception as error:  # noqa: BLE001 - any other may come from the lack of a GPU, or of values
        if error_kinds.is_build_error(error) or isinstance(error, NameError):
            return BuildReport(without_paths(user_code.explain(error, FILE_NAME)), [])
    kernels = []
    with suppress(OSError, RuntimeError):  # there is no cuobjdump
        kernels = sorted({line for cubin in cubins for line in disassembly.summarise(cubin, folder)})
    warnings = [item for backend in BACKENDS.values() for item in backend.compiler_warnings().items()]
    loops = [line for backend in BACKENDS.values() for line in backend.vectoriser_report()]
    return BuildReport(
        None,
        kernels + loops[:_MOST_LOOPS] + [f"`{name}`: the assembler warns: {text}" for name, text in warnings],
    )


def _describe_gpu(job: BuildDraft) -> None:
    """Answer a kernel's usual questions about its GPU, with the campaign's."""
    major, minor = divmod(job.capability, 10)
    properties = SimpleNamespace(
        major=major,
        minor=minor,
        multi_processor_count=job.multiprocessors,
        shared_memory_per_block_optin=job.shared_bytes,
    )
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "current_device": 0,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)


class _MetaForCuda(TorchFunctionMode):
    """Makes meta tensors where code asks for CUDA's, and lets them pass for those."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__self__", None) is torch.Tensor.is_cuda:
            return True
        options = dict(kwargs or {})
        if str(options.get("device")).startswith("cuda"):
            options["device"] = _META
        return function(*args, **options)


if __name__ == "__main__":
    caller = Channel.from_stdin()
    request: BuildDraft = caller.receive(BuildDraft)
    readable = confinement.paths.readable()
    confinement.move_into(Path(request.folder))
    confinement.confine(Path(request.folder), readable, gpu=False)
    caller.send(build(request))
    os._exit(0)  # an orderly shutdown of torch takes half a second
