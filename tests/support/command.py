"""Runs the real command line in a process of its own."""

import json
import subprocess
import sys
import textwrap

from support import preloading

COMMAND = [sys.executable, "-m", "evolve"]
PRELOADED = [sys.executable, "-P", preloading.__file__]


def evolve(*arguments, status=0, **options):
    judges = arguments[:1] in [("run",), ("check",), ("optimize",), ("ablate",), ("explain",)]
    command = PRELOADED if judges else COMMAND
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def evolve_json(*arguments, **options):
    return json.loads(evolve(*arguments, "--json", **options).stdout)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def python(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
