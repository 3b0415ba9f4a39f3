"""Random files and edits, dressed as models dress them. The examples are the same on every run."""

import cProfile
import pstats
from dataclasses import dataclass

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.toy import edit

from evolve.mutators import UnusableReply, apply_reply

pytestmark = pytest.mark.quick

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
CODE = st.sampled_from(
    ["x = load(p)", "if a == b:", "y <<= 1", "s = '====='", "# µ → ×", "f(a,  b)", "i > 0"]
)
DRESSES = {
    "bare": "{}",
    "prose": "Loads dominate, so:\n\n{}\nThat should pay.\n",
    "fenced": "```python\n{}```\n",
    "thinking": "<think>\n" + edit("nothing like it", "x") + "</think>\n{}",
    "after other code": "Now:\n```\nx = load(p)\n```\nInstead:\n{}",
}


@dataclass
class Case:
    lines: list
    start: int
    end: int
    new: list

    @property
    def parent(self):
        return "\n".join(self.lines) + "\n"

    @property
    def child(self):
        return "\n".join([*self.lines[: self.start], *self.new, *self.lines[self.end :], ""])

    def edit(self, restyle=lambda line: line):
        search, replace = (map(restyle, side) for side in (self.lines[self.start : self.end], self.new))
        return "\n".join(["<<<<<<< SEARCH", *search, "=======", *replace, ">>>>>>> REPLACE", ""])


@st.composite
def cases(draw):
    """Each line of the file is unlike the others, and at least one level deep."""

    def lines(label, least):
        drawn = draw(st.lists(st.tuples(st.integers(1, 4), CODE), min_size=least, max_size=8))
        return ["    " * depth + f"{code} #{label}{number}." for number, (depth, code) in enumerate(drawn)]

    old = lines("old", 2)
    start = draw(st.integers(0, len(old) - 1))
    return Case(old, start, draw(st.integers(start + 1, len(old))), lines("new", 0))


@seeded
@given(cases(), st.sampled_from(list(DRESSES.values())), st.booleans(), st.booleans())
def test_an_edit_changes_its_lines_and_no_others(case, dress, crlf_reply, crlf_parent):
    reply, parent = dress.format(case.edit()), case.parent
    reply = reply.replace("\n", "\r\n") if crlf_reply else reply
    assert apply_reply(reply, parent.replace("\n", "\r\n") if crlf_parent else parent) == case.child


@seeded
@given(cases(), st.sampled_from(["tabs", "dedented", "indented"]))
def test_indentation_that_drifted_is_put_back(case, drift):
    restyle = {
        "tabs": lambda line: line.replace("    ", "\t"),
        "dedented": lambda line: line[4:],
        "indented": lambda line: "  " + line,
    }[drift]
    assert apply_reply(case.edit(restyle), case.parent) == case.child


@seeded
@given(cases())
def test_lines_that_lost_all_indentation_keep_the_files(case):
    case.new = case.lines[case.start : case.end - 1]
    assert apply_reply(case.edit(str.strip), case.parent) == case.child


@seeded
@given(cases(), st.sampled_from(["absent", "twice", "part of a line"]), st.booleans())
def test_one_bad_edit_spoils_all_and_says_where_to_look(case, fault, goes_first):
    parent = case.parent + "tail = one + two\nagain\nagain\n"
    bad = edit({"absent": "tail = one + three", "twice": "again", "part of a line": "one + two"}[fault], "x")
    with pytest.raises(UnusableReply, match="matches at lines" if fault == "twice" else "tail = one . two"):
        apply_reply(bad + case.edit() if goes_first else case.edit() + bad, parent)


@seeded
@given(cases(), st.data())
def test_a_reply_that_is_cut_inside_an_edit_applies_nothing(case, data):
    second = edit("tail", "end").rstrip()
    cut = second[: data.draw(st.integers(1, len(second) - 1))]
    with pytest.raises(UnusableReply, match="cut off"):
        apply_reply(case.edit() + cut, case.parent + "tail\n")


@seeded
@given(cases(), st.data())
def test_an_edit_applies_just_if_it_stays_inside_the_evolve_block(case, data):
    first, last = sorted(data.draw(st.tuples(*[st.integers(0, len(case.lines))] * 2)))
    assume(first < last)
    lines = case.lines
    marked = [*lines[:first], "# EVOLVE-BLOCK-START", *lines[first:last], "# EVOLVE-BLOCK-END", *lines[last:]]
    if first <= case.start and case.end <= last:
        patched = apply_reply(case.edit(), "\n".join(marked) + "\n")
        assert [line for line in patched.split("\n") if "EVOLVE" not in line] == case.child.split("\n")
    else:
        with pytest.raises(UnusableReply):
            apply_reply(case.edit(), "\n".join(marked))


@seeded
@given(
    st.lists(
        st.sampled_from(
            ["<<<<<<< SEARCH", "=======", ">>>>>>> REPLACE", "```", "class ModelNew: ...", "a", "", "\0"]
        )
        | st.text(max_size=5)
    )
)
def test_any_reply_gives_a_reason_or_a_file_of_its_own_and_the_parents_lines(lines):
    reply, parent = "\n".join(lines), "a\nclass ModelNew: ...\n"
    try:
        child = apply_reply(reply, parent)
    except UnusableReply as error:
        assert str(error).startswith(("the reply", "edit "))
    else:
        assert set(child.split()) <= set(f"{reply} {parent}".split())


def test_the_work_for_an_edit_does_not_grow_with_the_file():
    parent = "".join(f"x{number} = 0\n" for number in range(4000))
    reply = "".join(edit(f"x{number} = 0", f"x{number} = 1") for number in range(0, 4000, 8))
    with cProfile.Profile() as profile:
        child = apply_reply(reply, parent)
    assert child.count("= 1") == 500
    assert pstats.Stats(profile).total_calls < 500 * 4000 / 2
