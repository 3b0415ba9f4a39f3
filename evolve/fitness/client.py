"""The caller's handle on a judge process."""

import logging
import os
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self

from evolve.backends import backend_of
from evolve.config import FitnessSettings
from evolve.core.errors import DeviceBusy, JudgeFailed, ProblemUnusable, UsageError
from evolve.core.records import COMPILED, Baseline, Disassembly, Inspection, Precision, Problem, Verdict
from evolve.fitness.confinement import protections
from evolve.fitness.confinement.environment import worker_environment
from evolve.fitness.devices import require_compiler, require_device_name
from evolve.fitness.protocol import (
    BusyAnswer,
    Disassemble,
    Evaluate,
    Incumbent,
    JudgeFault,
    JudgeInfo,
    LoadProblem,
    PassesUnder,
    Refused,
    Request,
    Sanitize,
    SeedBaseline,
    TimeBaseline,
)
from evolve.fitness.wire import Channel, Disconnected, Done, Result, success_type
from evolve.utils import processes
from evolve.utils.files import require_disk_space

_JUDGE_VARIABLES = {
    "OMP_WAIT_POLICY": "passive",  # idle threads would spin on the cores that a worker is timed on
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # large cases of changing sizes would fragment
}
_TRIES = 3
_log = logging.getLogger("evolve")


