"""The commands for whole models."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from evolve.cli import model_reports, output
from evolve.cli.parameters import Config, Device, Evals, Json, Minutes, Usd
from evolve.core.errors import UsageError

app = typer.Typer()

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A problem file, FILE:CLASS, FILE:FUNC, a Hugging Face name or folder, or gpt2, llama or bert.",
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="SHAPE[:DTYPE]", help="Such as 8x512:int64; once for each input."),
]
Dtype = Annotated[str | None, typer.Option(help="float16, bfloat16 or float32; the model's own if left out.")]
Generate = Annotated[int | None, typer.Option(help="Make a Hugging Face model generate this many tokens.")]
RandomWeights = Annotated[
    bool, typer.Option("--random-weights", help="Build a Hugging Face model from its configuration alone.")
]
Out = Annotated[Path | None, typer.Option("--out", "-o", help="The model's folder; runs/NAME if left out.")]
Top = Annotated[int | None, typer.Option(help="How many bottlenecks become problems; 5 if left out.")]
Compile = Annotated[bool, typer.Option("--compile/--no-compile", help="Measure with torch.compile too.")]


@app.command()
def profile(
    model: Model,
    inputs: Inputs = None,
    dtype: Dtype = None,
    generate: Generate = None,
    random_weights: RandomWeights = False,
    device: Device = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Chrome trace to this file.")] = None,
    as_json: Json = False,
) -> None:
    """Rank a model's operators and fusable modules by the time that they take."""
    from evolve.models import session, subjects

    result = session.profile(
        subjects.read(model, inputs or (), dtype, generate, random_weights), device, trace
    )
    output.show(result, model_reports.profile, as_json)


@app.command()
def extract(
    model: Model,
    out: Out = None,
    inputs: Inputs = None,
    dtype: Dtype = None,
    generate: Generate = None,
    random_weights: RandomWeights = False,
    device: Device = None,
    top: Top = None,
    as_json: Json = False,
) -> None:
    """Write a model's bottlenecks as problems, with its own shapes and constants."""
    from evolve.models import reports, session, subjects

    subject = subjects.read(model, inputs or (), dtype, generate, random_weights)
    folder = out or Path("runs", subject.name)
    written = reports.Extraction.of(session.extract(subject, folder, device, top), folder)
    output.show(written, model_reports.extraction, as_json)


@app.command()
def optimize(
    model: Model,
    out: Out = None,
    inputs: Inputs = None,
    dtype: Dtype = None,
    generate: Generate = None,
    random_weights: RandomWeights = False,
    config: Config = None,
    device: Device = None,
    top: Top = None,
    evals: Evals = None,
    minutes: Minutes = None,
    usd: Usd = None,
    verify: Annotated[bool, typer.Option("--verify/--no-verify", help="End with `evolve verify`.")] = True,
    compile: Compile = True,
    as_json: Json = False,
) -> None:
    """Extract a model's bottlenecks, evolve kernels for them under one budget, and verify the model.

    The limits count the search on all problems together. To resume, run it again, or give the model's
    folder as MODEL.
    """
    from evolve.campaign import INTERRUPTED
    from evolve.cli.live import live_progress
    from evolve.models import optimize as optimizer
    from evolve.models import session, subjects
    from evolve.store.run_dirs import MODEL_FILE

    options = optimizer.OptimizeOptions(config, device, {"evals": evals, "minutes": minutes, "usd": usd})
    if not (folder := Path(model)).joinpath(MODEL_FILE).is_file():
        subject = subjects.read(model, inputs or (), dtype, generate, random_weights)
        folder = optimizer.prepare(subject, out, options, top)
    elif out or inputs or dtype or generate or random_weights or top:
        raise UsageError(
            f"{folder} holds the model's options already; for others, name the model and another folder"
        )
    with live_progress(as_json) as on_progress:
        result = optimizer.optimize(folder, options, on_progress)
    if not as_json:
        model_reports.optimization(result)
    verified = None
    if verify and result.stopped != INTERRUPTED and any(problem.speedup for problem in result.problems):
        verified = session.verify(folder, device, compile=compile)
    if as_json:
        output.as_json(result, verification=verified)
    else:
        model_reports.conclusion(folder, result, verified)


@app.command()
def verify(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A model's folder.")],
    device: Device = None,
    compile: Compile = True,
    as_json: Json = False,
) -> None:
    """Try the winners in the model: check its outputs, and time it against eager and torch.compile."""
    from evolve.models import session

    verified = session.verify(folder, device, compile=compile)
    output.show(verified, partial(model_reports.conclusion, folder, None), as_json)
