"""`evolve kernelbench`, and its scores as text for people."""

from __future__ import annotations

import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evolve.cli import output
from evolve.cli.output import columns, say
from evolve.cli.parameters import Config, Device, Json
from evolve.utils.text import one_line

if TYPE_CHECKING:
    from evolve.suites.scores import Scoreboard

app = typer.Typer()


@app.command()
def kernelbench(
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="A checkout; the Hub's data set if left out.")
    ] = None,
    level: Annotated[list[int] | None, typer.Option(help="May be repeated; 1 to 3 if left out.")] = None,
    ids: Annotated[str | None, typer.Option(help="Within each level, such as 1,5,10-20.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="runs/kernelbench if left out.")] = None,
    config: Config = None,
    device: Device = None,
    evals: Annotated[int | None, typer.Option(help="Stop each campaign at this many evaluations.")] = None,
    minutes: Annotated[float | None, typer.Option(help="Stop each at this much running time.")] = None,
    usd: Annotated[float | None, typer.Option(help="Stop each at this much LLM spend.")] = None,
    solutions: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Score the solutions there, and run no campaign.")
    ] = None,
    sample: Annotated[int, typer.Option(help="The sample number in the solutions' file names.")] = 0,
    as_json: Json = False,
) -> None:
    """Evolve solutions to KernelBench's problems, or score anyone's, under our rule and KernelBench's."""
    from evolve.cli.live import watching
    from evolve.suites import runner, tasks

    chosen = tasks.load(source or tasks.DATA_SET, level or (), ids)
    folder = out or Path("runs", f"kernelbench-{solutions.resolve().name}" if solutions else "kernelbench")
    limits = {"evals": evals, "minutes": minutes, "usd": usd}
    with watching(sys.stderr if as_json else sys.stdout) as watch:
        board = runner.run(
            chosen, runner.SuiteOptions(folder, config, device, limits, solutions, sample), watch
        )
    (output.as_json if as_json else _scoreboard)(board)


def _scoreboard(board: Scoreboard) -> None:
    statuses = Counter(one.evolve.status for one in board.problems)
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
    say(f"\nOf {len(board.problems)} chosen: {counts}\n")
    rows = [
        ["rule", "against", "correct", "geometric mean", *(f"fast_{p}" for p in board.evolve.eager.fast_p)]
    ]
    for rule, totals in (("evolve", board.evolve), ("KernelBench", board.kernelbench)):
        for baseline, speeds in (("eager", totals.eager), ("torch.compile", totals.compiled)):
            mean = f"{speeds.geometric_mean:.2f}×" if speeds.geometric_mean else "-"
            shares = (f"{one:.0%}" for one in speeds.fast_p.values())
            rows.append([rule, baseline, f"{totals.correct_rate:.0%}", mean, *shares])
    columns(rows)
    if failures := max(board.evolve.not_compiled, board.kernelbench.not_compiled):
        say(f"torch.compile fails on {failures} of them, where eager stands in for it.")
    if machines := sorted({one.kernelbench.hardware or "" for one in board.problems} - {""}):
        say(f"Measured on {' and on '.join(machines)}.")
    if board.only_kernelbench:
        say("\nThese pass KernelBench's rule, and fail ours:")
    for score in (one for one in board.problems if one.passes_theirs_only):
        fault = f"{score.evolve.stage or score.evolve.status}: {score.evolve.reason}"
        say(f"  {score.level}/{score.name}: {one_line(fault, 200)}")
    say(f"\nEach level's results are in {Path(board.folder, 'level_L')}.")
    if board.waiting:
        more = f"and so for {len(board.waiting) - 1} more; " * (len(board.waiting) > 1)
        output.next_steps({f"evolve ask {shlex.quote(board.waiting[0])}": f"{more}then tell, and run again"})
