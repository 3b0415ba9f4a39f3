"""Runs a user's Python file, and explains the errors that it raises."""

import re
import sys
import traceback
from pathlib import Path
from types import ModuleType

_LONGEST_MESSAGE = 3000
# What PyTorch adds to a GPU's errors that neither a model nor a user can act on here.
_BOILERPLATE = re.compile(
    r" Process \d+ has [\d.]+ \w+ memory in use\.| If reserved but unallocated.*"
    r"|\n(Search for `cuda|CUDA kernel errors might|For debugging consider|Compile with `TORCH_USE).*"
)


def load(source: str, path: Path) -> ModuleType:
    """Run source as a module. It is written to `path` first, because Triton reads a kernel from its file."""
    data = source.encode()
    if not path.exists() or path.read_bytes() != data:
        path.write_bytes(data)
    module = sys.modules[path.stem] = ModuleType(path.stem)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), module.__dict__)
    return module


def causes(error: BaseException) -> list[BaseException]:
    """Return an error, followed by the errors that it was raised from."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


def explain(error: BaseException, file_name: str) -> str:
    """Return an error's text and the user's line that led to it, without the frames of libraries."""
    parts = [f"{type(cause).__name__}: {cause}".strip(": \n") for cause in causes(error)]
    text = "\n".join(part for index, part in enumerate(parts) if part not in parts[:index])
    text = _BOILERPLATE.sub("", text)
    if len(text) > _LONGEST_MESSAGE:
        text = f"{text[: _LONGEST_MESSAGE * 2 // 3]}\n[...]\n{text[-_LONGEST_MESSAGE // 3 :]}"
    frame = last_frame_in(file_name, error)
    return f"line {frame.lineno} (`{frame.line}`): {text}" if frame else text


def last_frame_in(file_name: str, error: BaseException) -> traceback.FrameSummary | None:
    """Return the innermost frame of a traceback that lies in a file of that name."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame for frame in frames if Path(frame.filename).name == file_name), None)
