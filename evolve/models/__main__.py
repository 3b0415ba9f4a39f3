"""The process that loads a model. Its argument is a folder that holds the job, and gets the result."""

import logging
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import torch

from evolve.core.errors import UsageError
from evolve.fitness import precision
from evolve.fitness.judge import hardware
from evolve.models import extraction, session, verifying, workloads
from evolve.models.session import CrashMarker, Job
from evolve.problems import user_code
from evolve.utils import documents

_RECOMPILE_LIMIT = 256  # each set of kernels compiles the model's forward once more


def run_job(job: Job, scratch: Path) -> object:
    """Load the job's model, and return the result of profiling, extracting or verifying it."""
    device = hardware.choose(job.device)
    precision.configure("strict", device)
    workload = workloads.load(job.subject, device, scratch)
    path = Path(job.path or "")
    if job.kind == "profile":
        return extraction.profile(workload, job.subject.name, path if job.path else None)
    if job.kind == "extract":
        verifying.require_checkable(workload)  # before any budget is spent on it
        return extraction.extract(workload, job.subject, path, job.top)
    with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
        return verifying.verify(
            workload, path, compile=job.compile, crash_marker=CrashMarker(scratch, job.crashed)
        )


def exit_with_parent(scratch: Path, pipe: int) -> None:
    """Wait until the parent's pipe closes, then delete the scratch folder and kill this process group."""
    os.read(pipe, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main(scratch: Path) -> None:
    """Run the job in a folder, and write its result or its error there."""
    log = logging.getLogger("evolve")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    job = documents.read(scratch / session.JOB, Job)
    try:
        documents.write(scratch / session.RESULT, run_job(job, scratch))
    except UsageError as error:
        (scratch / session.ERROR).write_text(str(error))
    except (Exception, SystemExit) as error:  # noqa: BLE001 - a model may raise anything
        file = Path(job.subject.location).name if job.subject.member else "problem.py"
        (scratch / session.ERROR).write_text(f"{job.subject.name} fails: {user_code.explain(error, file)}")


if __name__ == "__main__":
    folder = Path(sys.argv.pop())  # a model's file may parse the arguments
    threading.Thread(target=exit_with_parent, args=(folder, os.dup(0)), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    main(folder)
