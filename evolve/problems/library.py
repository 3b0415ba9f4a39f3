"""Finds problems and their seed kernels, by library name or by path."""

import ast
from dataclasses import dataclass
from pathlib import Path

from evolve.backends import backend_of
from evolve.core import source
from evolve.core.errors import UsageError, read_text, suggest
from evolve.core.limits import SAMPLES_BYTES
from evolve.core.records import Bench, Problem

_PACKAGE = Path(__file__).parents[1]
# A wheel carries islands.yaml and kernels/ inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
OPTIONAL_SEED = "# optional seed"  # a seed that starts with this may fail without stopping its campaign
SAMPLES_FILE = "samples.pt"  # real values from recorded calls, beside a problem.py or in a campaign's folder
DEFINITION_NAME = "DEFINITION"  # the constant with which an imported problem names its definition
_SHOWCASE_ARCHITECTURE = "sm_90"  # of the GPU that its winners were written for
_REQUIRED = ("Model", "get_inputs", "get_init_inputs")
# The fingerprints of problems as earlier releases had them, so that their campaigns still resume.
_EARLIER = {"aa462a432578": "softmax", "dcf190066653": "layernorm", "cf246d0bca20": "matmul"}


@dataclass(frozen=True)
class Listing:
    """A library problem, as `evolve list` shows it."""

    name: str
    description: str
    seeds: list[str]


def listing() -> list[Listing]:
    """Return each library problem with its description and its seeds' languages."""
    return [
        Listing(
            name,
            ast.get_docstring(source.parse(read_problem(path).source)) or "",
            [backend_of(read_text(seed, "seed kernel")).name for seed in seeds_beside(path)],
        )
        for name, path in problems().items()
    ]


def problems() -> dict[str, Path]:
    """Return the path of each library problem, by name."""
    return {file.parent.name: file for file in sorted(SHIPPED.glob("kernels/*/problem.py"))}


def contains(path: Path) -> bool:
    """Return whether a path lies in the library."""
    return path.resolve().is_relative_to((SHIPPED / "kernels").resolve())


def locate(problem: str | Path) -> Path:
    """Return the problem file meant by a path, a folder that holds problem.py, or a library name."""
    path, library = Path(problem), problems()
    if path.is_file():
        return path
    if (path / "problem.py").is_file():
        return path / "problem.py"
    if str(problem) in library:
        return library[str(problem)]
    if path.is_dir():
        raise UsageError(f"the folder {path} has no problem.py")
    if path.suffix or len(path.parts) > 1:
        raise UsageError(f"the problem file {path} does not exist")
    raise UsageError(f"'{problem}' is neither a file nor in the library; {suggest(str(problem), library)}")


def read_problem(path: Path) -> Problem:
    """Read a problem file, and check that it defines the required names. It is not run."""
    text = read_text(path, "problem file")
    try:
        names = source.bound_names(source.parse(text))
    except SyntaxError as error:
        raise UsageError(
            f"the problem file {path} is not valid Python: {source.describe_syntax_error(error)}"
        ) from None
    if "*" not in names and (missing := [name for name in _REQUIRED if name not in names]):
        raise UsageError(f"the problem file {path} does not define {' or '.join(missing)}")
    return Problem(path.resolve().parent.name if path.name == "problem.py" else path.stem, text)


def is_same_problem(problem: Problem, stored: Problem) -> bool:
    """Return whether a problem is the stored one, or the library's newer version of it."""
    wanted, found = source.fingerprint(problem.source), source.fingerprint(stored.source)
    if found in _EARLIER and found != wanted:
        found = source.fingerprint(read_problem(problems()[_EARLIER[found]]).source)
    return found == wanted


def samples_beside(path: Path) -> bytes | None:
    """Return the content of the samples file beside a problem.py, if there is one."""
    return read_samples(path.parent) if path.name == "problem.py" else None


def read_samples(folder: Path) -> bytes | None:
    """Return the content of a folder's file of samples, if it has one."""
    path = folder / SAMPLES_FILE
    if not path.is_file():
        return None
    if path.stat().st_size > SAMPLES_BYTES:
        raise UsageError(f"{path} is over the limit of {SAMPLES_BYTES / 1e6:g} MB")
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def seeds_beside(path: Path) -> list[Path]:
    """Return the seed*.py files beside a problem.py. A problem file of another name has none."""
    return sorted(path.parent.glob("seed*.py")) if path.name == "problem.py" else []


def stored_winners(name: str, bench: Bench) -> list[Path]:
    """Return the showcase's winners for a library problem, of those that suit a machine."""
    found = []
    for folder in (name, f"{name}_triton", f"{name}_cpu"):
        if (path := SHIPPED / "showcase" / folder / "best.py").is_file():
            backend = backend_of(read_text(path, "stored kernel"))
            builds = backend.is_portable or bench.facts.get("architecture") == _SHOWCASE_ARCHITECTURE
            found += [path] if builds and backend.runs_on(bench.device) else []
    return found
