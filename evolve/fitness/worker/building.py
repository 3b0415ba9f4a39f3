"""Keeps compiling apart from running: it has its own time limit, and gives up the turn on the device."""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from evolve.backends import BACKENDS
from evolve.backends.base import announcing
from evolve.fitness.wire import Channel
from evolve.problems import user_code

_BUILD_ERRORS = {name for backend in BACKENDS.values() for name in backend.build_errors}


def is_build_error(error: BaseException) -> bool:
    return any(
        kind.__name__ in _BUILD_ERRORS for one in user_code.causes(error) for kind in type(one).__mro__
    )


class Builds:
    """Tells the judge whenever a compiler starts or ends, for kernels are often built inside `forward`."""

    def __init__(self, judge: Channel, *, gpu: bool) -> None:
        self._judge = judge
        self._gpu = gpu
        self._under_way = False
        subprocess.run = announcing(subprocess.run, self.announced)
        subprocess.call = announcing(subprocess.call, self.announced)
        for backend in BACKENDS.values():  # a file may mix languages, and torch.compile writes Triton
            backend.watch_builds(self.announced, gpu=gpu)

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
