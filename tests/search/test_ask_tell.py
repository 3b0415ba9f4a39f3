import json
import os
import shutil
from pathlib import Path

import pytest
from support.command import evolve, evolve_json
from support.toy import CLOCKED_SEED, PROBLEM, edit

import evolve as package
from evolve.fitness import drafts

SETTINGS = """\
llm:
  agent: {provider: external, model: an-agent}
mutators:
  ideate: {ideas: 2}
  edit: {weight: 2}
  mine: {prompt: mine.md}
  repair: {}
  refine: {}
  tune: {weight: 3}
islands: [{name: only}]
"""
FASTER = edit("SHORTCUT = 1", "SHORTCUT = 64")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A campaign after its first run. The files that it started from are gone."""
    inputs, folder = tmp_path_factory.mktemp("inputs"), tmp_path_factory.mktemp("campaign")
    files = {
        "problem.py": PROBLEM,
        "seed.py": CLOCKED_SEED.replace(
            "REPEATS = 4096", "REPEATS = 256"
        ),  # tuning gains nothing, and earns nothing
        "s.yaml": SETTINGS,
        "mine.md": "Mine {{ parent.source }}",
    }
    for name, text in files.items():
        (inputs / name).write_text(text)
    ending = evolve_json("run", inputs, "-c", inputs / "s.yaml", "-o", folder, "--device", "cpu")
    assert ending["stopped"] == "only unanswered prompts are left"
    shutil.rmtree(inputs)
    return folder


@pytest.fixture
def campaign(original, workspace, monkeypatch):
    monkeypatch.setattr(drafts, "build", lambda *_: None)  # that takes seconds; the commands still build
    return package.Campaign(shutil.copytree(original, workspace / "copy"))


def asked_by(campaign, mutator):
    return next(question for question in campaign.ask(8) if question.mutator == mutator)


def test_tune_gets_its_share_and_no_more(campaign):
    assert [entry.mutator for entry in campaign.log()] == ["seed", "tune", "tune", "tune"]


def test_ask_and_tell_work_on_a_copy_without_torch(campaign):
    Path("blocked").mkdir()
    Path("blocked/torch.py").write_text("raise SystemExit('torch was imported')")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(["blocked", os.environ.get("PYTHONPATH", "")])}
    questions = evolve_json("ask", "copy", "-n", 3, env=env)
    assert [question["mutator"] for question in questions] == ["edit", "ideate", "mine"]
    assert evolve_json("ask", "copy", "-n", 3, env=env) == questions
    assert questions[2]["prompt"] == f"Mine {campaign.show(questions[2]['parent'])}"

    receipt = evolve_json("tell", "copy", questions[0]["id"], "-", input=FASTER, env=env)
    assert receipt["outcome"] == "pending"
    assert "SHORTCUT = 64" in evolve("show", "copy", receipt["candidate"], env=env).stdout
    useless = evolve_json("tell", "copy", questions[2]["id"], "-", input="No.", env=env, status=1)
    assert (useless["outcome"], useless["candidate"]) == ("unusable", None)


def test_a_prompt_that_shows_no_idea_is_not_credited_with_one(campaign):
    question = asked_by(campaign, "mine")
    told = campaign.tell(question.id, FASTER)
    assert campaign.lineage(told.candidate)[-1].idea == "The prompt of the mutator mine."


def test_told_ideas_are_asked_about_at_once(campaign):
    _, question = campaign.ask(2)
    ideas = [{"idea": f"Idea number {number}.", "tags": ["loops"]} for number in range(3)]
    assert len(campaign.tell(question.id, json.dumps(ideas)).ideas) == 2
    assert campaign.attempt(campaign.ask(2)[-1].id).idea == "The prompt of the mutator mine."
    assert "> Idea number 0." in campaign.ask(3)[-1].prompt


def test_the_next_run_judges_what_was_told_under_the_settings_it_began_with(campaign):
    told = campaign.tell(asked_by(campaign, "edit").id, FASTER)
    Path("islands.yaml").write_text("mutators: {tune: {}}")
    package.run("toy", campaign.folder)
    step = next(step for step in campaign.lineage() if step.id == told.candidate)
    assert (step.mutator, step.model) == ("edit", "an-agent")
    tunes = [entry for entry in campaign.log() if entry.mutator == "tune"]
    assert len(tunes) == 4  # three to begin with, and the answer earned one more


def test_told_kernels_are_judged_before_the_tuning_that_they_earned(campaign):
    told = campaign.tell(asked_by(campaign, "edit").id, FASTER)
    package.run("toy", campaign.folder)
    latest = campaign.log()[-1]
    assert latest.mutator == "tune"
    assert told.candidate in [step.id for step in campaign.lineage(latest.candidate)]


def test_a_failed_edit_goes_to_repair_with_the_nearest_match(campaign):
    [question] = campaign.ask(1)
    campaign.tell(question.id, edit("SHORTCUT = 2", "SHORTCUT = 3"))
    assert "The nearest is at line 6:\nSHORTCUT = 1" in asked_by(campaign, "repair").prompt


@pytest.mark.parametrize("change", [("SHORTCUT = 1", "SHORTCUT=(1)  # faster"), ("}", "\n}  // faster")])
def test_a_change_of_comments_is_a_duplicate(campaign, change):
    receipt = campaign.tell(asked_by(campaign, "edit").id, edit(*change))
    assert (receipt.outcome, receipt.candidate) == ("duplicate", None)


def test_a_second_reply_and_an_unknown_id_are_refused_and_lose_nothing(campaign):
    question = asked_by(campaign, "edit")
    campaign.tell(question.id, FASTER)
    before = campaign.log()
    with pytest.raises(package.UsageError, match="already has a reply"):
        campaign.tell(question.id, "Again.")
    with pytest.raises(package.UsageError, match="no prompt 'nonsense'"):
        campaign.tell("nonsense", FASTER)
    assert campaign.log() == before


def test_a_folder_of_another_problem_is_refused_untouched(campaign):
    before = (campaign.folder / "campaign.db").read_bytes()
    assert "holds a campaign for the problem" in evolve("run", "softmax", "-o", "copy", status=2).stderr
    assert "runs on cpu" in evolve("run", "toy", "-o", "copy", "--device", "cuda", status=2).stderr
    assert (campaign.folder / "campaign.db").read_bytes() == before


def test_a_reply_is_judged_in_one_call_and_its_timing_comes_back_to_its_conversation(campaign):
    question = asked_by(campaign, "edit")
    reply = FASTER + json.dumps({"idea": "Skip passes.", "tags": ["Loops"], "note": "Try 128 next."})
    tokens = ["--input-tokens", 900, "--output-tokens", 70]
    receipt = evolve_json("tell", "copy", question.id, "-", "--judge", *tokens, input=reply)
    assert (receipt["outcome"], receipt["verdict"]["confirmed"]) == ("improved", True)
    assert "SHORTCUT = 64" in Path("copy/best.py").read_text()
    assert campaign.status().tokens == 970
    assert (campaign.lineage()[-1].idea, campaign.lineage()[-1].tags) == ("Skip passes.", ("loops",))

    turn = next(later for later in campaign.ask(9) if later.mutator == "refine")
    assert turn.continues == question.id
    assert (
        turn.prompt.startswith(question.prompt)
        and reply in turn.prompt
        and turn.prompt.endswith(turn.message)
    )
    assert "# The problem" not in turn.message
    assert "What bounds it:" in turn.message and "Try 128 next." in turn.message
    declined = campaign.tell(turn.id, '{"note": "It is as fast as it gets."}')
    assert (declined.outcome, declined.next) == ("skipped", None)


def test_an_agents_own_kernel_gets_its_verdict_in_one_call(campaign):
    Path("mine.py").write_text(campaign.show().replace("2 * x[i]", "3 * x[i]"))
    printed = evolve("add", "copy", "mine.py", "--judge", "--output-tokens", 5, status=1).stdout
    assert "rejected at smoke" in printed
    assert campaign.status().tokens == 5


def test_a_skipped_prompt_costs_nothing_and_makes_way_for_another(campaign):
    [question] = campaign.ask(1)
    assert evolve_json("skip", "copy", question.id, "--reason", "It does that.")["outcome"] == "skipped"
    [other] = campaign.ask(1)
    assert other.id != question.id and campaign.status().replies == 0
    with pytest.raises(package.UsageError, match="was skipped"):
        campaign.tell(question.id, FASTER)


def test_a_count_of_tokens_below_zero_is_refused_and_the_prompt_stays_open(campaign):
    [question] = campaign.ask(1)
    with pytest.raises(package.UsageError, match="cannot be -1"):
        campaign.tell(question.id, FASTER, input_tokens=-1)
    assert campaign.ask(1) == [question]


def test_the_skill_is_installed_and_an_edited_one_is_kept(workspace):
    files = [Path(name) for name in evolve_json("skill")]
    assert [str(path.parents[1]) for path in files] == [".claude/skills", ".agents/skills"]
    assert files[0].read_text().startswith("---\nname: evolve\ndescription: ")
    files[0].write_text("Mine.")
    assert "was edited" in evolve("skill", status=2).stderr
    assert files[0].read_text() == "Mine."


def test_a_compile_error_comes_back_from_tell_and_an_empty_file_leaves_the_prompt_open(campaign):
    [question] = campaign.ask(1)
    assert "still open" in evolve("tell", "copy", question.id, "-", input=" \n", status=2).stderr
    printed = evolve("tell", "copy", question.id, "-", input=edit("}", "} oops"), status=1).stdout
    [turn] = campaign.ask(1)
    assert f"answer with: evolve tell copy {turn.id} FILE" in printed and "oops" in printed
    assert (turn.continues, question.message) == (question.id, None)
    with pytest.raises(package.UsageError, match=f"goes on at {turn.id}"):
        campaign.tell(question.id, FASTER)
