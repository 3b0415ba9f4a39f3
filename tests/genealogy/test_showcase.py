"""The showcase's campaigns are real ones. Their replies and ideas are model-written."""

import shutil
from pathlib import Path

import pytest

from evolve import Campaign
from evolve.problems import library
from evolve.store import History, Store

pytestmark = pytest.mark.quick

SHOWCASE = Path(__file__).parents[2] / "showcase"
MENDED_SEEDS = ("conv2d_relu_maxpool", "cross_entropy")


@pytest.mark.parametrize("file", sorted(SHOWCASE.rglob("campaign.db")), ids=lambda file: file.parent.name)
def test_only_a_winner_that_passes_the_current_rules_has_a_file(tmp_path, file):
    campaign = Campaign(shutil.copytree(file.parent, tmp_path / "copy"))
    history, winner = History.found_in(campaign.folder), file.with_name("best.py")
    verdict = history.current_verdict(history.best().id)
    assert verdict, "RULES has risen, so run benchmarks/showcase_recheck.py on a GPU"
    assert winner.exists() == verdict.ok
    assert not winner.exists() or winner.read_text() == campaign.show()


@pytest.mark.parametrize("name", [name for name in library.problems() if (SHOWCASE / name).exists()])
def test_each_winner_came_from_a_seed_by_replies_and_tuning_and_does_its_own_work(tmp_path, name):
    campaign = Campaign(shutil.copytree(SHOWCASE / name, tmp_path / name))
    assert "torch.compile" not in campaign.show()
    seed, *steps = campaign.lineage()
    seeds = [path.read_text() for path in library.seeds_beside(library.locate(name))]
    assert (campaign.show(seed.id) in seeds) == (name not in MENDED_SEEDS)
    assert all(step.model or step.mutator == "tune" for step in steps)
    with Store.open(campaign.folder) as store:
        history = History.of(store)
    assert history.problem == library.read_problem(library.locate(name))
    assert history.bench.precision == "strict"
    assert history.verdict(history.best().id).own_share >= 0.9


def test_a_campaign_replays_though_some_of_its_prompts_have_no_reply(simulation):
    recorded = Campaign(shutil.copytree(SHOWCASE / "conv2d", "recorded"))
    assert "waiting" in recorded.status().outcomes
    simulation.world.true_us = lambda source: 10 if source == recorded.show() else 100
    simulation.run({"llm": {"tape": {"provider": "replay", "campaign": "recorded"}}}, problem="conv2d")
    assert simulation.campaign.show() == recorded.show()
    assert simulation.campaign.status().replies == recorded.status().replies


def test_the_long_campaign_credits_a_crossover_whose_kernel_was_first_a_draft(tmp_path):
    campaign = Campaign(shutil.copytree(SHOWCASE / "state_space", tmp_path / "copy"))
    step = campaign.lineage("784f25e6a03c")[-1]
    assert (step.mutator, len(step.parents)) == ("crossover", 2)
    assert campaign.attempt(step.id).mutator == "refine"


def test_the_showcase_stays_small():
    assert sum(path.stat().st_size for path in SHOWCASE.rglob("*")) < 10_000_000
