"""Runs a job on a model in a separate process.

That way the command line never starts CUDA, the model's memory is free while its kernels are judged, and a
kernel that crashes can be named.
"""

import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TypeVar

from evolve.core.errors import UsageError
from evolve.fitness import require_device_name
from evolve.models.manifest import Manifest, Subject
from evolve.models.reports import VERIFICATION_FILE, Profile, Verification
from evolve.store.run_dirs import MODEL_FILE
from evolve.utils import documents, processes
from evolve.utils.ownership import require_replaceable

Result = TypeVar("Result")
_DEFAULT_TOP = 5
JOB, RESULT, ERROR, _SUSPECT = "job.json", "result.json", "error.txt", "suspect.txt"


@dataclass(frozen=True)
class Job:
    """What the model's process is to do."""

    kind: Literal["profile", "extract", "verify"]
    subject: Subject
    device: str | None
    path: str | None  # of the trace, or the folder
    top: int = 0
    compile: bool = False
    crashed: dict[str, str] = field(default_factory=dict)  # the suspects that crashed it before, with reasons


@dataclass(frozen=True)
class CrashMarker:
    """Names the kernel under test in a file, so that the parent knows which one crashed the process."""

    scratch: Path
    crashed: dict[str, str]

    @contextmanager
    def blaming(self, suspect: str) -> Iterator[None]:
        """Blame this suspect if the process ends, or an exception escapes, inside the block."""
        (self.scratch / _SUSPECT).write_text(suspect)
        yield
        (self.scratch / _SUSPECT).unlink()


class _Crash(Exception):
    """The model's process ended while a suspect was being tested."""

    def __init__(self, suspect: str, reason: str) -> None:
        self.suspect = suspect
        self.reason = reason


def profile(subject: Subject, device: str | None, trace: Path | None) -> Profile:
    """Return a model's profile, and write a Chrome trace if a path is given."""
    if trace:
        require_replaceable(trace)
    return _run(Job("profile", subject, device, str(trace) if trace else None), Profile)


def extract(subject: Subject, folder: Path, device: str | None, top: int | None) -> Manifest:
    """Write a model's `top` bottlenecks into a folder as problems, and return their manifest."""
    top = _DEFAULT_TOP if top is None else top
    if top < 1:
        raise UsageError(f"--top takes a number of at least 1, not {top}")
    if (folder / MODEL_FILE).exists():
        raise UsageError(f"{folder} already holds a model's problems; choose another folder with -o")
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, but a model's problems need a folder")
    return _run(Job("extract", subject, device, str(folder), top), Manifest)


def verify(folder: Path, device: str | None, *, compile: bool) -> Verification:
    """Try the winners in the model, and store the result. After a crash, start again without that kernel."""
    manifest = Manifest.read(folder)
    subject = manifest.subject.moved(folder, Path())
    if subject.is_missing(Path()):
        raise UsageError(
            f"the model is no longer at {subject.location}; to say where it is, "
            f"run `evolve optimize MODEL -o {shlex.quote(str(folder))}` with its options as before"
        )
    job = Job("verify", subject, manifest.device_for(device), str(folder), compile=compile)
    while True:
        try:
            verification = _run(job, Verification)
        except _Crash as crash:
            job.crashed[crash.suspect] = f"it crashes the model: {crash.reason}"
        else:
            documents.write(folder / VERIFICATION_FILE, verification)
            return verification


def _run(job: Job, kind: type[Result]) -> Result:
    """Run a job in a new process, and return its result. Raises _Crash or UsageError."""
    require_device_name(job.device)
    with TemporaryDirectory(prefix="evolve-model-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        documents.write(scratch / JOB, job)
        command, variables = processes.module_command("evolve.models")
        # The model's prints go to standard error, to stay out of JSON output. The child exits when its
        # standard input closes, which happens however this process ends.
        with subprocess.Popen(
            [*command, name],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=sys.__stderr__,
            start_new_session=True,
        ) as process:
            try:
                status = process.wait()
            finally:
                process.kill()
        if (scratch / RESULT).exists():
            return documents.read(scratch / RESULT, kind)
        reason = (scratch / ERROR).read_text() if (scratch / ERROR).exists() else _describe_exit(job, status)
        if (scratch / _SUSPECT).exists():
            raise _Crash((scratch / _SUSPECT).read_text(), reason)
        raise UsageError(reason)


def _describe_exit(job: Job, status: int) -> str:
    if status == -signal.SIGKILL:
        return f"the process of {job.subject.name} was killed, probably for lack of memory"
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return f"the process of {job.subject.name} ended with {cause}"
