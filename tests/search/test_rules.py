"""What becomes of kernels that met only earlier rules of the judge, or whose time stayed unsettled."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.judging import kernel, problem
from support.stored import Stored

from evolve import Campaign, UsageError
from evolve.core.records import RULES, Range, UnlistedShape
from evolve.experiments.preview import preview

FORMAT_3 = Path(__file__).parents[1] / "campaigns" / "format-3"
RELU = problem("return x.relu()", "torch.randn(64)")
THIS_CPU = {"vector instructions": torch.backends.cpu.get_cpu_capability()}


@pytest.mark.usefixtures("surveyed_here")
def test_an_export_judges_a_kernel_of_earlier_rules_first_and_refuses_one_that_fails(tmp_path):
    campaign = Stored(tmp_path / "run", RELU, facts=THIS_CPU)
    seed = campaign.grow(kernel("return x.clamp(min=0)"), 100, rules=1)
    campaign.grow(kernel("return x.where(x > 0, 0)"), 50, seed, rules=1)
    assert "only earlier rules" in campaign.status().best.caveat
    with pytest.raises(UsageError, match="fails the judge's current rules: values: a few NaN"):
        campaign.export(tmp_path / "fast.py")
    assert not (tmp_path / "fast.py").exists()
    assert "fails the judge's current rules" in campaign.status().best.caveat
    campaign.export(tmp_path / "fast.py", seed)
    assert f"version {RULES} of the judge's rules" in (tmp_path / "fast.py").read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_an_export_that_cannot_be_judged_here_is_refused(tmp_path):
    with pytest.raises(UsageError, match="must be judged before it is exported"):
        Campaign(shutil.copytree(FORMAT_3, tmp_path / "run")).export(tmp_path / "fast.py")


def test_a_resume_judges_the_elites_again_and_the_winner_keeps_its_story(simulation):
    current, true_us = simulation.bench, simulation.world.true_us
    simulation.bench = replace(current, key="earlier", rules=1)
    simulation.run(evals=60)
    campaign = simulation.campaign
    log, deposed = campaign.log(), campaign.status().best.id
    wrong = campaign.show()
    simulation.bench = current
    simulation.world.true_us = lambda source: None if source == wrong else true_us(source)
    simulation.run(evals=60)
    assert campaign.status().best.id != deposed
    assert campaign.status().best.speedup_over_seed > 1.1
    assert (campaign.folder / "best.py").read_text().endswith(campaign.show())
    assert campaign.attempt(deposed).outcome == "rejected"
    assert [bool(entry.time_us) for entry in campaign.log() if entry.candidate != deposed][
        : len(log) - 1
    ] == [bool(entry.time_us) for entry in log if entry.candidate != deposed]
    steps = [step for step in campaign.lineage()[1:] if not step.rejection]
    assert all(step.time_us and step.gain for step in steps)
    assert "it was timed under earlier rules" in [entry.caveat for entry in campaign.log()]


def test_an_unsettled_time_is_shown_as_such_and_measured_again(simulation):
    evaluate = simulation.evaluate

    async def unsettle(source, incumbent=None, seed=None):
        verdict = await evaluate(source, incumbent, seed)
        if not (incumbent and verdict.confirmed):
            return verdict
        return replace(verdict, confirmed=False, time_us=3 * verdict.time_us, unsettled_us=verdict.time_us)

    simulation.evaluate = unsettle
    simulation.run(evals=30)
    campaign = simulation.campaign
    unsettled = [entry for entry in campaign.log() if entry.caveat]
    assert unsettled and all("its time is unsettled" in entry.caveat for entry in unsettled)
    step = campaign.lineage(unsettled[0].candidate)[-1]
    assert (step.gain, step.caveat) == (None, unsettled[0].caveat)
    prompt = preview(campaign.folder, "edit", parent=step.id).text
    assert "its time is unsettled" in prompt and "times PyTorch's speed" not in prompt
    simulation.evaluate = evaluate
    simulation.run(evals=30)
    assert campaign.status().best.id in [entry.candidate for entry in unsettled]


def test_with_ranges_no_prompt_or_idea_allows_a_slow_general_path(simulation):
    ranged = {
        "ranges": {"rows": Range(1, 4096, 1)},
        "unlisted": (UnlistedShape("rows=512..1023", 0.25, 9.0),),
    }
    simulation.bench = replace(simulation.bench, **ranged)
    simulation.run({"mutators": {"edit": {}}, "islands": [{"name": "only"}]}, evals=40)
    prompts = [prompt for *_, prompt in simulation.calls]
    assert all("must be fast throughout" in prompt and "general path" not in prompt for prompt in prompts)
    assert any("mask only the last one" in prompt for prompt in prompts)
