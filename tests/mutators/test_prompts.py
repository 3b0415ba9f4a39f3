import re
from types import SimpleNamespace

import pytest

from evolve import UsageError
from evolve.config import MutatorSettings
from evolve.core.records import Idea
from evolve.core.roles import BUILT_IN_MUTATORS, BuiltInMutator, Role
from evolve.mutators import PromptRenderer, create_mutator
from evolve.mutators.llm import prompting

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% if false %}{{ idae }}{% endif %}", "unknown variable 'idae'; did you mean 'idea'?"),
        ("One\n{{ parent.code }}", "mine.md, line 2: KernelSummary has no attribute 'code'"),
        ("{{ mate.source }}", "has no attribute 'source'"),
        ("\n\n{% if %}", "mine.md, line 3"),
        ('{% include "other.md" %}', "'other.md', which is not a built-in part"),
        ("{{ parent.__class__.__init__ }}", "unsafe"),
    ],
)
def test_a_mistake_in_a_template_is_found_before_the_campaign(template, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        PromptRenderer({"mine.md": template}).check("mine", MutatorSettings(prompt="mine.md"))


def test_a_built_in_template_that_shows_no_idea_is_not_credited_with_one(monkeypatch):
    campaign, planned = SimpleNamespace(prompts=PromptRenderer({})), Idea("Unroll the loop.")
    assert create_mutator("edit", MutatorSettings()).credited_idea(campaign, planned) == planned
    monkeypatch.setattr(prompting, "built_in_prompt", lambda name: "Make it simpler.")
    credited = create_mutator("simplify", MutatorSettings()).credited_idea(campaign, planned)
    assert credited.text == "The prompt of the mutator simplify."


def test_a_built_in_mutator_that_lacks_its_class_is_named(monkeypatch):
    monkeypatch.setitem(BUILT_IN_MUTATORS, "double", BuiltInMutator(Role.EDIT, 1, needs_llm=False))
    with pytest.raises(NotImplementedError, match="double has no class"):
        create_mutator("double", MutatorSettings())


@pytest.mark.parametrize(
    ("addition", "is_stated"),
    [("# EVOLVE-BLOCK-START\nA = 1\n# EVOLVE-BLOCK-END\n", True), ("A = 'no EVOLVE-BLOCK-START'\n", False)],
)
def test_the_rule_of_evolve_blocks_is_stated_only_where_it_holds(simulation, addition, is_stated):
    (simulation.folder / "seed.py").write_text(simulation.world.seed_kernel + addition)
    simulation.run({"mutators": {"edit": {}}}, replies=1)
    assert ("Only the lines between" in simulation.calls[0][2]) == is_stated
