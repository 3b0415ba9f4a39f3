"""Settings files are read as people write them, and a mistake is named with its line."""

import re

import pytest

from evolve import UsageError
from evolve.config import IslandSettings, Settings, read_settings, validate
from evolve.problems.library import SHIPPED

pytestmark = pytest.mark.quick


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, encoding="utf-8"):
        (tmp_path / "islands.yaml").write_bytes(text.encode(encoding))
        return read_settings(tmp_path / "islands.yaml")

    return write_and_read


def test_the_shipped_file_states_the_defaults():
    assert read_settings(SHIPPED / "islands.yaml").model_dump() == Settings().model_dump()


@pytest.mark.parametrize("text", ["", "# only a comment\n", "budget:\nllm:\n"])
def test_every_key_is_optional(read, text):
    assert read(text).model_dump() == Settings().model_dump()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_are_read_as_people_save_them(read, encoding):
    settings = read(
        "budget:\xa0{evals: 1e3, minutes: 8h}\r\nfitness: {precision: TF32, timeout: 2m}\r\n", encoding
    )
    assert (settings.budget.evals, settings.budget.minutes) == (1000, 480)
    assert (settings.fitness.precision, settings.fitness.timeout) == ("tf32", 120)


def test_given_mutators_replace_the_defaults_and_islands_may_have_their_own(read):
    settings = read("mutators:\n  edit:\n  tune: {weight: 0}\nislands: [{}, {mutators: {tune: {}}}]")
    assert [list(settings.mutators_of(island)) for island in settings.islands] == [["edit"], ["tune"]]
    assert [island.name for island in settings.islands] == ["island1", "island2"]


def test_settings_survive_being_stored(read):
    settings = read(
        "llm: {a: {provider: external}}\nmutators: {repair: {tries: 5}, edit: }\nislands: [{size: 3}]"
    )
    assert validate(settings.model_dump(mode="json", exclude_unset=True), "") == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "islands:\n  - name: a\n    sise: 3",
            "line 3: islands.0.sise: unknown setting; did you mean 'size'?",
        ),
        ("migration:\n  every: often", "line 2: migration.every: should be a valid integer"),
        ("budget: {evals: yes}", "expected a number"),
        ("budget: {usd: .nan}", "finite"),
        ("islands: 3", "expected a list"),
        ("islands: []", "at least one island"),
        ("- seed", "expected keys with values"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is set twice"),
        ("budget:\n\tevals: 3", "line 2: not valid YAML: indent with spaces"),
        ("mutators: {edti: {}}", "did you mean 'edit'?"),
        ("mutators: {edit: {tries: 2}}", "'tries' is a setting of repair alone"),
        ("mutators: {ideate: {}}", "needs a mutator that changes a kernel"),
        ("islands: [{name: a}, {name: a}]", "two islands are named 'a'"),
        ("llm: {local: {}}\nislands: [{llm: locl}]", "did you mean 'local'?"),
        (
            "llm: {a: {provider: claude}}",
            "should be gemini, openai, anthropic, command, external, replay, or",
        ),
        ("llm: {a: {provider: command}}", "needs a command"),
        ("llm: {a: {provider: anthropic, model: m, temperature: 1}}", "temperature: has no effect"),
        ("llm: {a: {provider: external}, b: {}}\nislands: [{llm: [a, b]}]", "cannot share an island"),
        ("islands:\n- strategy: CLIMB\n  restart: 5", "line 3: islands.0.restart: has no effect"),
        ("mutators: {mine: {python: mine.py}}", "the form module:name"),
        ("mutators: {edit: {python: 'mine:edit'}}", "a name of its own"),
        ("llm: {a: {provider: openai}}", "needs a model"),
        ("llm: {a: {provider: external, temperature: 1}}", "temperature: has no effect"),
        ("llm: {a: {base_url: 'localhost:1'}}", "must start with http"),
        ("llm: {a: {api_key_env: sk-secret}}", "not the key itself"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(text)


def test_an_islands_tags_are_spelt_as_an_ideas_are():
    assert IslandSettings(tags=["split_k", "Memory Access"]).tags == ("split-k", "memory-access")
