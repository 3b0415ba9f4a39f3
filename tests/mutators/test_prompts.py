import re

import pytest

from evolve import UsageError
from evolve.config import MutatorSettings
from evolve.mutators import PromptRenderer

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
