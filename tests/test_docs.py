"""The manual's links, settings, commands and examples, as they stand in its pages.

Commands run in this process. A campaign's judge and LLM are simulated, and a run is cut to nine evaluations.
"""

import importlib
import inspect
import os
import re
import shlex
import shutil
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import torch
import typer
import yaml
from simulation import MODEL
from support.toy import SEED

import evolve
from evolve import config, fitness, native
from evolve.cli.commands import app
from evolve.config.values import Section
from evolve.core.roles import BUILT_IN_MUTATORS
from evolve.core.source import digest
from evolve.experiments import comparison
from evolve.models.applying import Applied

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PROGRAM = typer.main.get_command(app)
# A synopsis, or what needs a download or a real model; tests/models runs those.
ONLY_PARSED = re.compile(r"\b(PROBLEM|DIR|NAME|optimize|kernelbench)\b")
EXPENSIVE = {**MODEL, "price": {"input": 100, "output": 100}}
OPS = """
import torch

def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def commands(script):
    """Return the words of each line that runs evolve, cd or echo."""
    text = re.sub(r"\\?\n  ", " ", script).replace(" && ", "\n")
    lines = re.findall(r"^(?:\$ )?((?:evolve|cd|echo) .*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def steps(page):
    return commands("".join(blocks(page, "(?:sh|console)")))


def sections(page):
    """Return the text under each second-level heading, by that heading."""
    _, *parts = re.split(r"^## (.*)", PAGES[page].read_text(), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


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
    for words in [*(step for step in steps(page) if step[0] == "evolve"), *map(str.split, inline)]:
        command = PROGRAM
        for word in words[1:]:
            command = command.commands[word] if hasattr(command, "commands") else command
        flags = set(re.findall(r"(?:^| |\[)(--?[a-z][\w-]*)", " ".join(words)))
        known = {flag for option in command.params for flag in option.opts + option.secondary_opts}
        assert flags <= known, words


def section_within(annotation):
    """Return the class of settings that a field holds, also within a list, a dict or a union."""
    if inspect.isclass(annotation) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_within, get_args(annotation))), None)


def keys_of(section):
    """Return a section's keys, with nested ones as `price.input`. An island's mutators are one key."""
    keys = set()
    for name, field in section.model_fields.items():
        nested = name != "mutators" and section_within(field.annotation)
        keys |= {f"{name}.{key}" for key in keys_of(nested)} if nested else {name}
    return keys


def names_in_table(text, title):
    """Return the names in the first column of the table whose first column has this title."""
    table = re.search(rf"^\| {title} \|.*?(?=^$|\Z)", text, re.MULTILINE | re.DOTALL)[0]
    return {name for row in table.splitlines() for name in re.findall(r"`(.*?)`", row.split("|")[1])}


def test_the_settings_page_has_a_row_for_every_setting_and_no_other():
    expected = {"Top level": set()}
    for name, field in config.Settings.model_fields.items():
        if section := section_within(field.annotation):
            expected[name] = keys_of(section)
        else:
            expected["Top level"].add(name)
    page = sections("settings")
    assert {heading: names_in_table(text, "Key") for heading, text in page.items()} == expected
    assert names_in_table(page["mutators"], "Mutator") == set(BUILT_IN_MUTATORS)


def signature(name, function):
    """Return a call as the reference writes it: with its defaults, and without types or `self`."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("'", '"')


def test_the_python_reference_has_every_public_name_with_its_parameters():
    def public(cls):
        return {name: member for name, member in vars(cls).items() if not name.startswith("_")}

    members = {name: {name: getattr(evolve, name)} for name in evolve.__all__}
    members["Campaign"] |= public(evolve.Campaign)
    members["apply"] |= public(Applied)
    members["record"] |= public(evolve.record(print))
    members["native"] = {name: getattr(native, name) for name in native.__all__}
    page = sections("python")
    assert page.keys() == {f"`evolve.{owner}`" for owner in members}
    for owner, named in members.items():
        text = " ".join(f"`{owner}` {page[f'`evolve.{owner}`']}".split())
        for name, member in named.items():
            is_call = inspect.isroutine(member) or member is evolve.Campaign
            assert (signature(name, member) if is_call else f"`{name}`") in text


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
    Path("reply.txt").write_text(f"```python\n{simulation.world.seed_kernel}```")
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


