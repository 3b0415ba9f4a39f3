"""Real campaigns, at least one for each format. Any replies and ideas in them are model-written."""

import json
import runpy
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from support.command import evolve, snapshot

from evolve import Campaign, apply
from evolve.cli.commands import app
from evolve.core.source import fingerprint
from evolve.problems.library import SHIPPED
from evolve.problems.samples import decode_samples
from evolve.store.database import FORMAT_VERSION

pytestmark = pytest.mark.quick

STORED = Path(__file__).parents[1] / "campaigns"


def copy_of(version, folder):
    return Campaign(shutil.copytree(STORED / f"format-{version}", folder))


def version_of(campaign):
    with closing(sqlite3.connect(campaign.folder / "campaign.db")) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


@pytest.mark.parametrize(
    ("version", "counts", "best", "hardware"),
    [
        (1, (35, 10, 33, 2, 0), ("a8312597fc13", 26.6), "NVIDIA H100"),
        (2, (40, 12, 40, 2, 1), ("df0fca0f76ed", 13.1), "NVIDIA H200"),
    ],
)
def test_each_format_opens_whole_and_is_upgraded_only_by_a_write(tmp_path, version, counts, best, hardware):
    campaign = copy_of(version, tmp_path / "copy")
    status, log = campaign.status(), campaign.log()
    assert (status.attempts, status.replies, status.evaluations, status.migrations, status.restarts) == counts
    assert (status.best.id, round(status.best.time_us, 1)) == best
    assert [step.mutator for step in campaign.lineage()] == ["seed", "tune", "edit"]
    assert [score.name for score in campaign.ideas().models] == ["claude"]
    # Ids are hashes of the code, so duplicates are found only while the hash stays the same.
    candidates = [entry.candidate for entry in log if entry.candidate]
    assert [fingerprint(campaign.show(candidate)) for candidate in candidates] == candidates
    assert version_of(campaign) == version
    assert hardware in campaign.ask(1)[0].prompt
    assert version_of(campaign) == FORMAT_VERSION
    assert campaign.log()[: len(log)] == log


def test_a_campaign_keeps_its_ablations_and_instructions_and_shows_them_with_no_gpu(tmp_path):
    campaign = copy_of(3, tmp_path / "copy")
    assert (version_of(campaign), campaign.status().best.id) == (3, "7f96a192cd30")
    assert [ablation.worth and round(ablation.worth, 2) for ablation in campaign.ablate()] == [None, 1.6]
    explanation = campaign.explain()
    assert explanation.winner.instructions["tensor cores"] == 48
    assert [claim.tag for claim in explanation.claims if claim.borne_out is False] == ["fusion"]


def test_a_campaign_keeps_its_recorded_calls_assumptions_and_unlisted_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr("evolve.store.history.RULES", 2)  # those that it was judged under
    campaign = copy_of(4, tmp_path / "copy")
    status = campaign.status()
    assert (version_of(campaign), status.recorded_calls, status.best.caveat) == (4, 2, None)
    assert status.best.assumptions[0].startswith("input[1] holds indices")
    assert status.best.unlisted_timings and status.best.speedup_over_seed > 1.2
    assert len(decode_samples((campaign.folder / "samples.pt").read_bytes()).calls) == 2


def test_a_campaign_keeps_what_it_inherited_and_its_notes(tmp_path):
    campaign = copy_of(2, tmp_path / "copy")
    assert {score.name: score.trials for score in campaign.ideas().tags}["instructions"] == 3
    assert "the weights never change after loading" in campaign.ask(1)[0].prompt


