"""Takes an earlier change back out of a later file: a three-way merge of lines that knows about knobs."""

from collections import Counter
from difflib import SequenceMatcher

from evolve.core.knobs import Knobs
from evolve.mutators.llm.reply import UnusableReply


def revert(before: str, after: str, final: str) -> str:
    """Return `final` without what turned `before` into `after`. Raises UnusableReply if that is built on."""
    then, now = _knob_values(after), _knob_values(final)
    retuned = {key: value for key, value in now.items() if then.get(key, value) != value}
    old, new, last = (_lines(source) for source in (_tuned(before, retuned), _tuned(after, retuned), final))
    blocks = SequenceMatcher(None, new, last, autojunk=False).get_matching_blocks()
    kept = {start + step: place + step for start, place, size in blocks for step in range(size)}
    kept |= {-1: -1, len(new): len(last)}
    for kind, start, end, first, stop in reversed(
        SequenceMatcher(None, new, old, autojunk=False).get_opcodes()
    ):
        if kind != "equal":
            last[_current_range(kept, start, end)] = old[first:stop]
    return "\n".join(last)


def _current_range(kept: dict[int, int], start: int, end: int) -> slice:
    """Return where some lines are in the final file, or raise UnusableReply if they were changed.

    For an empty range, its two neighbouring lines must be unchanged.
    """
    lines = range(start, end) or range(start - 1, start + 1)
    places = [kept.get(line) for line in lines]
    if (first := places[0]) is None or places != list(range(first, first + len(lines))):
        raise UnusableReply("later changes rewrote its lines")
    return slice(first, first + len(lines)) if end > start else slice(first + 1, first + 1)


def _knob_values(source: str) -> dict[tuple[str, int], str]:
    """Return each knob's value, by its name and its index among the knobs of that name."""
    seen: Counter[str] = Counter()
    found = {}
    for knob in Knobs(source).knobs:
        found[knob.name, seen[knob.name]] = knob.value
        seen[knob.name] += 1
    return found


def _tuned(source: str, values: dict[tuple[str, int], str]) -> str:
    return Knobs(source).set_to(tuple(values.get(key, own) for key, own in _knob_values(source).items()))


def _lines(source: str) -> list[str]:
    return source.replace("\r\n", "\n").split("\n")
