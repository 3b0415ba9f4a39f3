"""Makes SIGTERM and SIGHUP end a command as Ctrl-C does."""

import os
import select
import signal

_READER_EXIT_WAIT_MS = 100


def install_handlers() -> None:
    """Turn SIGTERM and SIGHUP into KeyboardInterrupt."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it is ignored
        signal.signal(signal.SIGHUP, _on_hangup)


def _on_hangup(*_: object) -> None:
    # A closing terminal sends several, and a second interrupt would abandon the replies in flight.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # Writing to a terminal or a pipe that is gone raises an error, which would abandon them too.
    for descriptor in (1, 2):
        poller = select.poll()
        poller.register(descriptor, select.POLLHUP)
        if poller.poll(_READER_EXIT_WAIT_MS):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    raise KeyboardInterrupt
