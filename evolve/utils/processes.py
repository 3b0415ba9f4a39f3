"""Starts other processes: a user's command, of which nothing may outlive the call, or a module of ours."""

import asyncio
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from evolve.core.limits import FILE_BYTES

# The pipe closes however we end, kill -9 included, and the watcher then kills its process group.
_WATCHED = '(read _ < /dev/fd/{pipe}; kill -KILL 0) > /dev/null 2>&1 & exec sh -c "$0"'


@dataclass(frozen=True)
class Finished:
    """The exit status and output of a command."""

    status: int
    stdout: str
    stderr: str

    @property
    def error_line(self) -> str:
        """The exit status, with the last line of output."""
        lines = (self.stderr.strip() or self.stdout.strip()).splitlines()
        return ": ".join([f"exit status {self.status}", *lines[-1:]])


def module_command(name: str, variables: Mapping[str, str] = os.environ) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment that run one of evolve's modules.

    The process finds this copy of evolve, and nothing in the working folder.
    """
    path = filter(None, [variables.get("PYTHONPATH"), str(Path(__file__).parents[2])])
    return [sys.executable, "-P", "-m", name], {**variables, "PYTHONPATH": os.pathsep.join(path)}


async def run(
    command: str, timeout: float, stdin: str = "", variables: Mapping[str, str] | None = None
) -> Finished:
    """Run a shell command to its end, or kill it and raise TimeoutError."""
    read_end, write_end = os.pipe()
    # Files, unlike pipes, need no reader, and nobody waits for a stray child to close them.
    with TemporaryFile() as stdin_file, TemporaryFile() as out, TemporaryFile() as errors:
        try:
            stdin_file.write(stdin.encode(errors="replace"))
            stdin_file.seek(0)
            process = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _WATCHED.format(pipe=read_end), command),
                stdin=stdin_file,
                stdout=out,
                stderr=errors,
                env={**os.environ, **(variables or {})},
                pass_fds=[read_end],
                start_new_session=True,  # Ctrl-C is for us, and we want the reply in flight
            )
            try:
                status = await asyncio.wait_for(process.wait(), timeout)
            except TimeoutError:
                process.kill()
                await process.wait()
                raise
        finally:
            os.close(read_end)
            os.close(write_end)
        out.seek(0)
        errors.seek(0)
        return Finished(status, *(file.read(FILE_BYTES).decode(errors="replace") for file in (out, errors)))
