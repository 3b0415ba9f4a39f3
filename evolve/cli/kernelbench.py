"""The `evolve kernelbench` command, and the text that shows its scores."""

from __future__ import annotations

import shlex
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evolve.cli import output
from evolve.cli.output import columns, say
from evolve.cli.parameters import Config, Device, Json
from evolve.utils.plurals import counted
from evolve.utils.text import one_line

if TYPE_CHECKING:
    from evolve.suites.scores import Scoreboard

app = typer.Typer()


@app.command()
def kernelbench(
    source: Annotated[
        str | None,
        typer.Argument(metavar="[SOURCE]", help="A KernelBench checkout; the Hub's data set if left out."),
    ] = None,
    level: Annotated[
        list[int] | None, typer.Option(help="A level; may be repeated; 1 to 3 if left out.")
    ] = None,
    ids: Annotated[str | None, typer.Option(help="The problems in each level, such as 1,5,10-20.")] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The results' folder; runs/kernelbench if left out.")
    ] = None,
    config: Config = None,
    device: Device = None,
    evals: Annotated[int | None, typer.Option(help="Stop each campaign at this many evaluations.")] = None,
    minutes: Annotated[float | None, typer.Option(help="Stop each campaign at this many minutes.")] = None,
    usd: Annotated[float | None, typer.Option(help="Stop each campaign at this LLM cost in dollars.")] = None,
    solutions: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Score the solutions there, and run no campaign.")
    ] = None,
    sample: Annotated[int, typer.Option(help="The sample number in the solutions' file names.")] = 0,
    as_json: Json = False,
) -> None:
    """Evolve solutions to KernelBench's problems, or score given ones, under our rule and KernelBench's."""
    from evolve.cli.live import live_progress
    from evolve.suites import runner, tasks

    chosen = tasks.load(source or tasks.DATA_SET, level or (), ids)
    folder = out or Path("runs", f"kernelbench-{solutions.resolve().name}" if solutions else "kernelbench")
    limits = {"evals": evals, "minutes": minutes, "usd": usd}
    with live_progress(as_json) as on_progress:
        board = runner.run(
            chosen, runner.SuiteOptions(folder, config, device, limits, solutions, sample), on_progress
        )
    output.show(board, _print_scoreboard, as_json)


def _print_scoreboard(board: Scoreboard) -> None:
    statuses = Counter(score.evolve.status for score in board.problems)
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
    say(f"\nOf {len(board.problems)} chosen: {counts}\n")
    rows = [
        ["rule", "against", "correct", "geometric mean", *(f"fast_{p}" for p in board.evolve.eager.fast_p)]
    ]
    for rule, totals in (("evolve", board.evolve), ("KernelBench", board.kernelbench)):
        for baseline, speeds in (("eager", totals.eager), ("torch.compile", totals.compiled)):
            mean = f"{speeds.geometric_mean:.2f}×" if speeds.geometric_mean else "-"
            shares = (f"{share:.0%}" for share in speeds.fast_p.values())
            rows.append([rule, baseline, f"{totals.correct_rate:.0%}", mean, *shares])
    columns(rows)
    if failures := max(board.evolve.not_compiled, board.kernelbench.not_compiled):
        say(f"torch.compile fails on {counted(failures, 'problem')}; eager's time is used there.")
    if machines := sorted({score.kernelbench.hardware or "" for score in board.problems} - {""}):
        say(f"Measured on {' and on '.join(machines)}.")
    if board.only_kernelbench:
        say("\nThese pass KernelBench's rule, and fail ours:")
    for score in (score for score in board.problems if score.passes_kernelbench_only):
        fault = f"{score.evolve.stage or score.evolve.status}: {score.evolve.reason}"
        say(f"  {score.level}/{score.name}: {one_line(fault, 200)}")
    say(f"\nEach level's results are in {Path(board.folder, 'level_L')}.")
    if board.waiting:
        more = f"likewise for {len(board.waiting) - 1} more; " * (len(board.waiting) > 1)
        output.next_steps({f"evolve ask {shlex.quote(board.waiting[0])}": f"{more}then tell, and run again"})
