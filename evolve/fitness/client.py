"""The caller's handle on a judge process."""

import logging
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from typing import Self

from pydantic import TypeAdapter

from evolve.backends import backend_of
from evolve.config import FitnessSettings
from evolve.core.errors import Busy, JudgeFailed, NoStart, UsageError
from evolve.core.records import (
    COMPILED,
    Baseline,
    Bench,
    Disassembly,
    Inspection,
    Precision,
    Problem,
    Timing,
    Verdict,
)
from evolve.core.source import fingerprint
from evolve.fitness.confinement import protections
from evolve.fitness.devices import require_compiler, require_device_name
from evolve.fitness.wire import Channel, Disconnected, Message
from evolve.utils import processes

# Workers get these variables and no others, so that no key reaches a candidate.
_WORKER_VARIABLES = re.compile(
    r"PATH|LD_LIBRARY_PATH|LIBRARY_PATH|CPATH|CC|CXX|LANG|LC_ALL|PYTHON(PATH|HOME|USERBASE)|HOME"
    r"|CUDA_(HOME|PATH|VISIBLE_DEVICES|DEVICE_ORDER)|TORCH_CUDA_ARCH_LIST|(OMP|MKL)_NUM_THREADS|TRITON_\w+_PATH"
)
# Freed memory stays in the process, as it does on a GPU, so that page faults stay out of CPU timings.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
_JUDGE_VARIABLES = {
    "OMP_WAIT_POLICY": "passive",  # idle threads would spin on the cores that a worker is timed on
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # large cases of changing sizes would fragment
}
_TRIES = 3
_KILLED = "it was killed, probably for want of memory"
_VERDICT = TypeAdapter(Verdict)
_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class Incumbent:
    """The incumbent that a candidate must beat to be confirmed."""

    source: str
    time_us: float


@dataclass(frozen=True)
class SeedBaseline:
    """The seed, which a would-be elite is timed beside, and must not trail by much at any shape."""

    source: str
    timings: Sequence[
        Timing
    ]  # at the listed shapes and then the unlisted, if it has been timed on this bench