def test_the_tutorial_can_be_followed(reader, simulation, capsys):
    """A block is a file if the sentence before it ends with the file's name."""
    simulation.bench = replace(simulation.bench, device="cpu")
    simulation.world.true_us = lambda source: 100 - 50 * ("fast_exp" in source) - 20 * ("inverse" in source)
    pattern = r"(?:`(\S+)`:\n\n)?^```\w+\n(.*?)^```"
    printed = ""
    shutil.copytree(ROOT / "kernels", "kernels")
    Path("tutorial").mkdir()
    os.chdir("tutorial")
    for name, block in re.findall(pattern, PAGES["tutorial"].read_text(), re.MULTILINE | re.DOTALL):
        if name:
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(block)
        for words in commands(block):
            if words[0] != "evolve" or words[1] == "doctor":
                continue
            if words[1] == "tell":
                words[3] = re.search(r"answer with: evolve tell \S+ (\w+)", printed)[1]
            assert not PROGRAM.main(words[1:], standalone_mode=False), words
            printed = capsys.readouterr().out
    campaign = evolve.Campaign("runs/softmax")
    first, second = (step for step in campaign.lineage() if step.mutator == "edit")
    assert "polynomial" in first.idea and "reciprocal" in second.idea
    assert "build on ARM" in campaign.attempt(second.id).prompt
    assert Path("runs/softmax/report.html").exists() and "fast_exp" in Path("fast.py").read_text()


def test_the_python_examples_run(reader):
    example("python", 0)
    example("python", 1, evolve=evolve)
    assert Path("fast.py").exists()
    shutil.rmtree("runs")
    reply = Path("reply.txt").read_text()
    campaign = example("python", 2, evolve=evolve, my_model=lambda prompt: reply)["campaign"]
    assert campaign.status().replies == 4


def test_a_kernel_of_ones_own_can_be_recorded_and_evolved(reader):
    Path("calls.pt").unlink()
    ops = importlib.import_module("mylib.ops")
    example("your-kernel", 0, run_my_model=lambda: ops.rms_norm(torch.randn(4, 8), torch.randn(8)))
    assert follow("your-kernel") == 3
    assert "def rms_norm(x, weight)" in Path("fast.py").read_text()


def test_an_agent_can_answer_by_commands(reader):
    Path("islands.yaml").write_text(blocks("agents", "yaml")[0])
    assert follow("agents") == 5
    assert evolve.Campaign("runs/softmax").status().replies == 1


def test_a_prompt_can_be_plugged_in_and_compared(reader):
    Path("prompts").mkdir()
    Path("prompts/mine.md").write_text(blocks("prompts", "jinja")[0])
    campaign = evolve.run(
        "softmax",
        config={"llm": {"main": EXPENSIVE}, **yaml.safe_load(blocks("prompts", "yaml")[0])},
        evals=9,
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


@pytest.mark.parametrize(("page", "count"), [("search", 3), ("long-runs", 1), ("showcase", 3), ("scale", 2)])
def test_the_commands_of_the_other_pages_run(reader, page, count):
    shutil.copytree(ROOT / "tests/campaigns/format-1", "runs/softmax")
    Path("cluster.yaml").write_text(blocks("scale", "yaml")[0])
    assert follow(page) == count


def test_the_genealogy_prints_what_its_page_shows(reader, capsys):
    assert follow("genealogy") == 1
    printed = " ".join(capsys.readouterr().out.split())
    for line in blocks("genealogy", "console")[0].splitlines()[1:]:
        assert " ".join(line.split())[:60] in printed
