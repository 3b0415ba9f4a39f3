"""What is past a size limit is refused before it is read, parsed or stored."""

from pathlib import Path

import pytest
from support.command import evolve
from support.stored import Stored

from evolve import UsageError
from evolve.config import read_settings
from evolve.core.limits import REPLY_BYTES, SOURCE_BYTES

EXTERNAL = {"llm": {"agent": {"provider": "external"}}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "huge.py"], "the problem file huge.py is over the limit of 1 MB"),
        (["run", "toy", "--seed-kernel", "huge.py"], "the seed kernel huge.py is over the limit of 1 MB"),
        (["run", "toy", "-c", "huge.py"], "the settings file huge.py is over the limit of 0.1 MB"),
        (["check", "toy", "/dev/zero"], "the candidate file /dev/zero is over the limit of 1 MB"),
        (["add", "stored", "huge.py"], "the kernel file huge.py is over the limit of 1 MB"),
        (["tell", "stored", "abc", "huge.py"], "the reply file huge.py is over the limit of 4 MB"),
    ],
)
def test_a_file_of_a_terabyte_is_refused_unread(workspace, arguments, message):
    Stored("stored")
    with Path("huge.py").open("w") as file:
        file.truncate(10**12)
    assert evolve(*arguments, status=2).stderr == f"evolve: {message}\n"
    assert not Path("runs").exists()


def test_a_told_reply_that_is_too_large_leaves_its_prompt_open(simulation):
    simulation.run(EXTERNAL, evals=1)
    [question] = simulation.campaign.ask(1)
    with pytest.raises(UsageError, match="the reply is over the limit of 4 MB"):
        simulation.campaign.tell(question.id, "é" * (REPLY_BYTES // 2 + 1))
    assert simulation.campaign.ask(1) == [question]


@pytest.mark.parametrize(
    ("size", "reason"),
    [
        (2 * REPLY_BYTES, "the reply is over the limit of 4 MB, so only its start is kept"),
        (SOURCE_BYTES, "the kernel is over the limit of 1 MB"),
    ],
)
def test_a_models_reply_or_kernel_that_is_too_large_is_kept_but_not_used(simulation, size, reason):
    reply = f"```python\nclass ModelNew: ...\n{'#' * size}\n```"
    simulation.world.reply = lambda *_: reply
    simulation.run({"mutators": {"rewrite": {}}, "budget": {"replies": 1}})
    [entry] = simulation.campaign.log(mutator="rewrite")
    assert (entry.outcome, entry.reason) == ("unusable", reason)
    assert simulation.campaign.attempt(entry.id).reply == reply[:REPLY_BYTES]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a0: &a0 {k: 1}\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(30)),
            "aliases expand",
        ),
        ("notes: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("notes: &all [*all]", "an alias holds itself"),
    ],
    ids=["doubling", "deep", "endless"],
)
def test_small_settings_that_stand_for_huge_ones_are_refused(tmp_path, text, message):
    (path := tmp_path / "islands.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_settings(path)
