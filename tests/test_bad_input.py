"""Bad input gets one message and exit status 2, and changes nothing on disk."""

from pathlib import Path

import pytest
import yaml
from support.command import evolve, snapshot
from support.llm_server import KEY, LLMServer
from support.toy import PROBLEM, SEED

from evolve.problems.user_code import explain

RUN = "run toy --device cpu"
MINE = {"islands.yaml": "mutators: {tune: {}, mine: {prompt: mine.md}}"}
CASES = {
    "missing problem": ("run nowhere.py", {}, "nowhere.py does not exist"),
    "misspelt name": ("run sofmax", {}, "did you mean 'softmax'?"),
    "not Python": (RUN, {"toy/problem.py": "class Model(:"}, "not valid Python: line 1"),
    "not a problem": (RUN, {"toy/problem.py": "class Model: pass"}, "does not define get_inputs"),
    "problem raises": (
        RUN,
        {"toy/problem.py": PROBLEM.replace("2 * x", "2 * y")},
        "line 5 (`return 2 * y + 1`)",
    ),
    "unknown setting": (
        RUN,
        {"islands.yaml": "seed: 1\nbudgte: {}"},
        "line 2: budgte: unknown setting; did you",
    ),
    "missing settings": (f"{RUN} -c other.yaml", {}, "other.yaml does not exist"),
    "missing prompt": (RUN, MINE, "mine.md does not exist"),
    "unknown variable": (RUN, MINE | {"mine.md": "{{ parnet.source }}"}, "did you mean 'parent'?"),
    "no LLM": (RUN, {"islands.yaml": "mutators: {edit: {}}"}, "these mutators need an LLM"),
    "no key": (RUN, {"islands.yaml": "llm: {main: {provider: gemini}}"}, "set GEMINI_API_KEY"),
    "negative budget": (f"{RUN} --evals -1", {}, "evals: should be greater than 0"),
    "unknown device": ("run toy --device tpu", {}, "unknown device 'tpu'"),
    "missing device": ("run toy --device cuda:99", {}, "cuda:99 is missing"),
    "wrong backend": (RUN, {"islands.yaml": "islands: [{backend: triton}]"}, "cannot be timed on cpu"),
    "missing seed": (f"{RUN} --seed-kernel none.py", {}, "none.py does not exist"),
    "no seed": ("run lone.py --device cpu", {"lone.py": PROBLEM}, "has no seed for cpu"),
    "wrong seed": (RUN, {"toy/seed.py": SEED.replace("2 * x", "3 * x")}, "rejects the seed seed.py: smoke"),
    "folder is a file": (f"{RUN} -o toy/seed.py", {}, "is a file"),
    "would overwrite": (f"{RUN} -o toy", {"toy/best.py": "mine"}, "would overwrite"),
    "no campaign": ("status toy", {}, "no campaign in toy"),
    "not a database": ("ask toy", {"toy/campaign.db": "text " * 99}, "not a database"),
    "missing candidate": ("check toy none.py", {}, "none.py does not exist"),
    "unknown precision": ("check toy toy/seed.py --precision low", {}, "should be 'strict'"),
}


def refusal(workspace, command):
    before = snapshot(workspace)
    done = evolve(*command.split(), "--json", status=2)
    assert snapshot(workspace) == before
    assert done.stdout == ""
    [message] = done.stderr.splitlines()
    return message


@pytest.mark.parametrize(("command", "files", "expected"), CASES.values(), ids=CASES)
def test_the_message_names_the_cause(workspace, command, files, expected):
    for name, text in files.items():
        Path(name).write_text(text)
    assert expected in refusal(workspace, command)


def test_a_file_that_is_not_utf_8(workspace):
    Path("islands.yaml").write_text("seed: 1", encoding="utf-16")
    assert "islands.yaml is not UTF-8 text (line 1); save it as UTF-8" in refusal(workspace, RUN)


def test_no_compiler(workspace, monkeypatch):
    monkeypatch.setenv("PATH", str(workspace))
    monkeypatch.delenv("CXX", raising=False)
    assert "no C++ compiler" in refusal(workspace, RUN)


@pytest.mark.parametrize(
    ("provider", "key", "flags", "expected"),
    [("gemini", "wrong", "", "refused the key in TEST_KEY"), ("openai", KEY, "--usd 1", "needs the price")],
)
def test_a_model_that_cannot_be_used_is_sent_no_prompt(
    workspace, monkeypatch, provider, key, flags, expected
):
    monkeypatch.setenv("TEST_KEY", key)
    with LLMServer(lambda prompt: "Hi") as server:
        Path("islands.yaml").write_text(yaml.safe_dump({"llm": {"main": server.settings(provider)}}))
        assert expected in refusal(workspace, f"{RUN} {flags}")
    assert not server.prompts


@pytest.mark.parametrize(
    "boilerplate",
    [
        " Process 959 has 2.21 GiB memory in use. Process 46 has 14.00 MiB memory in use.",
        " If reserved but unallocated memory is large try setting a variable.",
        "\nSearch for `cudaErrorLaunchFailure' there.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1",
    ],
)
def test_an_error_of_the_gpu_is_told_without_pytorchs_boilerplate(boilerplate):
    error = RuntimeError(f"The cause.{boilerplate}\nA detail.")
    assert explain(error, "kernel.py") == "RuntimeError: The cause.\nA detail."
