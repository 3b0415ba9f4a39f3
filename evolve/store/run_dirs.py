"""A model's folder and a level of KernelBench each hold a campaign for every problem, beside that problem."""

import shlex
from pathlib import Path

MODEL_FILE = "model.json"
LEVEL_FILE = "eval_results.json"


def is_part(folder: Path) -> bool:
    """Return whether a folder is for one problem of a model, or of a KernelBench level."""
    return (folder / "problem.py").is_file() and _is_whole(folder.resolve().parent)


def advice(folder: Path) -> str:
    """Return what to tell a user who looks for a campaign in a folder that has none."""
    quoted = shlex.quote(str(folder))
    if is_part(folder):
        return f"it has not begun, which `evolve run {quoted}` would do"
    if inside := [child for child in (*folder.glob("*/"), *folder.glob("level_*/*/")) if is_part(child)]:
        return f"each of its problems has its own, such as {shlex.quote(str(min(inside)))}"
    return f"start one with `evolve run PROBLEM -o {quoted}`"


def _is_whole(folder: Path) -> bool:
    return (folder / MODEL_FILE).is_file() or (folder / LEVEL_FILE).is_file()
