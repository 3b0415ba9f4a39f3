"""Imports one of the judge's two programs, and then runs it in a fork for each caller.

python fork_server.py MODULE LISTENING_DESCRIPTOR, until its input closes.
"""

import importlib
import os
import runpy
import select
import socket
import sys
import tempfile
from contextlib import suppress

from evolve.core.gc_utils import gc_paused
from evolve.fitness.wire import Channel, Disconnected


def serve(module, listener):
    """Fork for each caller. Return only in the fork, with that caller's connection."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with gc_paused():
            importlib.import_module("torch._dynamo")
            importlib.import_module(f"{module}.__main__")
            del sys.modules[f"{module}.__main__"]
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return Channel(connection)
        connection.close()
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
    os._exit(0)


def run(module, caller):
    descriptors = []
    request = caller.receive(dict, descriptors=descriptors)
    if (pid := os.fork()) == 0:
        os.setsid()
        caller.send(os.getpid())
        caller.close()
        become(module, request, *descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    with suppress(Disconnected):
        caller.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def become(module, request, log, *ends):
    for standard, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
        os.dup2(descriptor, standard)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["variables"])
    tempfile.tempdir = None
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    sys.argv[1:] = map(str, ends)
    runpy.run_module(module, run_name="__main__")
    os._exit(0)


if __name__ == "__main__":
    run(sys.argv[1], serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2]))))
