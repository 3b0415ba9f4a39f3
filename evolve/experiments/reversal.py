"""Takes an earlier change back out of a later file: a three-way merge of lines that knows about knobs."""

from collections import Counter
from difflib import SequenceMatcher

from evolve.core.knobs import Knobs
from evolve.mutators.llm.reply import UnusableReply


def revert(before: str, after: str, final: str) -> str:
    """Return `final` without what turned `before` into `after`. Raises UnusableReply if that is built on."""
    then, now = _values(after), _values(final)
    retuned = {key: value for key, value in now.items() if then.get(key, value) != value}
    old, new, last = (_lines(one) for one in (_tuned(before, retuned), _tuned(after, retuned), final))
    blocks = SequenceMatcher(None, new, last, autojunk=False).get_matching_blocks()
    kept = {start + step: place + step for start, place, size in blocks for step in range(size)}
    kept |= {-1: -1, len(new): len(last)}
    for kind, start, end, first, stop in reversed(
        SequenceMatcher(None, new, old, autojunk=False).get_opcodes()
    ):
        if kind != "equal":
            last[_place(kept, start, end)] = old[first:stop]
    return "\n".join(last)


def _place(kept: dict[int, int], start: int, end: int) -> slice:
    """Where some lines are now, if they are untouched. Where none are, their two neighbours must be."""
    lines = range(start, end) or range(start - 1, start + 1)
    places = [kept.get(line) for line in lines]
    if (first := places[0]) is None or places != list(range(first, first + len(lines))):
        raise UnusableReply("later changes rewrote its lines")
    return slice(first, first + len(lines)) if end > start else slice(first + 1, first + 1)


def _values(source: str) -> dict[tuple[str, int], str]:
    """By each knob's name, and its number among those of that name."""
    seen: Counter[str] = Counter()
    found = {}
    for knob in Knobs(source).knobs:
        found[knob.name, seen[knob.name]] = knob.value
        seen[knob.name] += 1
    return found


def _tuned(source: str, values: dict[tuple[str, int], str]) -> str:
    return Knobs(source).set_to(tuple(values.get(key, own) for key, own in _values(source).items()))


def _lines(source: str) -> list[str]:
    return source.replace("\r\n", "\n").split("\n")
