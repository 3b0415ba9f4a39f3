"""Keeps compiling apart from running: a build has its own time limit, and releases the device lock."""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from evolve.backends import BACKENDS
from evolve.backends.base import announcing
from evolve.fitness.wire import Channel
from evolve.fitness.worker_protocol import BuildEnded, BuildStarted, ResumeAfterBuild


class BuildAnnouncer:
    """Tells the judge whenever a compiler starts or ends, since kernels are often built inside `forward`."""

    def __init__(self, judge: Channel, *, gpu: bool) -> None:
        self._judge = judge
        self._gpu = gpu
        self._under_way = False
        subprocess.run = announcing(subprocess.run, self.announced)
        subprocess.call = announcing(subprocess.call, self.announced)
        for backend in BACKENDS.values():  # a file may mix languages, and torch.compile writes Triton
            backend.watch_builds(self.announced, gpu=gpu)

    @contextmanager
    def announced(self, *, touches_gpu: bool = False) -> Iterator[None]:
        """Count the work inside as a build. With `touches_gpu` it uses the GPU, but computes nothing."""
        if self._under_way or threading.current_thread() is not threading.main_thread():
            yield
            return
        if self._gpu and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()  # the next holder of the device lock finds the GPU idle
        self._under_way = True
        self._judge.send(BuildStarted(touches_gpu))
        try:
            yield
        finally:
            self._judge.send(BuildEnded())
            self._judge.receive(ResumeAfterBuild)
            self._under_way = False
