"""The `evolve prompt` commands, which help a user to write a prompt."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from evolve.cli import output, tables
from evolve.cli.parameters import Config, Device, Folder, Json
from evolve.core.errors import UsageError
from evolve.core.roles import PROMPTED_MUTATORS
from evolve.utils.files import write_atomically
from evolve.utils.text import printable

app = typer.Typer(help="Copy, preview and compare prompts.", no_args_is_help=True, rich_markup_mode=None)

MutatorName = Annotated[
    str | None,
    typer.Option("--as", help="The mutator that a file is for; if left out, the file's name or edit."),
]


@app.command()
def copy(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="edit, rewrite, ideate, crossover, repair, or a part such as parts/task.",
            autocompletion=lambda: list(PROMPTED_MUTATORS),
        ),
    ],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The file; prompts/NAME.md if left out.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Copy a built-in prompt, to start from."""
    from evolve.mutators import built_in_prompt

    text, path = built_in_prompt(name), out or Path("prompts", f"{name.removesuffix('.md')}.md")
    if path.exists():
        raise UsageError(f"{path} exists; choose another file with -o")
    write_atomically(path, [text])
    if as_json:
        output.as_json({"path": str(path)})
    elif (name := name.removesuffix(".md")) in PROMPTED_MUTATORS:
        _print_how_to_use(name, path)
    else:
        output.say(
            f"Wrote {path}. No setting replaces it, so paste what you want of it into a prompt of yours."
        )


@app.command()
def preview(
    folder: Folder,
    prompt: Annotated[str, typer.Argument(metavar="[PROMPT]", help="A mutator's name, or a file.")] = "edit",
    role: MutatorName = None,
    parent: Annotated[str | None, typer.Option(help="A candidate; the best if left out.")] = None,
    idea: Annotated[str | None, typer.Option(help="An idea; the island's next if left out.")] = None,
    island: Annotated[
        str | None, typer.Option(help="An island; the first with the mutator if left out.")
    ] = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Print a prompt as the LLM would get it. Nothing is sent or stored."""
    from evolve.experiments.preview import preview as render

    rendered = render(folder, prompt, role=role, parent=parent, idea=idea, island=island, settings=config)
    if as_json:
        output.as_json({"prompt": rendered.text, "template": rendered.template})
    else:
        print(printable(rendered.text), end="")


@app.command()
def compare(
    folder: Folder,
    a: Annotated[
        str, typer.Argument(metavar="A", help="A prompt file, a built-in prompt or a settings file.")
    ],
    b: Annotated[str, typer.Argument(metavar="B", help="A second one.")],
    usd: Annotated[float | None, typer.Option(help="Dollars for each side.")] = None,
    tokens: Annotated[int | None, typer.Option(help="Or tokens for each side.")] = None,
    replies: Annotated[int | None, typer.Option(help="Or replies for each side.")] = None,
    pairs: Annotated[int, typer.Option(help="How many pairs of small campaigns share the budget.")] = 8,
    role: MutatorName = None,
    config: Config = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The campaigns' folder; beside DIR if left out.")
    ] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Compare two prompts or settings files on equal budgets, starting from a campaign's elites."""
    from evolve.cli.live import logging_to
    from evolve.experiments import comparison

    spend = {"usd": usd, "tokens": tokens, "replies": replies}
    with logging_to(sys.stderr):
        result = comparison.compare(
            comparison.ComparisonRequest(folder, (a, b), spend, pairs, role, config, out, device)
        )
    output.show(result, tables.comparison, as_json)


def _print_how_to_use(name: str, path: Path) -> None:
    output.say(
        f"Wrote {path}. To use it, name it in islands.yaml, beside the other mutators that are to run:\n"
    )
    output.say(f"  mutators:\n    {name}: {{prompt: {json.dumps(str(path))}}}\n")
    output.say(f"To see it on a real parent: evolve prompt preview DIR {shlex.quote(str(path))} --as {name}")
