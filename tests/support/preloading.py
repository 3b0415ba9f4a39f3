"""Judges on the CPU whose processes are forked with PyTorch loaded. That saves seconds for each.

They have one thread. Files that are marked `cold` have the product's own start, and its own threads.
Run as a script, this file is the command line with such judges.
"""

import os
import socket
import subprocess
import threading
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from evolve import cli
from evolve.fitness import client
from evolve.fitness.confinement.environment import worker_environment
from evolve.fitness.wire import Channel
from evolve.utils import processes

VARIABLE = "PRELOADED_JUDGES"
# Each of pytest's workers has one core. Threads that spin on another's core make both twice as slow.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@contextmanager
def fork_servers():
    """Start the fork servers, and yield the value of `VARIABLE` that leads to them."""
    name = uuid.uuid4().hex
    environments = {
        "judge": {**os.environ, **client._JUDGE_VARIABLES},
        "worker": {
            **worker_environment(),
            "TRITON_INTERPRET": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        },
    }
    with ExitStack() as servers:
        for package, variables in environments.items():
            [*python, _, module], variables = processes.module_command(f"evolve.fitness.{package}", variables)
            with socket.create_server(f"\0{name}-{package}", family=socket.AF_UNIX) as listener:
                end = listener.fileno()
                command = [*python, Path(__file__).with_name("fork_server.py"), module, str(end)]
                server = subprocess.Popen(
                    command, env=variables | ONE_THREAD, pass_fds=[end], stdin=subprocess.PIPE
                )
            servers.enter_context(server)
        yield name


class Fork:
    """As much of a `Popen` as a judge's caller uses."""

    def __init__(self, address, variables, descriptors):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
        self._server, self._waiting = Channel(connection), threading.Lock()
        self._server.send({"folder": str(Path.cwd()), "variables": variables}, descriptors)
        self.pid, self.returncode = self._server.receive(int), None

    def wait(self, timeout=None):
        with self._waiting:
            if self.returncode is None:
                try:
                    self.returncode = self._server.receive(int, timeout)
                except TimeoutError:
                    raise subprocess.TimeoutExpired("fork", timeout) from None
                self._server.close()
        return self.returncode


class Processes(client._Processes):
    """A judge's processes, forked from the servers if it is on the CPU."""

    def __init__(self, load):
        self._servers = os.environ.get(VARIABLE) if load.device == "cpu" else None
        super().__init__(load)

    def _launch(self, package, variables, *ends):
        if not self._servers:
            return super()._launch(package, variables, *ends)
        _, variables = processes.module_command(package, variables)
        return Fork(f"\0{self._servers}-{package}", variables, [end.fileno() for end in (self._log, *ends)])


if __name__ == "__main__":
    client._Processes = Processes
    cli.main()
