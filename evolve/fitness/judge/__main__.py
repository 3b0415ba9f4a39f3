"""The judge process: loads a problem, then answers each request in a thread of its own."""

import importlib
import os
import signal
import sys
import threading
from contextlib import closing, suppress
from typing import Any

import torch

from evolve.config import FitnessSettings
from evolve.core.errors import Cause, DeviceBusy, ProblemUnusable, UsageError
from evolve.core.gc_utils import gc_paused
from evolve.core.records import FailureKind, Precision
from evolve.fitness import error_kinds, precision
from evolve.fitness.judge import hardware
from evolve.fitness.judge.evaluator import Evaluator
from evolve.fitness.judge.failures import NoResult
from evolve.fitness.judge.remote.spawner import SpawnerClient
from evolve.fitness.protocol import (
    BusyAnswer,
    Diagnose,
    Disassemble,
    Evaluate,
    JudgeFault,
    JudgeInfo,
    LoadProblem,
    PassesUnder,
    Refused,
    Request,
    Sanitize,
    TimeBaseline,
)
from evolve.fitness.wire import Channel, Disconnected, Done, Message, any_subclass
from evolve.problems import loading, user_code


class Server:
    """Serves one client, for one problem."""

    def __init__(self, control: Channel, spawner: Channel) -> None:
        self._control = control
        self._to_spawner = spawner
        self._load: LoadProblem = control.receive(LoadProblem)
        self._settings = FitnessSettings(**self._load.settings)

    def run(self) -> None:
        """Load the problem, and answer requests until the client disconnects."""
        self._control.send(answer := self._load_problem())
        while isinstance(answer, Done):
            descriptors: list[int] = []
            request = self._control.receive(any_subclass(Request), descriptors=descriptors)
            threading.Thread(target=self._answer, args=(request, Channel(descriptors[0]))).start()

    def _handle(self, request: Request[Any]) -> object:
        """Carry out a request, and return its result."""
        match request:
            case Evaluate(source, incumbent, seed):
                return self._evaluator.evaluate(source, incumbent, seed)
            case TimeBaseline(name, baseline_source):
                return self._evaluator.time_baseline(name, baseline_source)
            case PassesUnder(source, setting):
                return self._passes_under(source, setting)
            case Sanitize(source):
                return self._evaluator.sanitize(source)
            case Disassemble(source, shape):
                return self._evaluator.disassemble(source, shape)
            case Diagnose(source, shape):
                return self._evaluator.diagnose(source, shape)
        raise NotImplementedError(type(request).__name__)

    def _answer(self, request: Request[Any], caller: Channel) -> None:
        with closing(caller), suppress(Disconnected):
            try:
                precision.configure(self._settings.precision, self._device)  # each thread has its own flags
                answer: Message = Done(self._handle(request))
            except DeviceBusy as load:
                answer = BusyAnswer(str(load))
            except NoResult as error:
                answer = Refused(str(error))
            except Exception as error:  # noqa: BLE001 - the caller retries with a new judge
                answer = JudgeFault(user_code.explain(error, loading.FILE_NAME))
            caller.send(answer)

    def _load_problem(self) -> Message:
        name = self._load.problem.name
        try:
            self._device: torch.device = hardware.choose(self._load.device)
            self._spawner = SpawnerClient(self._to_spawner, self._device)
        except (UsageError, RuntimeError) as error:
            return Refused(f"cannot judge {name}: {error}")
        try:
            # Counting FLOPs needs this slow import, and the spawner is busy with its own now.
            with gc_paused():
                importlib.import_module("torch._dynamo")
            self._evaluator = self._new_evaluator(self._settings)
        except DeviceBusy as load:
            return BusyAnswer(str(load))
        except UsageError as error:
            return Refused(f"cannot judge {name}: {error}", _cause(error))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a problem file may raise anything
            fault = user_code.explain(error, loading.FILE_NAME)
            return Refused(f"the problem {name} fails: {fault}", _cause(error))
        return Done(JudgeInfo(self._evaluator.bench, self._evaluator.capacity.workers))

    def _passes_under(self, source: str, setting: Precision) -> bool:
        settings = self._settings.model_copy(update={"precision": setting, "shared": True})
        with precision.set_aside(), suppress(UsageError), closing(self._new_evaluator(settings)) as evaluator:
            return evaluator.evaluate(source).ok
        return False

    def _new_evaluator(self, settings: FitnessSettings) -> Evaluator:
        return Evaluator(self._load.problem.source, self._load.samples, settings, self._device, self._spawner)


def _cause(error: BaseException) -> Cause:
    """Return why a problem cannot be judged, given what loading it raised."""
    if error_kinds.kind_of(error) is FailureKind.OUT_OF_MEMORY:
        return "too large"
    return error.cause if isinstance(error, ProblemUnusable) else "failing"


if __name__ == "__main__":
    with suppress(Disconnected):
        Server(Channel(int(sys.argv[1])), Channel(int(sys.argv[2]))).run()
    os.killpg(0, signal.SIGKILL)  # nobody is left to hear the verdicts in flight
