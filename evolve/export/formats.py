"""Chooses a format, and writes its files."""

import logging
import sys
from pathlib import Path

from evolve.core.errors import UsageError, suggest
from evolve.core.records import Problem
from evolve.export import hub, module, solution, tables
from evolve.export.exported_kernel import ExportedKernel
from evolve.store import Store
from evolve.utils.files import write_atomically
from evolve.utils.ownership import require_replaceable, sealed, write_own

_FORMATS = ("file", "hf", "solution", "tsv", "jsonl")
_TAKEN = {"cuda", "numpy", "pytest", "torch", "triton", *sys.stdlib_module_names}
_log = logging.getLogger("evolve")


def export(folder: Path, out: Path, id: str | None, format: str, upload: str | None) -> list[Path]:
    """Write a campaign's kernel or its attempts in a format, and return the files' paths."""
    if format not in _FORMATS:
        raise UsageError(f"unknown format '{format}'; {suggest(format, _FORMATS)}")
    if upload is not None:
        if format != "hf":
            raise UsageError("only the format hf can be uploaded")
        hub.require_upload(upload)
    if format in ("tsv", "jsonl"):
        if id is not None:
            raise UsageError(f"the format {format} holds every attempt, so it takes no ID")
        with Store.open(folder) as store:
            write_own(out, tables.tsv(store) if format == "tsv" else tables.jsonl(store))
        return [out]
    if format == "solution":
        with Store.open(folder) as store:
            solution.definition_of(store.latest(Problem))
        require_replaceable(out)
        write_own(out, [solution.solution(ExportedKernel.read(folder, id))])
        return [out]
    is_other_file = out.exists() and not out.is_dir() and out.suffix != ".py"
    if out.suffix in (".tsv", ".jsonl", ".json") or is_other_file:
        raise UsageError(
            f"{out} is no {'.py file or ' * (format == 'file')}folder; for other files, add --format"
        )
    if format == "file" and out.suffix == ".py":
        if out.stem in _TAKEN:
            raise UsageError(f"{out.name} would hide the module {out.stem}; choose another name")
        require_replaceable(*(out.with_name(start + out.name) for start in ("", "test_", "bench_")))
    _log.info("Working out which calls were judged, and gathering the code…")
    kernel = ExportedKernel.read(folder, id)
    root, files = (out, hub.layout(kernel, upload)) if format == "hf" else _as_files(kernel, out)
    require_replaceable(*(root / name for name in files if not name.endswith("metadata.json")))
    for name, text in files.items():
        write_atomically(root / name, [sealed(text, Path(name).suffix)])
    if upload:
        hub.upload(files, upload, f"Add the kernel {kernel.candidate.id}")
    return [root / name for name in files]


def _as_files(kernel: ExportedKernel, out: Path) -> tuple[Path, dict[str, str]]:
    path = out if out.suffix == ".py" else out / f"{'fast_' * (kernel.name in _TAKEN)}{kernel.name}.py"
    return path.parent, {
        path.name: module.module(kernel),
        f"test_{path.name}": module.test(kernel, path.name),
        f"bench_{path.name}": module.benchmark(kernel, path.name),
    }
