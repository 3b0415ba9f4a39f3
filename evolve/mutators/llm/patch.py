"""Turns a reply into a new source file: all of it applies, or none."""

import re
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import zip_longest

from evolve.core import blocks
from evolve.core.limits import SOURCE_BYTES, excess
from evolve.core.source import bound_names, missing_names, parse
from evolve.mutators.llm.matching import EditedFile
from evolve.mutators.llm.reply import Edit, UnusableReply, answer_of, edits_in, fenced_blocks

_DEFINES_MODEL = re.compile(r"^(class ModelNew\b|ModelNew\s*=)", re.MULTILINE)
_MOST_LINES_QUOTED = 12


def apply_reply(reply: str, parent: str | None) -> str:
    """Return the source that a reply gives, or raise UnusableReply.

    Whatever the prompt asked for, a reply may hold edits or a whole file.
    """
    text = answer_of(reply)
    if edits := edits_in(text):
        if parent is None:
            raise UnusableReply("the reply holds edits, but there is no file to edit yet; send a whole file")
        file = EditedFile(parent)
        for number, edit in enumerate(edits, 1):
            _apply(edit, file, f"edit {number} of {len(edits)}")
        source = "\n".join(file.lines)
    else:
        source = _whole_file(text)
    _check_size(source)
    if parent:
        check_blocks(parent, source)
    return source


def holds_code(reply: str) -> bool:
    """Return whether a reply has edits or a file, or a code block that may have been meant as one."""
    text = answer_of(reply)
    blocks = (block for block in fenced_blocks(text) if not block.lstrip().startswith("{"))
    return bool(edits_in(text) or _DEFINES_MODEL.search(text) or any(blocks))


def check_blocks(parent: str, child: str) -> None:
    """Raise UnusableReply if the child differs outside the parent's evolve blocks."""
    fixed = blocks.fixed_lines(parent)
    for old, new in zip_longest(fixed, blocks.fixed_lines(child) if fixed else []):
        if old != new:
            what = f"This must stay as it is:\n{old}" if old else f"This may not be added there:\n{new}"
            raise UnusableReply(
                f"the reply changes lines outside EVOLVE-BLOCK-START and EVOLVE-BLOCK-END. {what}"
            )


def _check_size(source: str) -> None:
    if too_large := excess(source, SOURCE_BYTES):
        raise UnusableReply(f"the kernel {too_large}")


def _whole_file(text: str) -> str:
    code = fenced_blocks(text)
    _check_size("".join(code))
    if files := [block for block in code if _DEFINES_MODEL.search(block)]:
        return _with_needed_blocks(files[-1], [block for block in code if block not in files])
    if any(not block.lstrip().startswith("{") for block in code):  # the report is JSON
        raise UnusableReply(
            "the reply holds no SEARCH/REPLACE edit, and none of its code blocks defines ModelNew"
        )
    if _DEFINES_MODEL.search(text):
        return text.partition("```")[0]
    raise UnusableReply("the reply holds neither a SEARCH/REPLACE edit nor a whole file in a code fence")


def _with_needed_blocks(file: str, others: list[str]) -> str:
    """Return a file, preceded by the reply's other code blocks that define names which it lacks."""
    trees = {}
    for block in [*others, file]:
        with suppress(SyntaxError):
            trees[block] = parse(block)
    taken = [file]
    while file in trees:
        lacking = missing_names(parse("\n".join(taken)))
        suppliers = [block for block in trees if block not in taken and lacking & bound_names(trees[block])]
        if not suppliers:
            break
        taken.append(suppliers[-1])
    return "\n".join(block for block in dict.fromkeys([*others, file]) if block in taken)


def _apply(edit: Edit, file: EditedFile, which: str) -> None:
    search, lines = _trimmed(edit.search), file.lines
    if not search:
        raise UnusableReply(f"{which} has an empty SEARCH; quote the lines to change")
    matches = file.find(search)
    if not matches:
        raise UnusableReply(
            f"{which}: its SEARCH is not in the file, as whole lines. {_describe_nearest(search, lines)}"
        )
    if len(matches) > 1:
        where = ", ".join(str(start + 1) for start, _ in matches)
        raise UnusableReply(
            f"{which}: its SEARCH matches at lines {where}; quote more lines, to match only once"
        )
    [(start, end)] = matches
    # Blank lines around the SEARCH stay in the file, so those around the REPLACE would double them.
    replace = edit.replace if search == edit.search else _trimmed(edit.replace)
    file.replace(start, end, _reindented(replace, search, lines[start:end]))


def _reindented(replace: list[str], search: list[str], matched: list[str]) -> list[str]:
    """Give the replacement the indentation that the file has, wherever the SEARCH had drifted from it."""
    pairs = list(zip(filter(str.strip, search), filter(str.strip, matched), strict=True))
    if all(quoted.rstrip() == actual.rstrip() for quoted, actual in pairs):
        return replace
    shifts = {_indentation(actual) - _indentation(quoted) for quoted, actual in pairs}
    levels = {_indentation(quoted): _indentation(actual) for quoted, actual in reversed(pairs)}
    originals = {actual.strip(): actual for _, actual in pairs}
    result = []
    for line in replace:
        if len(shifts) > 1 and line.strip() in originals and len(levels) == 1:
            result.append(originals[line.strip()])  # all indentation was lost, but this line is known
        else:
            level = max((width for width in levels if width <= _indentation(line)), default=min(levels))
            result.append(
                " " * (levels[level] + _indentation(line) - level) + line.lstrip() if line.strip() else ""
            )
    return result


def _indentation(line: str) -> int:
    expanded = line.expandtabs(4)
    return len(expanded) - len(expanded.lstrip())


def _trimmed(lines: list[str]) -> list[str]:
    non_blank = [number for number, line in enumerate(lines) if line.strip()]
    return lines[non_blank[0] : non_blank[-1] + 1] if non_blank else []


def _describe_nearest(search: list[str], lines: list[str]) -> str:
    size = min(len(search), _MOST_LINES_QUOTED)
    matcher = SequenceMatcher(None, "", " ".join(search[:size]).split(), autojunk=False)

    def similarity(start: int) -> float:
        matcher.set_seq1(" ".join(lines[start : start + size]).split())
        return matcher.ratio()

    start = max(range(len(lines)), key=similarity)
    if not similarity(start):
        return "No lines of the file resemble it."
    return f"The nearest is at line {start + 1}:\n" + "\n".join(lines[start : start + size])
