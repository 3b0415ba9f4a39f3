"""The spawner: imports torch and Triton once, leaves CUDA untouched, and forks a worker on request."""

import gc
import importlib
import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from evolve.fitness.wire import Channel, Disconnected
from evolve.fitness.worker.session import serve


class Spawner:
    def __init__(self, judge: Channel) -> None:
        self._judge = judge
        self._workers: set[int] = set()
        self._dying: set[int] = set()

    def run(self) -> None:
        root = tempfile.mkdtemp(prefix="evolve-")
        try:
            self._judge.send({"root": root})
            _import_ahead(self._judge.receive()["device"])
            while True:
                self._answer()
        except Disconnected:
            pass
        finally:
            for pid in self._workers | self._dying:
                _kill(pid)
                os.waitpid(pid, 0)
            shutil.rmtree(root, ignore_errors=True)

    def _answer(self) -> None:
        descriptors: list[int] = []
        match self._judge.receive(descriptors=descriptors):
            case {"fork": folder}:
                pid = os.fork()
                if pid == 0:
                    self._judge.close()
                    _become_worker(descriptors[0], Path(folder))
                os.setpgid(pid, pid)
                os.close(descriptors[0])
                self._workers.add(pid)
                self._judge.send({"pid": pid})
            case {"kill": pid, "wait": wait}:
                _kill(pid)
                self._workers.remove(pid)
                if not wait:
                    self._dying.add(pid)
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if wait else None
                self._judge.send({"status": status})
        self._dying = {pid for pid in self._dying if os.waitpid(pid, os.WNOHANG)[0] == 0}


def _import_ahead(device: str) -> None:
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    else:
        for name in ("cuda.bindings.driver", "torch._dynamo", "triton"):
            with suppress(ImportError):
                importlib.import_module(name)
        with suppress(ImportError, AttributeError):
            importlib.import_module("triton.runtime.cache").triton_key()  # hashes the whole compiler
    gc.freeze()


def _become_worker(descriptor: int, folder: Path) -> NoReturn:
    try:
        os.chdir(folder)
        log = os.open(f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        for name in ("TMPDIR", "XDG_CACHE_HOME", "TRITON_HOME", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH"):
            os.environ[name] = str(folder)
        tempfile.tempdir = None
        serve(Channel(descriptor), folder)
    finally:
        os._exit(1)


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # a worker may have left its group
        with suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    Spawner(Channel(int(sys.argv[1]))).run()
    os._exit(0)  # an orderly shutdown of torch takes half a second
