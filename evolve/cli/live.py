"""Shows a run's progress: as a table that updates in a terminal, and as plain lines anywhere else."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from itertools import repeat
from typing import TextIO

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from evolve.campaign import Progress, ProgressCallback
from evolve.cli.summary import format_speedup
from evolve.core.units import format_time
from evolve.utils.plurals import counted
from evolve.utils.text import printable


class _ConsoleHandler(logging.Handler):
    """Prints log records, in colour on a terminal."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        line = printable(record.getMessage())
        if not self._console.is_terminal:
            self._console.out(line, highlight=False)
        elif record.levelno >= logging.WARNING:
            self._console.print(Text(line, "yellow"))
        else:
            text = Text(line)
            text.highlight_regex(r" improved .*? [µm]s", "bold green")
            text.highlight_regex(r" (rejected|unusable) ", "red")
            self._console.print(text, no_wrap=True, overflow="ellipsis")


@contextmanager
def logging_to(stream: TextIO) -> Iterator[Console]:
    """Send evolve's log to a stream, and yield its console.

    Whatever a plug-in or a library prints goes there too, so that it cannot corrupt JSON output.
    """
    console = Console(file=stream, force_terminal=stream.isatty())
    logger, handler = logging.getLogger("evolve"), _ConsoleHandler(console)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with redirect_stdout(stream):
            yield console
    finally:
        logger.removeHandler(handler)


@contextmanager
def live_progress(as_json: bool) -> Iterator[ProgressCallback | None]:
    """Show the log, and yield a callback that redraws the progress table, or None with no terminal.

    With `as_json` both go to standard error, which leaves standard output to the JSON.
    """
    with logging_to(sys.stderr if as_json else sys.stdout) as console:
        if console.is_terminal:
            # Drawing takes a core from CPU timings, so it happens only when there is a snapshot.
            starting = Text("Measuring PyTorch and the seeds…", "dim")
            with Live(starting, console=console, auto_refresh=False, transient=True) as live:
                live.refresh()
                yield lambda progress: live.update(_progress_view(progress), refresh=True)
        else:
            yield None


def _progress_view(progress: Progress) -> Group:
    numbers = (Column(name, justify="right", no_wrap=True) for name in ("kernels", "evals", "best"))
    idea = Column("current idea", no_wrap=True, ratio=1)
    table = Table(Column("island", no_wrap=True), *numbers, idea, box=box.SIMPLE_HEAD, expand=True)
    for island in progress.islands:
        text = Text(printable(island.idea.text if island.idea else "-"))
        table.add_row(
            Text(island.name), str(island.members), str(island.evaluations), format_time(island.best_us), text
        )
    totals = Table.grid(padding=(0, 2))
    totals.add_row(
        ProgressBar(total=1, completed=progress.share_of_budget, width=14),
        f"{timedelta(seconds=int(progress.seconds))} · {counted(progress.evaluations, 'eval')}"
        f" · {counted(progress.replies, 'reply')} · {counted(progress.migrations, 'migration')}"
        f" · ${progress.usd:.2f}",
    )
    return Group(table, *_best_lines(progress), totals)


def _best_lines(progress: Progress) -> list[Text]:
    best_us, gain = progress.best_us, progress.gain
    if not best_us:
        return [Text("best none yet", "bold")]
    overall = format_speedup(best_us, gain.seed_us, gain.interval) if gain else format_time(best_us)
    times = zip(
        progress.shapes, progress.best_times_us, gain.seed_times_us if gain else repeat(None), strict=False
    )
    shapes = [
        Text(f"  {printable(label)}: {format_speedup(shape_us, seed_us)}")
        for label, shape_us, seed_us in times
    ]
    headline = Text(f"best {overall}; {progress.speedup:.2f}× PyTorch's", "bold")
    return [headline, *(shapes if len(shapes) > 1 else [])]
