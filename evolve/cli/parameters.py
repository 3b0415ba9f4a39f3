"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer


def _library_names(incomplete: str) -> list[str]:
    """Return the library's problems that complete a word. If there are none, the shell offers files."""
    from evolve.problems import library

    return [name for name in library.problems() if name.startswith(incomplete)]


Problem = Annotated[
    str,
    typer.Argument(
        metavar="PROBLEM", help="A library name or a KernelBench-format file.", autocompletion=_library_names
    ),
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A campaign's folder.")]
CandidateId = Annotated[
    str | None, typer.Argument(metavar="ID", help="A candidate, or `seed`; the best if left out.")
]
Config = Annotated[Path | None, typer.Option("--config", "-c", help="Settings, as in islands.yaml.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, or GPUs as in cuda:0,1; cuda if there is one.")]
Evals = Annotated[int | None, typer.Option(help="Stop at this many evaluations, over all runs.")]
Minutes = Annotated[float | None, typer.Option(help="Stop at this many minutes, over all runs.")]
Usd = Annotated[float | None, typer.Option(help="Stop at this LLM cost in dollars, over all runs.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
