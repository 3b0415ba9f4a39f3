"""Writes the files of `evolve init`, which a campaign starts from: all of them, or none."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from evolve.backends import backend_of
from evolve.bundling import Function
from evolve.core.errors import UsageError
from evolve.core.records import Range
from evolve.core.source import static_fault
from evolve.mutators import built_in_prompt
from evolve.problems.library import SAMPLES_FILE, SHIPPED

if TYPE_CHECKING:  # they import PyTorch, which the example does not need
    from evolve.intake.drafting import Draft
    from evolve.problems.samples import Arguments

_SETTINGS = "islands.yaml"


@dataclass(frozen=True)
class Project:
    """What `evolve init` wrote."""

    folder: str
    files: list[str]
    calls: int = 0
    shapes: "list[Arguments]" = field(default_factory=list)
    ranges: dict[str, Range] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)  # about values; kernels may rely on them
    notes: list[str] = field(default_factory=list)
    samples: int = 0  # the calls whose real values are among the files
    origin: Literal["example", "kernel", "definition"] = "example"  # a definition's calls are its workloads


def init(
    folder: Path,
    kernel: str | None,
    reference: str | None,
    inputs: Path | None,
    returns: str | None,
    *,
    samples: bool = True,
    fixed: Sequence[str] = (),
) -> Project:
    """Write a problem and a seed for the user's kernel, or an example if no kernel is named."""
    if kernel and reference and inputs:
        _require_free(folder, ["problem.py", "seed.py", SAMPLES_FILE])
        functions = Function(kernel, "kernel"), Function(reference, "reference")
        return _for_kernel(folder, *functions, inputs, returns, samples, fixed)
    if kernel or reference or inputs or returns or fixed:
        given = {"--kernel": kernel, "--reference": reference, "--inputs": inputs}
        missing = " and ".join(name for name, value in given.items() if not value)
        raise UsageError(f"a kernel of your own needs {missing} too")
    files: dict[str, str | bytes] = {
        "problem.py": _shipped("starter/problem.py"),
        "seed.py": _shipped("kernels/softmax/seed_triton.py"),
        "seed_cpp.py": _shipped("kernels/softmax/seed_cpp.py"),
        "prompts/mine.md": built_in_prompt("edit"),
    }
    return Project(str(folder), _write(folder, files))


def _for_kernel(
    folder: Path,
    kernel: Function,
    reference: Function,
    inputs: Path,
    returns: str | None,
    samples: bool,
    fixed: Sequence[str],
) -> Project:
    from evolve.intake import binding
    from evolve.intake.drafting import draft_problem
    from evolve.intake.problem_file import fixed_inputs_code
    from evolve.problems.recording import calls

    if any(re.match(r"(triton\.)?(jit|autotune|heuristics)\b", decorator) for decorator in kernel.decorators):
        raise UsageError(
            f"the kernel {kernel.name} is a Triton kernel; name the Python function that launches it"
        )
    results = _read_positions(returns)
    names = calls.positional_names(binding.signature_of(kernel, reference))
    recording = calls.load(inputs, names, samples=samples)
    interface, bound_calls = binding.bind(recording.calls, kernel, reference)
    parameters = ", ".join(interface.names)
    seed = kernel.as_model("ModelNew", parameters, interface.passed, results=results)
    if fault := static_fault(seed):
        raise UsageError(f"the kernel {kernel.name} cannot be a seed: {fault}")

    declaration = fixed_inputs_code(interface.names, fixed)
    draft = draft_problem(reference, interface, bound_calls, recording.blobs, seed)
    draft = _with_fixed(draft, declaration, fixed)
    if backend_of(seed).device is None:
        draft.notes.append(
            "seed.py has no Triton, CUDA or C++ in it. If it only calls a kernel in an installed package, "
            "name that as package.module:FUNC, so that it is brought along."
        )
    if samples and not draft.samples:
        draft.notes.append(
            f"{inputs} holds no call's real values, so kernels are judged on drawn ones alone."
        )
    advice = "" if draft.samples else "\nIf its integer inputs depend on each other, record with samples."
    written = _write_draft(folder, draft, {"seed.py": seed}, advice)
    return replace(written, calls=sum(call.count for call in bound_calls), origin="kernel")


def init_from_definition(
    folder: Path, definition_file: Path, workloads_file: Path, fixed: Sequence[str] = ()
) -> Project:
    """Write a problem for a definition and its workloads, from FlashInfer-Bench or SOL-ExecBench."""
    from evolve.intake.definitions.importing import draft_definition
    from evolve.intake.definitions.reading import read_definition, read_workloads
    from evolve.intake.problem_file import fixed_inputs_code

    _require_free(folder, ["problem.py", SAMPLES_FILE])
    definition = read_definition(definition_file)
    workloads = read_workloads(workloads_file, definition)
    declaration = fixed_inputs_code(list(definition.inputs), fixed)
    draft = draft_definition(definition, workloads, workloads_file)
    draft = _with_fixed(draft, declaration, fixed)
    return replace(_write_draft(folder, draft, {}), calls=len(workloads), origin="definition")


def _with_fixed(draft: "Draft", declaration: str, fixed: Sequence[str]) -> "Draft":
    notes = [f"Kernels may repack {' and '.join(fixed)} once, as get_fixed_inputs declares."] if fixed else []
    return replace(draft, source=draft.source + declaration, notes=draft.notes + notes)


def _write_draft(folder: Path, draft: "Draft", seeds: dict[str, str], advice: str = "") -> Project:
    """Write a problem's files. If its reference fails, raise UsageError with `advice` after that."""
    from evolve.problems.samples import encode_samples

    contents: dict[str, str | bytes] = {"problem.py": draft.source, **seeds}
    if draft.samples:
        contents[SAMPLES_FILE] = encode_samples(draft.samples)
    files = _write(folder, contents)
    if draft.fault:
        raise UsageError(
            f"the reference fails in the problem that was written, {draft.fault}\n"
            f"Fix {folder / 'problem.py'}; the files are there to be edited: {', '.join(files)}{advice}"
        )
    kept = len(draft.samples.calls) if draft.samples else 0
    return Project(str(folder), files, 0, draft.shapes, draft.ranges, draft.assumptions, draft.notes, kept)


def _read_positions(returns: str | None) -> list[int]:
    if returns is not None and not re.fullmatch(r"-?\d+(,-?\d+)*", returns.replace(" ", "")):
        raise UsageError(f"--returns takes positions such as 0 or 0,2, not '{returns}'")
    return [int(part) for part in returns.split(",")] if returns else []


def _shipped(name: str) -> str:
    return (SHIPPED / name).read_text(encoding="utf-8")


def _require_free(folder: Path, names: list[str]) -> None:
    for path in (folder / name for name in names):
        if path.exists():
            raise UsageError(f"{path} exists, and would be overwritten; choose another folder")


def _write(folder: Path, files: dict[str, str | bytes]) -> list[str]:
    """Write the files, and return their paths. A settings file that exists already is kept."""
    if not (folder / _SETTINGS).exists():
        files = files | {_SETTINGS: _shipped(_SETTINGS)}
    _require_free(folder, list(files))
    written = []
    try:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            written.append(folder / name)
            written[-1].write_bytes(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        for path in written:
            path.unlink(missing_ok=True)
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    return list(map(str, written))
