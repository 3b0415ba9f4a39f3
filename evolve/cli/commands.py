"""The top-level commands. Each imports what it needs when it runs, so that `--help` is instant."""

from pathlib import Path
from typing import Annotated

import typer

import evolve
from evolve.cli import (
    agent_commands,
    genealogy_commands,
    kernelbench,
    model_commands,
    output,
    prompt_commands,
    summary,
    tables,
)
from evolve.cli.parameters import Config, Device, Evals, Folder, Json, Minutes, Problem, Usd
from evolve.core.errors import UsageError

app = typer.Typer(
    help="Evolve GPU kernels with an LLM, judged by measured runtime and correctness.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(agent_commands.app)
app.add_typer(genealogy_commands.app)
app.add_typer(model_commands.app)
app.add_typer(kernelbench.app)
app.add_typer(prompt_commands.app, name="prompt")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib import metadata

        print(f"evolve {metadata.version('kernel-evolve')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    pass


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write the files to.")],
    kernel: Annotated[
        str | None, typer.Option(metavar="FILE:FUNC", help="Your kernel; package.module:FUNC works too.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="FILE:FUNC", help="The same function in plain PyTorch.")
    ] = None,
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="CALLS.pt", help="From evolve.record, or a saved list of argument tuples."),
    ] = None,
    returns: Annotated[
        str | None,
        typer.Option(metavar="N[,N]", help="The kernel's results that the reference gives, if not all."),
    ] = None,
    samples: Annotated[
        bool, typer.Option(help="Keep the real values of a few calls, and judge kernels on them.")
    ] = True,
    fixed: Annotated[
        str,
        typer.Option(
            metavar="NAME[,NAME]", help="Arguments such as weights, which a kernel may repack once."
        ),
    ] = "",
    definition: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="From FlashInfer-Bench or SOL-ExecBench.")
    ] = None,
    workloads: Annotated[
        Path | None, typer.Option(metavar="FILE.jsonl", help="The workloads of that definition.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a problem and settings for your own kernel or a definition, or an example if you name neither."""
    from evolve.intake import project

    names = fixed.replace(",", " ").split()
    if not (definition or workloads):
        written = project.init(folder, kernel, reference, inputs, returns, samples=samples, fixed=names)
    elif not (definition and workloads):
        raise UsageError("--definition and --workloads need each other")
    elif kernel or reference or inputs or returns or not samples:
        raise UsageError("a definition takes no --kernel, --reference, --inputs, --returns or --no-samples")
    else:
        written = project.init_from_definition(folder, definition, workloads, names)
    output.show(written, summary.project, as_json)


@app.command()
def run(
    problem: Problem,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The campaign's folder; runs/NAME if left out.")
    ] = None,
    config: Config = None,
    seed_kernel: Annotated[
        list[Path] | None, typer.Option(help="A kernel to start from; may be repeated.")
    ] = None,
    device: Device = None,
    evals: Evals = None,
    minutes: Minutes = None,
    usd: Usd = None,
    start_from: Annotated[
        Path | None,
        typer.Option("--from", help="Start from this older campaign's statistics and elites."),
    ] = None,
    pilot: Annotated[
        bool, typer.Option("--pilot", help="Make a few attempts, and estimate the cost and the duration.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Start a campaign, or resume the one in the folder."""
    from evolve import campaign, genealogy
    from evolve.cli.live import live_progress

    limits = {"evals": evals, "minutes": minutes, "usd": usd}
    request = campaign.RunRequest(problem, out, config, seed_kernel or (), device, limits, start_from, pilot)
    with live_progress(as_json) as on_progress:
        result = campaign.run(request, on_progress)
    status = genealogy.status(result.history)
    if as_json:
        more = {"projection": result.projection} if pilot else {}
        output.as_json(status, winner=result.winner and str(result.winner), **more)
    elif pilot:
        summary.status(status)
        tables.projection(result.projection)
    else:
        summary.run_result(result, status, [problem, *(["-c", str(config)] if config else [])])


@app.command("list")
def list_problems(as_json: Json = False) -> None:
    """List the library's problems."""
    from evolve.problems import library

    output.show(library.listing(), tables.library, as_json)


@app.command()
def check(
    problem: Problem,
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE", help="A file that defines ModelNew.")],
    device: Device = None,
    precision: Annotated[
        str | None, typer.Option(help="strict (the default), tf32, half or kernelbench.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds that one call may take; 60 if left out.")
    ] = None,
    compile: Annotated[bool, typer.Option("--compile", help="Time torch.compile as well.")] = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Run compute-sanitizer as well.")] = False,
    as_json: Json = False,
) -> None:
    """Judge one kernel. Exits with 1 if it is rejected."""
    verdict = evolve.check(
        problem,
        candidate,
        device=device,
        precision=precision,
        timeout=timeout,
        compile=compile,
        sanitize=sanitize,
    )
    output.show(verdict, output.verdict, as_json)
    raise typer.Exit(0 if verdict.ok else 1)


@app.command()
def status(folder: Folder, as_json: Json = False) -> None:
    """Show a campaign's progress, cost and best kernel."""
    output.show(evolve.Campaign(folder).status(), summary.status, as_json)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Show the GPUs, compilers, keys and protections that this machine has."""
    from evolve.fitness.doctor import examine
    from evolve.llm import keys_found

    findings = examine() | {"keys": keys_found()}
    output.show(findings, output.doctor_report, as_json)
