"""`evolve prompt`, on a simulated campaign."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from simulation import MODEL
from support.command import evolve, evolve_json, snapshot

from evolve import UsageError
from evolve.cli import tables
from evolve.config import MutatorSettings
from evolve.experiments import intervals
from evolve.experiments.comparison import ComparisonRequest, run_comparison
from evolve.experiments.preview import preview
from evolve.mutators import PromptRenderer

GOOD = '{% include "parts/parent.md" %}\n> Try <loops> or <occupancy>.'
BAD = '{% include "parts/parent.md" %}\n> Try <precision> or <instructions>.'


@pytest.fixture
def compare(simulation):
    simulation.run(evals=6)
    Path("good.md").write_text(GOOD)
    Path("bad.md").write_text(BAD)

    def compare(*names, spend=(("replies", 24),), **more):
        request = replace(ComparisonRequest(Path("campaign"), names, dict(spend)), **more)
        return simulation.play(run_comparison(request, simulation.stop, simulation.open))

    return compare


def test_a_copy_previews_as_its_original_until_it_is_changed_and_nothing_is_stored(simulation):
    simulation.run(replies=15)
    before = snapshot(simulation.campaign.folder)
    assert "prompts/edit.md" in evolve("prompt", "copy", "edit").stdout
    assert "exists" in evolve("prompt", "copy", "edit", status=2).stderr
    original = evolve_json("prompt", "preview", "campaign")
    assert evolve_json("prompt", "preview", "campaign", "prompts/edit.md") == original
    assert simulation.campaign.show() in original["prompt"]
    assert original["template"] in {entry.template for entry in simulation.campaign.log()}

    Path("prompts/edit.md").write_text("{{ parent.id }}: {{ idea.text }}")
    seed = simulation.campaign.lineage()[0].id
    shown = evolve(
        "prompt", "preview", "campaign", "prompts/edit.md", "--parent", seed[:6], "--idea", "Fuse."
    )
    assert shown.stdout == f"{seed}: Fuse.\n"
    assert snapshot(simulation.campaign.folder) == before


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("ideate", "JSON list"),
        ("crossover", "Another kernel"),
        ("repair", "went wrong"),
        ("translate", "no working kernel"),
        ("refine", "has been timed"),
    ],
)
def test_every_built_in_prompt_previews_with_the_notes_of_new_settings(simulation, prompt, expected):
    simulation.run(replies=20)
    Path("team.md").write_text("Mind {{ the }} gap.")
    Path("new.yaml").write_text("notes: team.md")
    text = preview(Path("campaign"), prompt, settings=Path("new.yaml")).text
    assert expected in text
    assert "Mind {{ the }} gap." in text


def test_a_better_prompt_is_told_from_a_worse_one_at_equal_spend_and_a_second_look_is_free(
    compare, simulation, capsys
):
    result = compare("bad.md", "good.md", spend={"usd": 0.1})
    assert (result.better["gain"], result.better["win_rate"]) == ("b", "b")
    assert result.better["valid_rate"] == result.better["usd_per_reply"] == "inconclusive"
    assert result.a.usd == pytest.approx(result.b.usd) == pytest.approx(0.099)
    assert 1 < result.gain_ratio.low < result.gain_ratio.value < result.gain_ratio.high
    calls = len(simulation.calls)
    assert compare("bad.md", "good.md", spend={"usd": 0.1}) == result
    assert len(simulation.calls) == calls
    tables.comparison(result)
    assert "good.md is better" in capsys.readouterr().out


def test_a_prompt_against_itself_is_inconclusive(compare):
    assert set(compare("edit", "edit").better.values()) == {"inconclusive"}


def test_settings_files_get_equal_dollars_and_not_equal_replies(compare):
    for name, price in (("cheap", 1), ("costly", 4)):
        model = {**MODEL, "price": {"input": price, "output": price}}
        Path(f"{name}.yaml").write_text(yaml.safe_dump({"llm": {"main": model}}))
    result = compare("cheap.yaml", "costly.yaml", spend={"usd": 0.08}, pairs=4)
    assert (result.a.replies, result.b.replies) == (66, 16)
    assert result.better["usd_per_reply"] == "a"


@pytest.mark.parametrize(
    ("names", "more", "message"),
    [
        (("edit", "good.md"), {"spend": {}}, "say what each side may spend"),
        (("edit", "good.md"), {"pairs": 2}, "at least 4 pairs"),
        (("edit", "none.md"), {}, "none.md does not exist"),
        (("edit", "agent.yaml"), {}, "two prompts, or two settings files"),
        (("agent.yaml", "agent.yaml"), {}, "a model that evolve can call"),
        (("agent.yaml", "loose.yaml"), {}, "would not compare"),
    ],
)
def test_a_comparison_that_cannot_be_fair_spends_nothing(compare, simulation, names, more, message):
    Path("agent.yaml").write_text("llm: {agent: {provider: external}}")
    Path("loose.yaml").write_text("fitness: {precision: half}")
    simulation.calls.clear()
    with pytest.raises(UsageError, match=message):
        compare(*names, **more)
    assert not simulation.calls


def test_intervals_match_published_tables():
    wilson = intervals.share(5, 20)
    assert (wilson.low, wilson.high) == pytest.approx((0.1119, 0.4687), abs=1e-4)
    assert intervals.mean([-1, 1, -1, 1]).high == pytest.approx(3.182 / 3**0.5, rel=1e-3)


@pytest.mark.parametrize(
    ("template", "hint"),
    [
        ("{{ idea.txt }}", "did you mean 'text'"),
        ("{{ mate.source }}", "only crossover has a mate"),
        ("int a[2][2] = {{1,2},{3,4}};", "{% raw %}"),
        ('{% include "parts/tsk.md" %}', "did you mean 'parts/task.md'"),
    ],
)
def test_a_mistake_in_a_template_comes_with_its_fix(template, hint):
    with pytest.raises(UsageError, match=re.escape(hint)):
        PromptRenderer({"mine.md": template}).check("edit", MutatorSettings(prompt="mine.md"))


def test_an_edited_template_that_is_not_loaded_yet_and_one_with_no_kernel_are_pointed_out(simulation, caplog):
    Path("mine.md").write_text("Make {parent.source} faster.")
    simulation.run({"llm": {"me": {"provider": "external"}}, "mutators": {"mine": {"prompt": "mine.md"}}})
    preview(simulation.campaign.folder, "mine")
    assert "never shows the kernel" in caplog.text and "differs" not in caplog.text
    Path("mine.md").write_text("Make {{ parent.source }} faster.")
    simulation.campaign.ask(1)
    assert "mine.md differs from the campaign's copy" in caplog.text
