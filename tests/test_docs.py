"""The manual's links, settings, commands and examples, as they stand in its pages.

Commands run in this process. A campaign's judge and LLM are simulated, and a run is cut to nine evaluations.
"""

import importlib
import os
import re
import shlex
import shutil
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import typer
import yaml
from simulation import MODEL
from support.toy import SEED

import evolve
from evolve import config, fitness
from evolve.cli.commands import app
from evolve.core.source import digest
from evolve.experiments import comparison

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PROGRAM = typer.main.get_command(app)
# A synopsis, or what needs a download or a real model; tests/models runs those.
ONLY_PARSED = re.compile(r"\b(PROBLEM|DIR|NAME|optimize|kernelbench)\b")
DEAR = {**MODEL, "price": {"input": 100, "output": 100}}
OPS = """
import torch

def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def steps(page):
    """Its shell lines, each as words, but for those that belong to other programs."""
    text = "".join(blocks(page, "(?:sh|console)")).replace("\n  ", " ").replace(" && ", "\n")
    lines = re.findall(r"^(?:\$ )?((?:evolve|cd|echo) .*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere_and_settings_and_code_are_valid(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#, ]*)#?([^), ]*)\)", PAGES[page].read_text()):
        assert (path := PAGES[page].parent / target if target else PAGES[page]).exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"
    for block in blocks(page, "yaml"):
        models = dict.fromkeys(("cheap", "strong"), MODEL)
        config.validate({"llm": models} | yaml.safe_load(block), page)
    for block in blocks(page, "python"):
        compile(block, page, "exec")


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_flag_that_is_named_exists(page):
    inline = re.findall(r"`(evolve [a-z][^`]*)`", PAGES[page].read_text())
    for words in [*(one for one in steps(page) if one[0] == "evolve"), *map(str.split, inline)]:
        command = PROGRAM
        for word in words[1:]:
            command = command.commands[word] if hasattr(command, "commands") else command
        flags = set(re.findall(r"(?:^| |\[)(--?[a-z][\w-]*)", " ".join(words)))
        assert flags <= {flag for one in command.params for flag in one.opts + one.secondary_opts}, words


@pytest.fixture
def reader(simulation, simulated_runs, surveyed_here, monkeypatch):
    """The working folder of someone who has the files that the pages speak of."""

    def run_briefly(request, watch=None, run=evolve.campaign.run):
        return run(replace(request, limits={**request.limits, "evals": 9}).resolve(), watch)

    monkeypatch.setattr(evolve.campaign, "run", run_briefly)
    monkeypatch.setattr(fitness, "open_pool", lambda *_, stop: nullcontext(simulation))
    monkeypatch.setattr(comparison, "run_interruptibly", lambda work: simulation.play(work(simulation.stop)))
    simulation.world.true_us = lambda source: 50 + int(digest(source), 16) % 50
    shutil.copytree(ROOT / "showcase", "showcase")
    Path("mylib").mkdir()
    Path("tests").mkdir()
    for name in ("mylib/ops.py", "plain.py", "tests/plain.py"):
        Path(name).write_text(OPS)
    Path("mine.py").write_text(SEED.replace("native.cpp", "native.cuda"))
    Path("reply.txt").write_text('[{"idea": "Unroll.", "tags": ["loops"]}]')
    torch.save([(torch.randn(4, 8), torch.randn(8))], "calls.pt")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in ("mylib", "mylib.ops", "ours"):
        sys.modules.pop(name, None)


def follow(page):
    ran = 0
    for words in steps(page):
        if words[0] == "cd" and Path(words[1]).is_dir():
            os.chdir(words[1])
        elif words[0] == "echo":
            Path(words[-1]).write_text(words[1])
        elif words[0] == "evolve" and not ONLY_PARSED.search(" ".join(words)):
            if "ID" in words:
                words[words.index("ID")] = evolve.Campaign(words[2]).ask(1)[0].id
            assert not PROGRAM.main(words[1:], standalone_mode=False), words
            ran += 1
    return ran


def example(page, number, **names):
    exec(blocks(page, "python")[number], names)
    return names


def test_the_readme_can_be_followed(reader):
    example("README", 0)
    assert follow("README") == 6
    assert Path("runs/rms/best.py").exists() and Path("../fast.py").exists()


def test_a_kernel_of_ones_own_can_be_recorded_and_evolved(reader):
    Path("calls.pt").unlink()
    ops = importlib.import_module("mylib.ops")
    example("your-kernel", 0, run_my_model=lambda: ops.rms_norm(torch.randn(4, 8), torch.randn(8)))
    assert follow("your-kernel") == 3
    assert "def rms_norm(x, weight)" in Path("fast.py").read_text()


def test_an_agent_can_answer_by_commands_and_from_python(reader):
    Path("islands.yaml").write_text(blocks("agents", "yaml")[1])
    assert follow("agents") == 4
    assert evolve.Campaign("runs/softmax").status().replies == 1


def test_a_prompt_can_be_plugged_in_and_compared(reader):
    Path("prompts").mkdir()
    Path("prompts/mine.md").write_text(blocks("prompts", "jinja")[0])
    campaign = evolve.run(
        "softmax", config={"llm": {"main": DEAR}, **yaml.safe_load(blocks("prompts", "yaml")[0])}, evals=9
    )
    assert "beside a decoder" in campaign.attempt(campaign.log(mutator="mine")[0].id).prompt
    assert follow("prompts") == 3


def test_the_plug_ins_take_part_in_a_campaign(reader):
    gateway = (
        "import types\nour_gateway = types.SimpleNamespace(complete=lambda model, prompt: f'I am {model}.')\n"
    )
    Path("ours.py").write_text(gateway + blocks("plug-ins", "python")[0])
    Path("seed.py").write_text("BLOCK = 256\nclass ModelNew: ...")
    settings = yaml.safe_load(blocks("plug-ins", "yaml")[0]) | {"budget": {"replies": 5, "evals": 9}}
    campaign = evolve.run("softmax", config=settings, seed_kernels="seed.py")
    assert "BLOCK = 8192" in campaign.show(campaign.log(mutator="widen")[0].candidate)
    assert campaign.attempt(campaign.log(mutator="edit")[0].id).reply == "I am our-model."


@pytest.mark.parametrize(("page", "count"), [("search", 3), ("long-runs", 1), ("showcase", 2), ("scale", 2)])
def test_the_commands_of_the_other_pages_run(reader, page, count):
    shutil.copytree(ROOT / "tests/campaigns/format-1", "runs/softmax")
    Path("cluster.yaml").write_text(blocks("scale", "yaml")[0])
    assert follow(page) == count


def test_the_genealogy_prints_what_its_page_shows(reader, capsys):
    shutil.copytree("showcase/softmax", "runs/softmax")
    assert follow("genealogy") == 1
    example("genealogy", 0, evolve=evolve)
    printed = " ".join(capsys.readouterr().out.split())
    for line in blocks("genealogy", "console")[0].splitlines()[1:]:
        assert " ".join(line.split())[:60] in printed
