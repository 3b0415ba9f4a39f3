"""The spawner: imports torch and Triton once, leaves CUDA untouched, and forks a worker on request."""

import gc
import importlib
import os
import shutil
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import torch

from evolve.core.gc_utils import gc_paused
from evolve.fitness import confinement
from evolve.fitness.wire import Channel, Disconnected
from evolve.fitness.worker.guards import GuardBands
from evolve.fitness.worker.session import serve
from evolve.fitness.worker_protocol import ForkWorker, ReapWorker


class Spawner:
    """Forks and reaps workers for one judge."""

    def __init__(self, judge: Channel) -> None:
        self._judge = judge
        self._workers: set[int] = set()

    def run(self) -> None:
        """Serve the judge until it disconnects. Then kill every worker, and remove their files."""
        root = tempfile.mkdtemp(prefix="evolve-")
        try:
            self._judge.send(root)
            self._gpu = self._judge.receive(str) == "cuda"
            _import_ahead(gpu=self._gpu)
            self._readable = confinement.paths.readable()
            while True:
                self._answer()
        except Disconnected:
            pass
        finally:
            for pid in self._workers:
                _reap(pid)
            shutil.rmtree(root, ignore_errors=True)

    def _answer(self) -> None:
        descriptors: list[int] = []
        match self._judge.receive(ForkWorker | ReapWorker, descriptors=descriptors):
            case ForkWorker(folder):
                pid = os.fork()
                if pid == 0:
                    self._become_worker(Path(folder), *descriptors)
                os.setpgid(pid, pid)
                for descriptor in descriptors:
                    os.close(descriptor)
                self._workers.add(pid)
                self._judge.send(pid)
            case ReapWorker(pid):
                self._workers.remove(pid)
                self._judge.send(_reap(pid))

    def _become_worker(self, folder: Path, connection: int, stderr: int) -> NoReturn:
        try:
            self._judge.close()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(stderr, 2)
            confinement.move_into(folder)
            confinement.confine(folder, self._readable, gpu=self._gpu)
            serve(Channel(connection), folder)
        except Exception:  # noqa: BLE001 - the judge reports the end of stderr
            traceback.print_exc()
        finally:
            os._exit(1)


@gc_paused()
def _import_ahead(*, gpu: bool) -> None:
    """Do the slow imports once, so that each worker inherits them."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its pool of processes needs /dev/shm
    if not gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("torch._dynamo")  # dispatch modes and the profiler would, in every worker
    if gpu:
        importlib.import_module("cuda.bindings.driver")
        importlib.import_module("torch._inductor.config")
        with suppress(ImportError, AttributeError):
            importlib.import_module("triton.runtime.cache").triton_key()  # hashes the whole compiler
    with GuardBands():
        # A first dispatch mode is slow to set up. Real work would start threads, which a fork loses.
        torch.empty(1, device="meta")
    gc.freeze()


def _reap(pid: int) -> int:
    """Kill a worker and its children, and return its exit status."""
    for kill in (os.killpg, os.kill):  # without seccomp, a worker can leave its group
        with suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    Spawner(Channel(int(sys.argv[1]))).run()
    os._exit(0)  # an orderly shutdown of torch takes half a second
