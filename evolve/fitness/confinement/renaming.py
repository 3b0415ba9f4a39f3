"""Keeps compilers' caches working under Landlock 1, which refuses every rename between folders."""

import errno
import os
import shutil
from pathlib import Path
from typing import Any


def copy_where_renames_are_refused() -> None:
    """Make `os.replace` copy a file into its new folder first. Triton's cache calls it on each write."""
    replace = os.replace

    def replace_or_copy(source: Any, target: Any, **options: Any) -> None:
        try:
            replace(source, target, **options)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            replace(shutil.copy(source, f"{os.fsdecode(target)}.{os.getpid()}"), target)
            Path(source).unlink()

    os.replace = replace_or_copy  # type: ignore[assignment]
