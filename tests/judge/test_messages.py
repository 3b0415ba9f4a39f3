"""What crosses between the processes, and the kind that each failure gets, in old stored verdicts too."""

import socket
from contextlib import closing
from importlib import util

import pytest
from support.judging import accepted, kernel, open_judge, problem, rejection
from support.kernels import TRITON
from support.stored import Stored

from evolve.core.records import Ablation, FailureKind, Problem, Recheck, Stage, Verdict
from evolve.export import tables
from evolve.fitness.protocol import LoadProblem
from evolve.fitness.wire import Channel
from evolve.store import Store

SESSION = "session = next(found for found in gc.get_objects() if type(found).__name__ == 'Session')"
RANGES = """
def get_shapes(device): return [{"n": 4000}]
def get_ranges(device): return {"n": (4000, 4001)}
"""


@pytest.fixture(scope="module")
def judge():
    with open_judge(problem("return 2 * x", "torch.randn(n)", top=RANGES, keywords="n"), "cpu") as opened:
        yield opened


def test_text_with_a_lone_surrogate_crosses_and_bytes_stay_as_they_are():
    ours, theirs = socket.socketpair()
    with closing(Channel(ours)) as sender, closing(Channel(theirs)) as receiver:
        sender.send(LoadProblem(Problem("a\udc80", "µ"), {"\ud800": ["\ud800"]}, None, b"\xff"))
        assert receiver.receive(LoadProblem) == LoadProblem(Problem("a?", "µ"), {"?": ["?"]}, None, b"\xff")


def test_an_error_with_a_lone_surrogate_reaches_the_verdict(judge):
    assert "ValueError: a?b" in rejection(judge.evaluate(kernel(r"raise ValueError('a\udc80b')")))


def test_inputs_of_every_allowed_type_reach_the_kernel():
    inputs = "torch.randn(8), numpy.sqrt(2), {'to': torch.float32, 3: (None, [True, 'a'])}"
    forward = "assert more == {'to': torch.float32, 3: (None, [True, 'a'])}\nreturn x * scale"
    with open_judge(problem(forward, inputs, "x, scale, more", top="import numpy"), "cpu") as judge:
        accepted(judge.evaluate(kernel(forward, "x, scale, more")))


@pytest.mark.parametrize(
    "body",
    [
        "{'ok': True}",
        "{'type': 'Done', 'result': {'outputs': 1}}",
        "{'type': 'WorkerError', 'message': 'x', 'kind': '?', 'in_build': 0, 'exception': '', 'line': 1}",
        r"Raw(b'\xc1')",
        r"Raw(b'\x82\xa4type\xa4Done\xa1x' + b'\x91' * 10**5 + b'\x01')",
    ],
    ids=["no type", "wrong field", "unknown kind", "not msgpack", "deeply nested"],
)
def test_a_malformed_answer_is_the_candidates_failure(judge, caplog, body):
    forward = f"session._judge.send({body})\ntime.sleep(600)"
    verdict = judge.evaluate(kernel(forward, top=f"from msgspec import Raw\n{SESSION}"))
    assert rejection(verdict).endswith("the worker's answer is malformed")
    assert verdict.failure is FailureKind.CRASH
    assert "The judge starts again" not in caplog.text


@pytest.mark.parametrize(
    ("forward", "kind"),
    [
        ("return x", FailureKind.WRONG),
        ("return (", FailureKind.ERROR),
        ("raise ValueError('hung: no answer within 1 s')", FailureKind.ERROR),
        ("x.new_empty(1 << 50)", FailureKind.OUT_OF_MEMORY),
        ("os.abort()", FailureKind.CRASH),
    ],
)
def test_a_rejection_has_the_kind_of_what_happened(judge, forward, kind):
    verdict = judge.evaluate(kernel(forward))
    assert (verdict.failure, verdict.at_unlisted_size) == (kind, False)


def test_a_rejection_says_if_it_was_at_an_unlisted_size(judge):
    verdict = judge.evaluate(kernel("return 2 * x if len(x) == 4000 else x"))
    assert (verdict.failure, verdict.at_unlisted_size) == (FailureKind.WRONG, True)


@pytest.mark.skipif(not util.find_spec("triton"), reason="needs Triton")
def test_an_error_in_tritons_interpreter_gets_a_note(judge):
    verdict = judge.evaluate(TRITON.replace("2 * x", "oops * x"))
    assert verdict.failure is FailureKind.INTERPRETER
    assert "a GPU may differ" in verdict.notes[0]


def correctness(folder, **verdict):
    """Return the TSV's word for one stored rejection."""
    campaign = Stored(folder / "campaign")
    campaign.grow("class ModelNew: ...", None, campaign.grow("class ModelNew: 1", 10.0), **verdict)
    with Store.open(campaign.folder) as store:
        header, _, row = (line.split("\t") for line in tables.tsv(store))
    return row[header.index("correctness")]


@pytest.mark.parametrize(
    ("stage", "reason", "word"),
    [
        (Stage.SMOKE, "the problem's inputs: 3 of 8 outputs are wrong", "FAIL"),
        (Stage.SMOKE, "given up: its node or its judge died each of the 3 times that it ran", "FAIL"),
        (Stage.EDGES, "negative inputs: hung: no answer within 2 s", "TIMEOUT"),
        (Stage.BUILD, "still building after 300 s", "TIMEOUT"),
        (Stage.SMOKE, "the problem's inputs: crashed: Aborted", "CRASH"),
        (Stage.SMOKE, "the problem's inputs: exited with status 0", "CRASH"),
        (Stage.SMOKE, "the problem's inputs: line 3 (`f()`): NameError: f", "CRASH"),
        (Stage.SMOKE, "the problem's inputs: OutOfMemoryError: CUDA out of memory", "CRASH"),
        (Stage.STATIC, "the file does not define ModelNew", "CRASH"),
        (Stage.BUILD, "line 3 fails to build", "CRASH"),
    ],
)
def test_an_old_rejection_keeps_its_word_in_the_tsv(tmp_path, stage, reason, word):
    assert correctness(tmp_path, stage=stage, reason=reason) == word


def test_a_stored_kind_outranks_the_text(tmp_path):
    assert correctness(tmp_path, reason="hung: no answer within 2 s", failure=FailureKind.ERROR) == "CRASH"


def test_every_record_with_a_verdict_is_migrated(tmp_path):
    old = Verdict(False, Stage.SHAPES, "an unlisted size within get_ranges: crashed: Aborted")
    campaign = Stored(tmp_path / "campaign")
    campaign.append(
        Ablation("a", "b", "an obstacle"), Recheck("a", "a GPU", old), Ablation("a", "c", verdict=old)
    )
    with Store.open(campaign.folder) as store:
        none, *verdicts = (record.verdict for _, record in list(store.read())[-3:])
    assert none is None
    assert {(verdict.failure, verdict.at_unlisted_size) for verdict in verdicts} == {
        (FailureKind.CRASH, True)
    }