def test_a_campaign_keeps_its_shapes_ranges_and_dispatchers(tmp_path):
    campaign = copy_of("2-shapes", tmp_path / "copy")
    status = campaign.status()
    assert (status.best.id, round(status.best.speedup_over_seed, 2)) == ("a976c6ef457c", 2.86)
    assert [round(shape.seed_us) for shape in status.shapes] == [89, 231, 649]
    assert (status.ranges["q_dim2"].high, status.best.probes) == (512, 57)
    step = campaign.lineage()[-1]
    assert step.beside_us / step.time_us == pytest.approx(step.gain) == status.best.speedup_over_seed
    assert sum(entry.mutator == "dispatch" for entry in campaign.log()) == 6
    prompt = campaign.ask(1)[0].prompt
    for expected in (
        "every `q_dim2` from 1 to 512",
        "input[0] and input[1] in place",
        "At q_dim2=157 it takes",
    ):
        assert expected in prompt


@pytest.mark.parametrize("way", ["resumed", "replayed", "started from"])
def test_a_campaign_goes_on_though_the_library_has_changed_its_problem(simulation, way):
    old = copy_of(1, "campaign" if way == "resumed" else "old")
    winner = old.show()
    simulation.world.true_us = lambda source: 10 if source == winner else 100
    llm = {"tape": {"provider": "replay", "campaign": "old"}} if way == "replayed" else {}
    start_from = old.folder if way == "started from" else None
    history = simulation.run({"llm": llm}, start_from=start_from, evals=45).history
    assert simulation.campaign.show() == winner
    assert ("bfloat16" in history.problem.source) == (way == "started from")


def test_a_models_folder_opens_with_the_kernels_that_were_kept(tmp_path):
    folder = shutil.copytree(STORED.parents[1] / "showcase/llama", tmp_path / "llama")
    model = runpy.run_path(str(SHIPPED / "models/llama.py"))["Model"](width=48, hidden=8, vocabulary=8)
    with apply(model, folder) as applied:
        assert list(applied.calls) == ["rmsnorm", "rotary_embedding", "fused_mlp"]


@pytest.mark.parametrize(
    ("stored", "form"),
    [({}, "opaque"), ({"traced_by": torch.__version__}, "traced"), ({"traced_by": "1.0"}, None)],
    ids=["from before tracing", "traced", "traced by another PyTorch"],
)
def test_a_kernel_enters_a_compiled_graph_only_as_it_was_verified(tmp_path, caplog, stored, form):
    folder = shutil.copytree(STORED.parents[1] / "showcase/llama", tmp_path / "llama")
    verified = json.loads((folder / "verified.json").read_text())
    verified["kernels"] = [{"problem": "rmsnorm", "candidate": "30541fa26af8", "predicted": 1.2, **stored}]
    (folder / "verified.json").write_text(json.dumps(verified))
    model = runpy.run_path(str(SHIPPED / "models/llama.py"))["Model"](width=48, hidden=8, vocabulary=8)
    with apply(model, folder) as applied:
        assert [kernel.in_graphs for kernel in applied._patch.kernels] == [form]
    assert ("stays out of torch.compile" in caplog.text) == (form is None)


@pytest.mark.parametrize(
    "command",
    [
        "run softmax -o",
        "status",
        "lineage",
        "log",
        "ask",
        "add --idea Unroll.",
        "report",
        "ablate",
        "export -o a.py",
    ],
)
def test_a_campaign_from_a_newer_release_is_refused_and_left_untouched(tmp_path, command):
    campaign = copy_of(3, tmp_path / "copy")
    with closing(sqlite3.connect(campaign.folder / "campaign.db")) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    before = snapshot(tmp_path)
    done = evolve(*command.split(), "copy", cwd=tmp_path, status=2)
    assert f"has format {FORMAT_VERSION + 1}, newer than {FORMAT_VERSION}; upgrade evolve" in done.stderr
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("version", [1, 2, "2-shapes", 3, 4])
def test_each_format_can_be_read_on_the_command_line(tmp_path, version, capsys):
    campaign = copy_of(version, tmp_path / "copy")
    for name, *more in (["status"], ["lineage"], ["log"], ["log", "best"], ["diff"], ["ideas"], ["report"]):
        assert not app([name, str(campaign.folder), *more], standalone_mode=False)
        assert capsys.readouterr().out
