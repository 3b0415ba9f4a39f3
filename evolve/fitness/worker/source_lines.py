"""Finds the line of source that each of a GPU kernel's instructions comes from."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from evolve.backends import LaunchedKernel
from evolve.fitness.worker.disassembly import cuda_tool, launched, listing
from evolve.fitness.worker_protocol import SourceLine

Place = tuple[str, int]  # a file and a line in it
_PLACE = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/")
_LONGEST_CALL = 100  # instructions; those of a shorter inlined call count for the line that calls it


def by_kernel(call: Callable[[], Any], scratch: Path) -> dict[str, list[SourceLine]]:
    """Return the lines of each kernel that a warm call launches, unless another kernel has its name."""
    kernels = launched(call)
    names = Counter(kernel.name for kernel in kernels)
    return {kernel.name: of_kernel(kernel, scratch) for kernel in kernels if names[kernel.name] == 1}


def of_kernel(kernel: LaunchedKernel, scratch: Path) -> list[SourceLine]:
    """Return the lines that a kernel has instructions for, in the source's order."""
    (path := scratch / "located.cubin").write_bytes(kernel.cubin)
    sections = listing(cuda_tool("nvdisasm"), "--print-code", "--print-line-info-inline", str(path))
    section = sections.partition(f"\n.text.{kernel.name}:\n")[2].partition("\n//---")[0]
    texts = kernel.source.split("\n")
    stacks = [
        tuple(
            number for file, number in stack if Path(file).name == kernel.file_name and number <= len(texts)
        )
        for stack in _call_stacks(section)
    ]
    sizes = Counter(stack[:depth] for stack in stacks for depth in range(1, len(stack) + 1))
    instructions: dict[int, list[int]] = {}
    for position, stack in enumerate(stacks):
        short_calls = (line for depth, line in enumerate(stack, 1) if sizes[stack[:depth]] <= _LONGEST_CALL)
        if stack:
            instructions.setdefault(next(short_calls, stack[-1]), []).append(position)
    return [SourceLine(line, texts[line - 1].strip(), instructions[line]) for line in sorted(instructions)]


def _call_stacks(section: str) -> Iterator[list[Place]]:
    """Yield the inlined calls that lead to each instruction, the outermost first."""
    stack: list[Place] = []
    announced: list[Place] = []
    for line in section.splitlines():
        if found := _PLACE.match(line):
            announced.insert(0, (found[1], int(found[2])))
        elif _INSTRUCTION.match(line):
            stack, announced = announced or stack, []
            yield stack
