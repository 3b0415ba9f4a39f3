"""The commands that read a campaign, analyse its winner, and export it."""

import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import evolve
from evolve.cli import genealogy_reports, output, tables
from evolve.cli.parameters import CandidateId, Folder, Json
from evolve.core.outcomes import Outcome

app = typer.Typer()

_Again = Annotated[bool, typer.Option("--again", help="Measure again, even if results are stored.")]
_STDOUT = Path("/dev/stdout")
_Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N; the same kind as the campaign used.")]


@app.command()
def lineage(folder: Folder, id: CandidateId = None, as_json: Json = False) -> None:
    """Draw the chain of ideas from the seed to a kernel."""
    output.show(evolve.Campaign(folder).lineage(id), genealogy_reports.lineage, as_json)


@app.command()
def diff(
    folder: Folder,
    a: Annotated[str | None, typer.Argument(metavar="A", help="A candidate.")] = None,
    b: Annotated[str | None, typer.Argument(metavar="B", help="A second candidate.")] = None,
    as_json: Json = False,
) -> None:
    """Compare two kernels. With one ID, compare it with its parent; with none, the best with its seed."""
    output.show(evolve.Campaign(folder).diff(a, b), genealogy_reports.diff, as_json)


@app.command()
def log(
    folder: Folder,
    id: Annotated[str | None, typer.Argument(metavar="ID", help="An attempt, or its candidate.")] = None,
    island: Annotated[str | None, typer.Option(help="Only attempts on this island.")] = None,
    tag: Annotated[str | None, typer.Option(help="Only attempts whose idea has this tag.")] = None,
    mutator: Annotated[str | None, typer.Option(help="Only attempts by this mutator.")] = None,
    outcome: Annotated[
        str | None,
        typer.Option(
            help="Only attempts with this outcome, such as rejected.", autocompletion=lambda: list(Outcome)
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """List attempts, failures included, or show the prompt, the reply and the verdict of one."""
    campaign = evolve.Campaign(folder)
    if id is None:
        entries = campaign.log(island=island, tag=tag, mutator=mutator, outcome=outcome)
        output.show(entries, genealogy_reports.log, as_json)
    elif island or tag or mutator or outcome:
        raise evolve.UsageError("give either an ID or filters, not both")
    else:
        output.show(campaign.attempt(id), genealogy_reports.transcript, as_json)


@app.command()
def show(folder: Folder, id: CandidateId = None, as_json: Json = False) -> None:
    """Print a kernel's source, verbatim."""
    campaign = evolve.Campaign(folder)
    id = campaign.lineage(id)[-1].id
    if as_json:
        output.as_json({"id": id, "source": campaign.show(id)})
    else:
        output.verbatim(campaign.show(id))


@app.command()
def ideas(
    folder: Folder,
    count: Annotated[int, typer.Option("-n", min=1, help="Rows of each table; JSON has them all.")] = 20,
    as_json: Json = False,
) -> None:
    """List tags, models and ideas, with their trials, wins, gain and cost."""
    scores = evolve.Campaign(folder).ideas()
    output.show(scores, partial(tables.ideas, max_rows=count), as_json)


@app.command()
def ablate(
    folder: Folder,
    id: CandidateId = None,
    device: _Device = None,
    again: _Again = False,
    as_json: Json = False,
) -> None:
    """Remove each step from a kernel, one at a time, and measure how much speed it contributes."""
    from evolve.cli.live import logging_to

    with logging_to(sys.stderr):
        step_values = evolve.Campaign(folder).ablate(id, device=device, again=again)
    output.show(step_values, genealogy_reports.ablation, as_json)


@app.command()
def explain(
    folder: Folder,
    id: CandidateId = None,
    device: _Device = None,
    again: _Again = False,
    as_json: Json = False,
) -> None:
    """Compare the seed with a kernel, down to their instructions, and check the ideas' tags."""
    explanation = evolve.Campaign(folder).explain(id, device=device, again=again)
    output.show(explanation, genealogy_reports.explanation, as_json)


@app.command()
def report(
    folder: Folder,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The file; DIR/report.html if left out.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write one HTML file that shows the whole campaign, and works offline."""
    _print_written([evolve.Campaign(folder).report(out and _or_stdout(out))], as_json)


@app.command()
def dashboard(
    folder: Folder,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no password.")] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="8765 if left out, or any free one if that is taken.")
    ] = None,
) -> None:
    """Serve a live report, even while the campaign runs. It never changes the campaign."""
    from evolve.genealogy.web import Dashboard

    with Dashboard.open(folder, host, port) as server, suppress(KeyboardInterrupt):
        if not server.is_private:
            print(f"Whoever can reach {host} can read this campaign's code and prompts.", file=sys.stderr)
        print(f"Serving {folder} at {server.url} until Ctrl-C.", flush=True)
        server.serve_forever()


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path, typer.Option("--out", "-o", help="A file, or for `file` and `hf` a folder.")],
    id: CandidateId = None,
    format: Annotated[
        str,
        typer.Option(
            help="file: a module, a test and a benchmark. hf: for `kernels`. "
            "solution: for FlashInfer-Bench and SOL-ExecBench. tsv, jsonl: attempts.",
            autocompletion=lambda: ["file", "hf", "solution", "tsv", "jsonl"],
        ),
    ] = "file",
    upload: Annotated[
        str | None,
        typer.Option(metavar="OWNER/NAME", help="Also upload an `hf` export; new ones are private."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a kernel as a stand-alone module, or the attempts as a table."""
    from evolve.cli.live import logging_to

    with logging_to(sys.stderr):
        files = evolve.Campaign(folder).export(_or_stdout(out), id, format=format, upload=upload)
    _print_written(files, as_json)


def _or_stdout(out: Path) -> Path:
    return _STDOUT if str(out) == "-" else out


def _print_written(files: list[Path], as_json: bool) -> None:
    if files == [_STDOUT]:
        return
    if as_json:
        output.as_json({"files": list(map(str, files))})
    else:
        output.say(f"Wrote {', '.join(map(str, files))}.")