class Judge:
    """A judge for one problem on one device.

    Use it as a context manager. It may be called from `workers` threads at once.
    """

    def __init__(
        self, problem: Problem, settings: FitnessSettings, device: str | None, samples: bytes | None = None
    ) -> None:
        """`samples` is the content of the problem's samples.pt, if it has one."""
        require_device_name(device)
        self._load = LoadProblem(problem, settings.model_dump(), device, samples)
        self._lock = threading.Lock()
        self._closed = False
        self._processes = _Processes(self._load)
        self.bench, self.workers = self._processes.info.bench, self._processes.info.workers
        if missing := [name for name, found in protections().items() if not found]:
            _log.warning(f"This kernel cannot confine candidates' {', '.join(missing)}. Going on without.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the judge process and its workers. Requests in flight raise UsageError."""
        with self._lock:
            self._closed = True
            self._processes.close()

    def ask(self, request: Request[Result]) -> Result:
        """Carry out a request, and return its result.

        A fault of this machine or of the judge never becomes a verdict: it is retried, or raised.
        """
        if isinstance(request, Evaluate | Disassemble):
            require_compiler(backend_of(request.source).name, self.bench.device)
        result = self._ask_with_retries(request)
        if isinstance(result, Verdict) and not result.ok:
            require_disk_space(Path(tempfile.gettempdir()))  # its build may have failed on a full disk
        return result

    def evaluate(
        self, source: str, incumbent: Incumbent | None = None, seed: SeedBaseline | None = None
    ) -> Verdict:
        """Check a kernel and time it. If it may beat the incumbent, confirm that."""
        return self.ask(Evaluate(source, incumbent, seed))

    def time_baseline(self, name: str = COMPILED, source: str | None = None) -> Baseline:
        """Time a kernel beside eager PyTorch. With no source, time the reference under torch.compile."""
        return self.ask(TimeBaseline(name, source))

    def passes(self, source: str, precision: Precision) -> bool:
        """Return whether a kernel would pass under another precision. No other call may be in flight."""
        return self.ask(PassesUnder(source, precision))

    def sanitize(self, source: str) -> Inspection:
        """Run a kernel under compute-sanitizer's memory check."""
        return self.ask(Sanitize(source))

    def disassemble(self, source: str, shape: int) -> Disassembly:
        """Count a kernel's instructions at a timed shape. Raise UsageError if they cannot be read."""
        return self.ask(Disassemble(source, shape))

    def _ask_with_retries(self, request: Request[Result]) -> Result:
        for _ in range(_TRIES):
            current = self._processes
            answer = current.ask(request)
            if not isinstance(answer, JudgeFault):
                return _result_of(answer)
            self._restart(current, fault := answer)
        raise JudgeFailed(f"the judge failed {_TRIES} times, through no fault of the kernel: {fault.message}")

    def _restart(self, failed: "_Processes", fault: JudgeFault) -> None:
        with self._lock:
            if self._closed:
                raise UsageError("the judge was closed")
            if self._processes is failed:
                _log.warning(f"The judge starts again after a fault of its own: {fault.message:.200}")
                failed.close()
                self._processes = _Processes(self._load)


def _result_of(answer: Done[Result] | Refused | BusyAnswer) -> Result:
    """Return an answer's result, or raise the error that it reports."""
    if isinstance(answer, BusyAnswer):
        advice = "wait for it, choose another --device, or set `fitness: {shared: true}`"
        raise DeviceBusy(f"{answer.message}; {advice}")
    if isinstance(answer, Refused):
        raise ProblemUnusable(answer.message, answer.cause) if answer.cause else UsageError(answer.message)
    return answer.result


class _Processes:
    """A judge process and its spawner of workers. Both end when our socket closes, however we end."""

    def __init__(self, load: LoadProblem) -> None:
        self._sending = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        to_spawner, to_judge = socket.socketpair()
        self._control = Channel(ours)
        with theirs, to_spawner, to_judge:
            self._spawner = self._launch("worker", worker_environment(), to_judge)
            self._judge = self._launch("judge", {**os.environ, **_JUDGE_VARIABLES}, theirs, to_spawner)
        try:
            self.info: JudgeInfo = _result_of(self._load_problem(load))
        except BaseException:
            self.close()
            raise

    def ask(self, request: Request[Result]) -> Done[Result] | Refused | BusyAnswer | JudgeFault:
        """Send a request, and wait for its answer. Each has a socket of its own, so answers cannot mix."""
        ours, theirs = socket.socketpair()
        with closing(Channel(ours)) as channel:
            try:
                with theirs, self._sending:
                    self._control.send(request, [theirs.fileno()])
                return channel.receive(success_type(request) | Refused | BusyAnswer | JudgeFault)  # type: ignore[no-any-return]
            except Disconnected:
                return self._why_stopped()

    def close(self) -> None:
        """End both processes, and wait for them."""
        self._control.close()
        with suppress(ProcessLookupError):
            os.killpg(self._judge.pid, signal.SIGKILL)
        self._judge.wait()
        self._spawner.wait()  # it sees the judge go, kills the workers and removes their files
        self._log.close()

    def _launch(
        self, package: str, variables: dict[str, str], *ends: socket.socket
    ) -> subprocess.Popen[bytes]:
        command, variables = processes.module_command(f"evolve.fitness.{package}", variables)
        descriptors = [end.fileno() for end in ends]
        return subprocess.Popen(
            [*command, *map(str, descriptors)],
            env=variables,
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for the caller, who may want the verdicts in flight
        )

    def _load_problem(self, load: LoadProblem) -> Any:
        try:
            self._control.send(load)
            return self._control.receive(Done[JudgeInfo] | Refused | BusyAnswer)
        except Disconnected:
            fault = self._why_stopped()
            message = f"the judge stopped while loading the problem: {fault.message}"
            return Refused(message, "too large" if fault.was_killed else None)

    def _why_stopped(self) -> JudgeFault:
        """Return the fault of a judge process that stopped answering: a kill, or its last line of output."""
        with suppress(subprocess.TimeoutExpired):
            if self._judge.wait(5) == -signal.SIGKILL:
                return JudgeFault("it was killed, probably for lack of memory", was_killed=True)
        with suppress(ValueError):  # another thread has closed the log
            self._log.seek(0)
            if lines := self._log.read().decode(errors="replace").strip().splitlines():
                return JudgeFault(lines[-1])
        return JudgeFault(f"exit status {self._judge.returncode}")
