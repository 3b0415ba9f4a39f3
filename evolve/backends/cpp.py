"""C++ for the CPU, built by `evolve.native.cpp` or by PyTorch's `load_inline`."""

import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

from evolve.backends.base import Backend
from evolve.core.records import DeviceKind
from evolve.core.source import SourceUsage

_GCC_REPORT = ("-fopt-info-vec-optimized-missed",)
_CLANG_REPORT = ("-Rpass=loop-vectorize", "-Rpass-analysis=loop-vectorize")
_REMARK = re.compile(
    r"^kernel\.cpp:(\d+):\d+: (?:optimized|missed|remark): +(.*?)(?: \[-R.*)?$", re.MULTILINE
)
_VECTORISED = ("loop vectorized", "vectorized loop")
_GIVEN_UP = "couldn't vectorize loop"  # GCC gives its reason in the next remark


class CppBackend(Backend):
    """C++ functions, compiled to a shared library."""

    name = "cpp"
    title = "C++"
    device = "cpu"
    is_default = True
    native_builder = "cpp"
    build_errors = ("BuildError",)

    def recognises(self, usage: SourceUsage) -> bool:
        return (
            bool(usage.calls & {"cpp", "native.cpp", "evolve.native.cpp"}) or "cpp_sources" in usage.keywords
        )

    def missing_tool(self, device: DeviceKind) -> str | None:
        from evolve.native._toolchain import BuildError, cpp_compiler

        try:
            cpp_compiler()
        except BuildError as error:
            return str(error)
        return None

    def compile_only(self, capability: int, shared_bytes: int, note: Callable[[bytes], object]) -> None:
        from evolve.native import _cpp
        from evolve.native._signature import check_on_meta

        def checker(library: _cpp.Library, name: str) -> Callable[..., None]:
            return lambda *arguments: check_on_meta(name, library._program.parameters(name), arguments)

        _cpp.Library.__getattr__ = checker  # type: ignore[method-assign]

    def vectoriser_report(self) -> list[str]:
        from evolve.native._cpp import commands

        return [line for path, command in commands.items() for line in _loops(path.parent, command)]


def _loops(folder: Path, command: list[str]) -> list[str]:
    """Compile a source again, and return the vectoriser's first word on each loop, beside its code."""
    for flags in (_GCC_REPORT, _CLANG_REPORT):
        arguments = [*command, *flags, "-S", "kernel.cpp", "-o", os.devnull]
        build = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, errors="replace")
        if not build.returncode:
            break
    remarks, findings = _REMARK.findall(build.stderr), dict[int, str]()
    for (line, text), (_, following) in zip(remarks, [*remarks[1:], ("", "")], strict=False):
        is_vectorised = text.startswith(_VECTORISED)
        if is_vectorised and not findings.get(int(line), "").startswith(_VECTORISED):
            findings[int(line)] = text
        elif text.startswith(_GIVEN_UP):
            has_reason = following and not following.startswith((_GIVEN_UP, *_VECTORISED))
            reason = f": {following.removeprefix('not vectorized: ')}" if has_reason else ""
            findings.setdefault(int(line), f"not vectorized{reason}")
        elif text.startswith("loop not vectorized"):
            findings.setdefault(int(line), text)
    code = (folder / "kernel.cpp").read_text().split("\n")
    return [f"`{code[line - 1].strip()[:100]}`: {text}" for line, text in sorted(findings.items())]
