"""Parses the MODEL argument and its options, without loading the model."""

import re
from collections.abc import Sequence
from pathlib import Path

from evolve.core.errors import UsageError, suggest
from evolve.models.manifest import Subject
from evolve.problems.library import SHIPPED
from evolve.store.run_dirs import is_part

EXAMPLES = SHIPPED / "models"
_FLOATS = ("float16", "bfloat16", "float32")
_DTYPES = (*_FLOATS, "int64", "int32", "bool")
_ALIASES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "long": "int64"}


def read(
    model: str, inputs: Sequence[str], dtype: str | None, generate: int | None, random_weights: bool
) -> Subject:
    """Return the model that the arguments describe. Raises UsageError if they are wrong."""
    subject = _locate(model)
    if subject.kind not in ("hub", "folder") and (generate is not None or random_weights):
        raise UsageError(f"--generate and --random-weights are for Hugging Face models, which {model} is not")
    if generate is not None and generate < 1:
        raise UsageError(f"--generate takes a number of tokens of at least 1, not {generate}")
    for text in inputs:
        parse_input(text)
    floats = _dtype(dtype, _FLOATS) if dtype else None
    return Subject(
        subject.kind, subject.location, subject.member, (*inputs,), floats, generate, random_weights
    )


def examples() -> dict[str, Path]:
    """Return the files of the example models, by name."""
    return {path.stem: path for path in sorted(EXAMPLES.glob("*.py")) if path.stem != "template"}


def parse_input(text: str) -> tuple[tuple[int, ...], str | None]:
    """Return the shape and the dtype in text such as `8x512:int64`. The dtype is optional."""
    sizes, _, dtype = text.partition(":")
    if not re.fullmatch(r"[1-9]\d*([x,×][1-9]\d*)*", sizes):
        raise UsageError(f"--input takes a shape such as 8x512 or 8x512:int64, not '{text}'")
    return tuple(map(int, re.findall(r"\d+", sizes))), _dtype(dtype, _DTYPES) if dtype else None


def _dtype(name: str, choices: Sequence[str]) -> str:
    dtype = _ALIASES.get(name, name.removeprefix("torch."))
    if dtype not in choices:
        raise UsageError(f"unknown dtype '{name}'; {suggest(name, choices)}")
    return dtype


def _locate(model: str) -> Subject:
    location, member = model, None
    if named := re.fullmatch(r"(.+):(\w+)", model):
        location, member = named.groups()
    if is_part(path := Path(location)):
        raise UsageError(
            f"{location} is only one problem; name the folder that holds it, or use `evolve run`"
        )
    if path.is_file() or (path := path / "problem.py").is_file():
        return Subject("file", str(path), member)
    if Path(model, "config.json").is_file():
        return Subject("folder", model)
    if location in examples():
        return Subject("example", location, member)
    if location.endswith(".py"):
        raise UsageError(f"the model's file {location} does not exist")
    if Path(model).is_dir():
        raise UsageError(f"the folder {model} has neither a problem.py nor a config.json")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        return Subject("hub", model)
    raise UsageError(
        f"'{model}' is not a file, an example or a Hugging Face name (OWNER/NAME); "
        f"{suggest(location, examples())}"
    )
