"""The judge process: loads a problem, then answers each request in a thread of its own."""

import importlib
import os
import re
import signal
import sys
import threading
from contextlib import closing, suppress
from dataclasses import asdict

import msgspec
import torch

from evolve.config import FitnessSettings
from evolve.core.errors import Busy, Cause, NoStart, UsageError
from evolve.core.gc_utils import gc_paused
from evolve.core.records import Precision, Problem
from evolve.fitness import precision
from evolve.fitness.client import Incumbent, SeedBaseline
from evolve.fitness.judge import hardware
from evolve.fitness.judge.evaluator import Evaluator
from evolve.fitness.judge.remote import SpawnerClient
from evolve.fitness.wire import Channel, Disconnected, Message
from evolve.problems import loading, user_code


class Server:
    def __init__(self, control: Channel, spawner: Channel) -> None:
        self._control = control
        self._to_spawner = spawner

    def run(self) -> None:
        greeting = self._open(self._control.receive())
        self._control.send(greeting)
        while "bench" in greeting:
            descriptors: list[int] = []
            request = self._control.receive(descriptors=descriptors)
            threading.Thread(target=self._answer, args=(request, Channel(descriptors[0]))).start()

    def _open(self, opening: Message) -> Message:
        self._subject = subject = Problem(**opening["problem"])
        self._samples: bytes | None = opening["samples"]
        self._settings = FitnessSettings(**opening["settings"])
        try:
            self._device: torch.device = hardware.choose(opening["device"])
            self._spawner = SpawnerClient(self._to_spawner, self._device)
        except (UsageError, RuntimeError) as error:
            return {"refused": f"cannot judge {subject.name}: {error}", "cause": None}
        try:
            # Counting FLOPs needs this slow import, and the spawner is busy with its own now.
            with gc_paused():
                importlib.import_module("torch._dynamo")
            self._evaluator = Evaluator(
                subject.source, self._samples, self._settings, self._device, self._spawner
            )
        except Busy as load:
            return {"busy": str(load)}
        except UsageError as error:
            return {"refused": f"cannot judge {subject.name}: {error}", "cause": _cause(error)}
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a problem file may raise anything
            fault = user_code.explain(error, loading.FILE_NAME)
            return {"refused": f"the problem {subject.name} fails: {fault}", "cause": _cause(error)}
        return {"bench": asdict(self._evaluator.bench), "workers": self._evaluator.capacity.workers}

    def _answer(self, request: Message, caller: Channel) -> None:
        with closing(caller), suppress(Disconnected):
            try:
                precision.configure(self._settings.precision, self._device)  # each thread has its own
                reply: Message = {"result": self._do(request)}
            except Busy as load:
                reply = {"busy": str(load)}
            except Exception as error:  # noqa: BLE001 - the caller retries with a new judge
                reply = {"fault": user_code.explain(error, loading.FILE_NAME)}
            caller.send(reply)

    def _do(self, request: Message) -> Message:
        match request:
            case {"evaluate": source, "rival": incumbent, "seed": seed}:
                others = incumbent and Incumbent(**incumbent), seed and msgspec.convert(seed, SeedBaseline)
                return asdict(self._evaluator.evaluate(source, *others))
            case {"passes": source, "precision": setting}:
                return {"ok": self._passes(source, setting)}
            case {"disassemble": source, "shape": shape}:
                return self._evaluator.disassemble(source, shape)
            case {"sanitize": source}:
                return self._evaluator.sanitize(source)
        return asdict(self._evaluator.time_baseline(request["baseline"], request["source"]))

    def _passes(self, source: str, setting: Precision) -> bool:
        """Under another precision. Its flags are the whole process's, so nothing else may be under way."""
        settings = self._settings.model_copy(update={"precision": setting, "shared": True})
        with precision.set_aside(), suppress(UsageError):
            evaluator = Evaluator(self._subject.source, self._samples, settings, self._device, self._spawner)
            with closing(evaluator):
                return evaluator.evaluate(source).ok
        return False


def _cause(error: BaseException) -> Cause:
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
        return "too large"
    return error.cause if isinstance(error, NoStart) else "failing"


if __name__ == "__main__":
    with suppress(Disconnected):
        Server(Channel(int(sys.argv[1])), Channel(int(sys.argv[2]))).run()
    os.killpg(0, signal.SIGKILL)  # nobody is left to hear the verdicts in flight