class Judge:
    """Use as a context manager. `evaluate` may be called from `workers` threads at once."""

    def __init__(
        self, problem: Problem, settings: FitnessSettings, device: str | None, samples: bytes | None = None
    ) -> None:
        """`samples` is the content of the problem's samples.pt, if it has one."""
        require_device_name(device)
        self._opening = {
            "problem": asdict(problem),
            "settings": settings.model_dump(),
            "device": device,
            "samples": samples,
        }
        self._lock = threading.Lock()
        self._closed = False
        self._processes = _Processes(self._opening)
        self.bench = TypeAdapter(Bench).validate_python(self._processes.greeting["bench"])
        self.workers: int = self._processes.greeting["workers"]
        if missing := [name for name, found in protections().items() if not found]:
            _log.warning(f"This kernel cannot confine candidates' {', '.join(missing)}. Going on without.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._processes.close()

    def evaluate(
        self, source: str, incumbent: Incumbent | None = None, seed: SeedBaseline | None = None
    ) -> Verdict:
        require_compiler(backend_of(source).name, self.bench.device)
        request = {
            "evaluate": source,
            "rival": incumbent and asdict(incumbent),
            "seed": seed and asdict(seed),
        }
        return _VERDICT.validate_python(self._ask(request))

    def time_baseline(self, name: str = COMPILED, source: str | None = None) -> Baseline:
        """Of a kernel, or with none of torch.compile."""
        return TypeAdapter(Baseline).validate_python(self._ask({"baseline": name, "source": source}))

    def passes(self, source: str, precision: Precision) -> bool:
        """Whether it would under another setting. No other call may be in flight."""
        return bool(self._ask({"passes": source, "precision": precision})["ok"])

    def sanitize(self, source: str) -> Inspection:
        return Inspection(fingerprint(source), self.bench.key, **self._ask({"sanitize": source}))

    def disassemble(self, source: str, shape: int) -> Disassembly:
        """`shape` is the number of a timed one. Raises UsageError if its machine code cannot be read."""
        require_compiler(backend_of(source).name, self.bench.device)
        answer = self._ask({"disassemble": source, "shape": shape})
        if "reason" in answer:
            raise UsageError(f"the machine code of {fingerprint(source)} cannot be read: {answer['reason']}")
        return Disassembly(fingerprint(source), self.bench.hardware, answer["counts"])

    def _ask(self, request: Message) -> Message:
        """A fault of the harness is retried, and never becomes a verdict."""
        for _ in range(_TRIES):
            processes = self._processes
            answer = processes.ask(request)
            if "result" in answer:
                return dict(answer["result"])
            if "busy" in answer:
                raise _busy(answer)
            self._restart(processes, answer["fault"])
        raise JudgeFailed(
            f"the judge failed {_TRIES} times, through no fault of the kernel: {answer['fault']}"
        )

    def _restart(self, failed: "_Processes", fault: str) -> None:
        with self._lock:
            if self._closed:
                raise UsageError("the judge was closed")
            if self._processes is failed:
                _log.warning(f"The judge starts again after a fault of its own: {fault:.200}")
                failed.close()
                self._processes = _Processes(self._opening)


def _busy(answer: Message) -> Busy:
    return Busy(f"{answer['busy']}; wait for it, choose another --device, or set `fitness: {{shared: true}}`")


def worker_environment() -> dict[str, str]:
    allowed = {name: value for name, value in os.environ.items() if _WORKER_VARIABLES.fullmatch(name)}
    return allowed | _KEEP_FREED_MEMORY


class _Processes:
    """A judge process and its spawner of workers. Both end when our socket closes, however we end."""

    def __init__(self, opening: Message) -> None:
        self._sending = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        to_spawner, to_judge = socket.socketpair()
        self._control = Channel(ours)
        with theirs, to_spawner, to_judge:
            self._spawner = self._launch("worker", worker_environment(), to_judge)
            self._judge = self._launch("judge", {**os.environ, **_JUDGE_VARIABLES}, theirs, to_spawner)
        try:
            self.greeting = self._greet(opening)
        except BaseException:
            self.close()
            raise

    def _launch(
        self, package: str, variables: dict[str, str], *ends: socket.socket
    ) -> subprocess.Popen[bytes]:
        command, variables = processes.own_module(f"evolve.fitness.{package}", variables)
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

    def _greet(self, opening: Message) -> Message:
        try:
            self._control.send(opening)
            greeting = self._control.receive()
        except Disconnected:
            message = f"the judge stopped while loading the problem: {self._last_words()}"
            raise (NoStart(message, "too large") if _KILLED in message else UsageError(message)) from None
        if "busy" in greeting:
            raise _busy(greeting)
        if fault := greeting.get("refused"):
            raise NoStart(fault, greeting["cause"]) if greeting["cause"] else UsageError(fault)
        return greeting

    def ask(self, request: Message) -> Message:
        """Each request travels on a socket of its own, so answers need no sorting."""
        ours, theirs = socket.socketpair()
        with closing(Channel(ours)) as channel:
            try:
                with theirs, self._sending:
                    self._control.send(request, [theirs.fileno()])
                return channel.receive()
            except Disconnected:
                return {"fault": self._last_words()}

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            if self._judge.wait(5) == -9:
                return _KILLED
        with suppress(ValueError):  # another thread has closed the log
            self._log.seek(0)
            if lines := self._log.read().decode(errors="replace").strip().splitlines():
                return lines[-1]
        return f"exit status {self._judge.returncode}"

    def close(self) -> None:
        self._control.close()
        with suppress(ProcessLookupError):
            os.killpg(self._judge.pid, signal.SIGKILL)
        self._judge.wait()
        self._spawner.wait()  # it sees the judge go, kills the workers and removes their files
        self._log.close()
