"""Runs a job on a model in a process of its own.

So the command line never starts CUDA, the model's memory is free while its kernels are judged, and a kernel
that crashes is named.
"""

import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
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
_TOP = 5
JOB, RESULT, ERROR, _SUSPECT = "job.json", "result.json", "error.txt", "suspect.txt"


@dataclass(frozen=True)
class Job:
    kind: Literal["profile", "extract", "verify"]
    subject: Subject
    device: str | None
    path: str | None  # of the trace, or the folder
    top: int = 0
    compile: bool = False
    crashed: dict[str, str] = field(default_factory=dict)  # how, by suspect


@dataclass(frozen=True)
class Suspicion:
    """Leaves word of the kernel that is on trial, in case the process dies of it."""

    scratch: Path
    crashed: dict[str, str]

    @contextmanager
    def of(self, suspect: str) -> Iterator[None]:
        (self.scratch / _SUSPECT).write_text(suspect)
        yield
        (self.scratch / _SUSPECT).unlink()


class _Crash(Exception):
    def __init__(self, suspect: str, how: str) -> None:
        self.suspect = suspect
        self.how = how


def profile(subject: Subject, device: str | None, trace: Path | None) -> Profile:
    if trace:
        require_replaceable(trace)
    return _run(Job("profile", subject, device, str(trace) if trace else None), Profile)


def extract(subject: Subject, folder: Path, device: str | None, top: int | None) -> Manifest:
    top = _TOP if top is None else top
    if top < 1:
        raise UsageError(f"--top takes a number of at least 1, not {top}")
    if (folder / MODEL_FILE).exists():
        raise UsageError(f"{folder} already holds a model's problems; choose another folder with -o")
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, but a model's problems need a folder")
    return _run(Job("extract", subject, device, str(folder), top), Manifest)


def verify(folder: Path, device: str | None, *, compile: bool) -> Verification:
    manifest = Manifest.read(folder)
    subject = manifest.subject.moved(folder, Path())
    if subject.is_lost(Path()):
        raise UsageError(
            f"the model is no longer at {subject.location}; to say where it is, "
            f"run `evolve optimize MODEL -o {shlex.quote(str(folder))}` with its options as before"
        )
    job = Job("verify", subject, manifest.device_for(device), str(folder), compile=compile)
    while True:
        try:
            verification = _run(job, Verification)
        except _Crash as crash:
            job = replace(job, crashed={**job.crashed, crash.suspect: f"it crashes the model: {crash.how}"})
        else:
            documents.write(folder / VERIFICATION_FILE, verification)
            return verification


def _run(job: Job, kind: type[Result]) -> Result:
    require_device_name(job.device)
    with TemporaryDirectory(prefix="evolve-model-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        documents.write(scratch / JOB, job)
        command, variables = processes.own_module("evolve.models")
        # What the model prints must stay out of our JSON. Its input closes however we end, and it then ends.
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
        how = (scratch / ERROR).read_text() if (scratch / ERROR).exists() else _ending(job, status)
        if (scratch / _SUSPECT).exists():
            raise _Crash((scratch / _SUSPECT).read_text(), how)
        raise UsageError(how)


def _ending(job: Job, status: int) -> str:
    if status == -signal.SIGKILL:
        return f"the process of {job.subject.name} was killed, probably for want of memory"
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return f"the process of {job.subject.name} ended with {cause}"
