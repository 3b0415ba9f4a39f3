"""The commands through which a coding agent or a person takes part in a campaign."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import evolve
from evolve.cli import output
from evolve.cli.parameters import Device, Folder, Json
from evolve.core.errors import UsageError, read_text
from evolve.core.limits import REPLY_BYTES
from evolve.core.outcomes import Outcome

app = typer.Typer()

PromptId = Annotated[str, typer.Argument(metavar="ID", help="The prompt's id, from `ask`.")]
Judge = Annotated[bool, typer.Option("--judge", help="Judge the kernel now, and print its verdict.")]
InputTokens = Annotated[int, typer.Option(help="The tokens that your model read for this, to record.")]
OutputTokens = Annotated[int, typer.Option(help="The tokens that it wrote, thinking included.")]

_FAILURES = (Outcome.REJECTED, Outcome.UNUSABLE, Outcome.DUPLICATE)


@app.command()
def ask(
    folder: Folder,
    count: Annotated[int, typer.Option("-n", help="How many prompts.")] = 4,
    as_json: Json = False,
) -> None:
    """Print unanswered prompts, for a coding agent or a person to answer."""
    questions = evolve.Campaign(folder).ask(count)
    output.show(questions, partial(output.questions, folder=folder), as_json)


@app.command()
def tell(
    folder: Folder,
    id: PromptId,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The reply; - for standard input.")],
    judge: Judge = False,
    device: Device = None,
    input_tokens: InputTokens = 0,
    output_tokens: OutputTokens = 0,
    as_json: Json = False,
) -> None:
    """Answer a prompt. Exits with 1 if the reply is unusable, or its kernel fails."""
    reply = read_text(Path("/dev/stdin") if str(file) == "-" else file, "reply file", REPLY_BYTES)
    if not reply.strip():
        raise UsageError(f"the reply file {file} is empty; the prompt is still open")
    receipt = evolve.Campaign(folder).tell(
        id, reply, judge=judge, device=device, input_tokens=input_tokens, output_tokens=output_tokens
    )
    output.show(receipt, partial(output.receipt, folder=folder), as_json)
    raise typer.Exit(int(receipt.outcome in _FAILURES))


@app.command()
def skip(
    folder: Folder,
    id: PromptId,
    reason: Annotated[str | None, typer.Option(help="Why; later prompts show it.")] = None,
    as_json: Json = False,
) -> None:
    """Decline a prompt, so that `ask` gives another."""
    output.show(evolve.Campaign(folder).skip(id, reason), partial(output.receipt, folder=folder), as_json)


@app.command()
def add(
    folder: Folder,
    kernel: Annotated[
        Path | None, typer.Argument(metavar="[KERNEL]", help="A file that defines ModelNew.")
    ] = None,
    idea: Annotated[str | None, typer.Option(help="An idea to implement, or the one in KERNEL.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="A tag for the idea; may be repeated.")] = None,
    parent: Annotated[str | None, typer.Option(help="The candidate that KERNEL was made from.")] = None,
    island: Annotated[str | None, typer.Option(help="The island; a suitable one if left out.")] = None,
    judge: Judge = False,
    device: Device = None,
    input_tokens: InputTokens = 0,
    output_tokens: OutputTokens = 0,
    as_json: Json = False,
) -> None:
    """Add a kernel or an idea of your own, even during a run. Exits with 1 on a duplicate or a rejection."""
    receipt = evolve.Campaign(folder).add(
        kernel,
        idea=idea,
        tags=tag or (),
        parent=parent,
        island=island,
        judge=judge,
        device=device,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
    )
    output.show(receipt, partial(output.receipt, folder=folder), as_json)
    raise typer.Exit(int(receipt.outcome in _FAILURES))


@app.command()
def skill(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]", help="A folder of skills; .claude/skills and .agents/skills if left out."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Install the skill that teaches a coding agent to use evolve."""
    from evolve.skill import DEFAULT_FOLDERS, install

    files = [str(path) for path in install([folder] if folder else DEFAULT_FOLDERS)]
    output.show(files, lambda names: output.say("\n".join(f"wrote {name}" for name in names)), as_json)
