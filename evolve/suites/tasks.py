"""Loads KernelBench's problems, from a checkout or from the Hub's data set."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from evolve.core.errors import UsageError, read_text

DATA_SET = "ScalingIntelligence/KernelBench"
_DEFAULT_LEVELS = (1, 2, 3)
_MAX_IDS_PER_RANGE = 10_000


@dataclass(frozen=True)
class Task:
    """One KernelBench problem."""

    level: int
    id: int
    name: str  # such as 19_ReLU
    source: str

    def __str__(self) -> str:
        return f"{self.level}/{self.name}"

    def solution_file(self, sample: int) -> str:
        """Return the file name that KernelBench expects of a solution."""
        return f"level_{self.level}_problem_{self.id}_sample_{sample}_kernel.py"


def load(source: str, levels: Sequence[int], ids: str | None) -> list[Task]:
    """Return the chosen problems. `ids` is a list such as 1,5,10-20.

    With no levels, it takes those of levels 1 to 3 that the source has.
    """
    wanted = _parse_ids(ids) if ids is not None else None
    folder = Path(source) if Path(source).is_dir() else _download(source)
    selected = []
    for level in sorted(set(levels or _DEFAULT_LEVELS)):
        tasks = {task.id: task for task in [*_from_parquet(folder, level), *_from_files(folder, level)]}
        if levels and not tasks:
            raise UsageError(
                f"{source} has no level {level}; name a checkout, or the folder above level{level}"
            )
        if tasks and wanted and (missing := sorted(wanted - tasks.keys())):
            raise UsageError(f"level {level} has no problem {missing[0]}; its ids run to {max(tasks)}")
        selected += [tasks[id] for id in sorted(tasks) if wanted is None or id in wanted]
    if not selected:
        raise UsageError(f"{source} holds no KernelBench problems, such as KernelBench/level1/19_ReLU.py")
    return selected


def _parse_ids(text: str) -> set[int]:
    ids: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span.stop - span.start > _MAX_IDS_PER_RANGE:
            raise UsageError(f"--ids takes a list such as 1,5,10-20, not '{text}'")
        ids.update(span)
    return ids


def _from_files(folder: Path, level: int) -> Iterator[Task]:
    for root in (folder, folder / "KernelBench"):
        for path in sorted(root.glob(f"level{level}/*.py")):
            if match := re.match(r"(\d+)_", path.name):
                yield Task(level, int(match[1]), _as_folder_name(path.stem), read_text(path, "problem file"))


def _from_parquet(folder: Path, level: int) -> Iterator[Task]:
    for path in sorted(folder.glob(f"data/level_{level}-*.parquet")):
        try:
            from pyarrow import parquet
        except ImportError:
            raise _missing_extra_error() from None
        for row in parquet.read_table(path).to_pylist():
            id = int(row["problem_id"])
            yield Task(level, id, _as_folder_name(f"{id}_{row['name'].removeprefix(f'{id}_')}"), row["code"])


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise UsageError(f"{name} is neither a folder nor a data set's name, such as {DATA_SET}")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise _missing_extra_error() from None
    try:
        return Path(snapshot_download(name, repo_type="dataset", allow_patterns="data/*.parquet"))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(f"{name} is not a folder, and cannot be downloaded from the Hub: {cause}") from None


def _as_folder_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name)[:120]


def _missing_extra_error() -> UsageError:
    return UsageError("KernelBench's data set needs: pip install 'kernel-evolve[kernelbench]'")
