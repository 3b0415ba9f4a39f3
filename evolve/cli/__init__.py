"""The command line. Each command parses its arguments, makes one call, and prints the result."""

import os
import signal
import sys

from evolve.cli import signals
from evolve.core.errors import UsageError
from evolve.utils.text import printable


def main() -> None:
    """Run the `evolve` command. A UsageError becomes one line of text and exit status 2."""
    from evolve.cli.commands import app

    signals.install_handlers()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="evolve")
    except UsageError as error:
        print(f"evolve: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
