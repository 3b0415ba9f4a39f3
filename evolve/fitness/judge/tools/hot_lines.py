"""Adds up Nsight Compute's samples of stalled warps by line of source."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from evolve.core.records import HotLine
from evolve.fitness.worker_protocol import SourceLine

_ENTRY = "launch__function_pcs"
METRICS = (_ENTRY, "group:smsp__pcsamp_warp_stall_reasons")
_STALL_COLUMN = re.compile(r"smsp__pcsamp_warps_issue_stalled_(\w+)(?<!_not_issued)")
_SAMPLES_AT_ADDRESS = re.compile(r"0x([0-9a-f]+): ([\d,]+)")
_INSTRUCTION_BYTES = 16
_FEWEST_SAMPLES = 200
_LEAST_SHARE = 0.01
_MOST_LINES = 30
_LONGEST_TEXT = 110


def find(row: Mapping[str, str], lines: Sequence[SourceLine], source: str) -> tuple[HotLine, ...]:
    """Return the lines with the most samples in a launch's row of the table, in the source's order.

    The lines come from a worker, so only text that is in the candidate's `source` is passed on.
    """
    samples = _samples_by_instruction(row)
    total = sum(stalls.total() for stalls in samples.values())
    if total < _FEWEST_SAMPLES:
        return ()
    by_line = [
        sum((samples.pop(at, Counter()) for at in line.instructions), Counter[str]()) for line in lines
    ]
    hottest = sorted(range(len(lines)), key=lambda index: -by_line[index].total())[:_MOST_LINES]
    found, passed_over = [], 0
    for index, (line, stalls) in enumerate(zip(lines, by_line, strict=True)):
        if index in hottest and stalls.total() >= _LEAST_SHARE * total:
            [(stall, _)] = stalls.most_common(1)
            text = line.text[:_LONGEST_TEXT] if line.text in source else ""
            shares = round(stalls.total() / total, 3), round(passed_over / total, 3)
            found.append(HotLine(line.number, text, stall, *shares))
            passed_over = 0
        else:
            passed_over += stalls.total()
    return tuple(found)


def _samples_by_instruction(row: Mapping[str, str]) -> dict[int, Counter[str]]:
    """Return each instruction's samples by the reason for the stall, keyed by its position in the kernel."""
    samples = defaultdict[int, Counter[str]](Counter)
    entry = re.search(r"\(0: (\d+)", (row.get(_ENTRY) or "").replace(",", ""))
    for column, cell in row.items():
        if entry and (stall := _STALL_COLUMN.fullmatch(column)):
            for address, count in _SAMPLES_AT_ADDRESS.findall(cell):
                position = (int(address, 16) - int(entry[1])) // _INSTRUCTION_BYTES
                samples[position][stall[1]] += int(count.replace(",", ""))
    return samples
