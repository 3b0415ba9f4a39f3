"""Fits the library's seeds and the showcase's winners to a problem that computes one of its operators."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from evolve.backends import DEVICE_BACKENDS, backend_of
from evolve.models.extraction.operators import Match
from evolve.models.extraction.problem_file import ProblemFile
from evolve.problems.library import OPTIONAL_SEED, SHIPPED

_WEIGHTS = {
    "layernorm": ("weight", "bias"),
    "rmsnorm": ("weight",),
    "fused_mlp": ("gate.weight", "up.weight", "down.weight"),
}
_HAVE_FLOAT32_TWINS = ("matmul", "softmax")
_MODEL = """

class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = Kernel()

    def forward(self, {parameters}):
{body}
"""


def fitted(problem: ProblemFile) -> dict[str, str]:
    """By file name."""
    calls = list(problem.group.cases)
    if (match := calls[0].match) is None or any(one.match != match for one in calls):
        return {}
    results = [
        one.format(*problem.parameters).replace("kernel(", "self.kernel.forward(") for one in match.results
    ]
    body = textwrap.indent("\n".join(problem.returning(results)), " " * 8)
    model = _MODEL.format(parameters=", ".join(problem.parameters), body=body)
    found = {}
    for name, path in _sources(match.operator, calls[0].inputs[0].layout.dtype, calls[0].device.type):
        source = path.read_text(encoding="utf-8")
        if backend_of(source).name in DEVICE_BACKENDS["cuda" if calls[0].device.type == "cuda" else "cpu"]:
            found[name] = f"{OPTIONAL_SEED}\n{_as_function(source, match).rstrip()}\n{model}"
    return found


def _sources(operator: str, dtype: str, device: str) -> Iterator[tuple[str, Path]]:
    """The library's C++ is for float32. Its CUDA and the winners are for the half types, or have a twin."""
    is_full = dtype == "float32"
    if is_full and device == "cuda" and operator in _HAVE_FLOAT32_TWINS:
        operator, is_full = f"{operator}_fp32", False
    for path in sorted((SHIPPED / "kernels" / operator).glob("seed_*.py")):
        if path.stem != ("seed_cuda" if is_full else "seed_cpp"):
            yield path.name, path
    for suffix in () if is_full else ("", "_triton"):
        if (path := SHIPPED / "showcase" / f"{operator}{suffix}" / "best.py").is_file():
            yield f"seed_showcase{suffix}.py", path


def _as_function(source: str, match: Match) -> str:
    """Its class becomes `Kernel`, which takes its weights as arguments and has the model's constants."""
    kernels, model = source.split("class ModelNew(")
    if match.eps is not None:
        kernels = re.sub(r"\b1e-[56](?=f?\b)", f"{match.eps:e}".replace(".000000", ""), kernels)
    if weights := _WEIGHTS.get(match.operator):
        names = [one.replace(".", "_") for one in weights]
        model = re.sub(
            r" +self\.\w+ = nn\..*\n", "", re.sub(r"__init__\(self, .*\)", "__init__(self)", model)
        )
        model = re.sub(r"(\(self, |self\.\w+\()x\)", rf"\1x, {', '.join(names)})", model)
        for weight, name in zip(weights, names, strict=True):
            model = model.replace(f"self.{weight}", name)
    return f"{kernels}class Kernel({model}"
