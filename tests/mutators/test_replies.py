import cProfile
import pstats
from contextlib import suppress

import pytest
from support.toy import edit

from evolve.core.limits import REPLY_BYTES
from evolve.core.records import Idea
from evolve.mutators import UnusableReply, apply_reply, read_ideas
from evolve.utils.text import summarise_failure

pytestmark = pytest.mark.quick

PARENT = """\
A = 1

class ModelNew:
    def forward(self, x):
        if x:
            y = x + A
        return y
"""
CHILD = PARENT.replace("x + A", "x - A")
EDIT = edit("            y = x + A", "            y = x - A")
REPLIES = {
    "plain": EDIT,
    "prose": f"Subtraction is faster.\n\n{EDIT}\nThat is all.",
    "thinking": f"<think>{edit('A = 1', 'A = 2')}</think>{EDIT}",
    "fence around": f"```python\n{EDIT}```",
    "fences inside": edit("```python\n            y = x + A\n```", "```\n            y = x - A\n```"),
    "CRLF": EDIT.replace("\n", "\r\n"),
    "dedented": edit("if x:\n    y = x + A", "if x:\n    y = x - A"),
    "tabs": edit("\t\tif x:\n\t\t\ty = x + A", "\t\tif x:\n\t\t\ty = x - A"),
    "two edits in a row": edit("y = x + A", "y = 0") + edit("y = 0", "y = x - A"),
    "whole file": f"Before:\n```\n{PARENT}```\nAfter:\n```python\n{CHILD}```\nUse:\n```\nModelNew()\n```",
    "thinking by another name": f"<thinking>{edit('A = 1', 'A = 2')}</thinking>{EDIT}",
    "a file in parts": "Constants:\n```\nA = 1\n```\nUse:\n```\nx = 0\n```\nModel:\n```\n"
    + CHILD[7:]
    + "```",
    "bare file": CHILD,
}


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_replies_apply_as_models_write_them(reply):
    assert apply_reply(reply, PARENT) == CHILD


def test_an_empty_replacement_deletes():
    assert apply_reply("<<<<<<< SEARCH\nA = 1\n=======\n>>>>>>> REPLACE", PARENT) == PARENT.removeprefix(
        "A = 1\n"
    )


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("  \n", "empty"),
        ("Use shared memory.", "neither"),
        ("<think>Hmm", "cut off"),
        (EDIT.replace(">>>>>>> REPLACE", ""), "cut off"),
        (f"```python\n{CHILD}", "cut off"),
        (EDIT + "<<<<<<< SEA", "cut off"),
        (EDIT.replace("=======\n", ""), "malformed"),
        ("```python\ny = 1\n```", "defines ModelNew"),
        (edit("", "B = 2"), "empty SEARCH"),
        (edit("x + A", "x - A"), "nearest is at line 6"),
        (EDIT + edit("B = 1", "B = 2"), "edit 2 of 2"),
        (edit("A = 1", "A = 1\nA = 1") + edit("A = 1", "A = 2"), "matches at lines 1, 2"),
    ],
)
def test_a_reply_that_cannot_be_applied_says_why(reply, reason):
    with pytest.raises(UnusableReply, match=reason):
        apply_reply(reply, PARENT)


def test_lines_outside_the_evolve_block_never_change():
    parent = PARENT.replace("A = 1\n", "# EVOLVE-BLOCK-START\nA = 1\n# EVOLVE-BLOCK-END\n")
    assert "A = 2" in apply_reply(edit("A = 1", "A = 2"), parent)
    for reply in (EDIT, f"```\n{PARENT}```", edit("# EVOLVE-BLOCK-END", "")):
        with pytest.raises(UnusableReply, match="outside"):
            apply_reply(reply, parent)


@pytest.mark.parametrize(
    "reply",
    [
        '[{"idea": "Load once.", "tags": ["memory-access"]}]',
        'Sure:\n```json\n{"ideas": [{"tags": "Memory Access", "text": "Load\nonce."}]}\n```',
        "[{'idea': 'Load once.', 'tags': ['memory_access',],},]",
        '[{"idea": "Load once.", "tags": ["memory-access"]}, {"idea": "Cut o',
        "[{idea: Load once., tags: [memory-access]}]",
        '[{"idea": "Load once." "tags": ["memory-access"]}]\nThat leaves {one} pass [1].',
    ],
)
def test_ideas_are_read_from_imperfect_json(reply):
    assert read_ideas(reply, 3) == (Idea("Load once.", ("memory-access",)),)


def test_an_idea_keeps_quotes_and_braces_that_were_not_escaped():
    text = 'Use "wgmma" for each {tile} of a row.'
    assert read_ideas(f'[{{"idea": "{text}", "tags": []}}]', 3) == (Idea(text),)


@pytest.mark.parametrize(
    "piece",
    ['{"idea": "', '{"idea": [', "{idea: a}", "{idea: {{", "{idea: [" + "{a}," * 500 + "}"],
    ids=lambda piece: piece[:12],
)
def test_a_hostile_reply_of_the_greatest_size_takes_little_work(piece):
    with cProfile.Profile() as profile, suppress(UnusableReply):
        read_ideas(piece * (REPLY_BYTES // len(piece)), 3)
    assert pstats.Stats(profile).total_calls < REPLY_BYTES / 4


@pytest.mark.parametrize(
    "reply",
    ["Load once.", '[{"idea": "Use {a} and th', '[{"idea": "...", "tags": ["..."]}]', '[{"idea": 3}]'],
)
def test_a_reply_without_ideas_is_unusable(reply):
    with pytest.raises(UnusableReply, match="no idea"):
        read_ideas(reply, 3)


def test_one_line_about_a_failed_build_holds_the_compilers_error():
    reason = (
        "build: line 2: BuildError: kernel.cpp: In function 'f':\nkernel.cpp:3:5: error: no 'kk'\n 3 | kk;"
    )
    assert summarise_failure(reason, 80) == "build: error: no 'kk'"


@pytest.mark.parametrize(
    ("output", "error"),
    [
        ("kernel.cpp:1:10: fatal error: a.h: No such file", "error: a.h: No such file"),
        ('kernel.cu(3): error: identifier "kk" is undefined', 'error: identifier "kk" is undefined'),
        ("ptxas application ptx input, line 9; error   : Bad operand", "error : Bad operand"),
    ],
)
def test_a_compilers_error_is_found_whatever_exception_carried_it(output, error):
    assert summarise_failure(f"build: RuntimeError: it failed\n{output}\nMore.", 80) == f"build: {error}"


def test_an_error_at_run_time_is_not_taken_for_a_compilers():
    reason = "smoke: line 9 (`launch()`): RuntimeError: CUDA error: an illegal memory access"
    assert summarise_failure(reason, 200) == reason
