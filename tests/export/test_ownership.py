"""evolve replaces only what it wrote and nobody has changed."""

from pathlib import Path

import pytest
from support.stored import Stored
from support.toy import PROBLEM, SEED

from evolve import UsageError
from evolve.models import session
from evolve.models.manifest import Subject
from evolve.utils.ownership import is_replaceable, sealed

pytestmark = pytest.mark.quick

WRITERS = {
    "report.html": lambda campaign, path: campaign.report(path),
    "seed.py": lambda campaign, path: campaign.report(path),
    "results.tsv": lambda campaign, path: campaign.export(path, format="tsv"),
    "data.jsonl": lambda campaign, path: campaign.export(path, format="jsonl"),
    "fast.py": lambda campaign, path: campaign.export(path),
}


@pytest.mark.usefixtures("surveyed_here")
@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_replaced_only_while_it_is_as_evolve_wrote_it(tmp_path, name, monkeypatch):
    monkeypatch.setattr("evolve.export.module.carry", str)  # gathering an export's code takes seconds
    campaign, path = Stored(tmp_path / "run", PROBLEM), tmp_path / name
    seed = campaign.grow(SEED, 100)
    WRITERS[name](campaign, path)
    first = path.read_bytes()
    campaign.grow(f"{SEED}\nFASTER = True\n", 50, seed)
    WRITERS[name](campaign, path)
    assert path.read_bytes() != first
    for mine in (path.read_bytes() + b"# mine\n", b"mine\n"):
        path.write_bytes(mine)
        with pytest.raises(UsageError, match="is not overwritten"):
            WRITERS[name](campaign, path)
        assert path.read_bytes() == mine


def test_a_model_card_is_sealed_below_its_front_matter(tmp_path):
    (card := tmp_path / "README.md").write_text(text := sealed("---\ntags: []\n---\n# Kernel\n", ".md"))
    assert text.startswith("---\ntags: []\n---\n<!--") and is_replaceable(card)
    card.write_text(text.replace("[]", "[mine]"))
    assert not is_replaceable(card)


def test_a_trace_does_not_replace_a_users_file(tmp_path):
    (mine := tmp_path / "config.json").write_text("{}")
    with pytest.raises(UsageError, match="is not overwritten"):
        session.profile(Subject("example", "tiny"), "cpu", mine)


def test_an_edited_winner_stays_and_the_next_goes_beside_it(simulation):
    winner = simulation.run(evals=5).winner
    assert "unguarded" in winner.read_text().partition("\n")[0]
    winner.write_text(edited := f"{winner.read_text()}# mine\n")
    later = simulation.run(evals=60).winner
    assert (winner.read_text(), later.name) == (edited, "best_2.py")
    assert later.read_text().endswith(simulation.campaign.show())


def test_a_new_campaign_leaves_the_folders_files_alone(simulation):
    (mine := Path("campaign/.draft/notes.txt")).parent.mkdir(parents=True)
    mine.write_text("mine")
    simulation.run(evals=2)
    assert mine.read_text() == "mine"
