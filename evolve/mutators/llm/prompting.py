"""Renders prompts from the built-in templates and a user's."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import missing

from evolve.config import MutatorSettings
from evolve.core.errors import UsageError, suggest
from evolve.core.source import digest
from evolve.mutators.llm.variables import PromptContext, sample_context

_BUILT_IN = Path(__file__).parents[1] / "prompts"
_SHARED_PREFIX = "parts/task.md"


@dataclass(frozen=True)
class RenderedPrompt:
    """A prompt that is ready to send."""

    text: str
    template: str  # its hash
    stable: int  # the length of the prefix that it shares with other prompts
    continues: bool = False  # it is only the next message of a conversation


def built_in_prompt(name: str) -> str:
    """Return the text of a built-in template, or of a part such as parts/task."""
    names = [file.removesuffix(".md") for file in _built_in_files("**/*.md")]
    if (name := name.removesuffix(".md")) not in names:
        raise UsageError(f"there is no built-in prompt '{name}'; {suggest(name, names)}")
    return (_BUILT_IN / f"{name}.md").read_text(encoding="utf-8")


def _built_in_files(pattern: str) -> list[str]:
    return [str(path.relative_to(_BUILT_IN)) for path in _BUILT_IN.glob(pattern)]


class _HelpfulUndefined(jinja2.StrictUndefined):
    """Fails on a missing attribute with a message that says what to write instead."""

    def __init__(
        self, hint: str | None = None, obj: Any = missing, name: str | None = None, **options: Any
    ) -> None:
        if hint is None and obj is None:
            hint = (
                f"None has no attribute '{name}'; only crossover has a mate, only repair a failure, "
                "and a first translation has no parent"
            )
        elif hint is None and is_dataclass(obj):
            advice = suggest(str(name), [field.name for field in fields(obj)])
            hint = f"{type(obj).__name__} has no attribute '{name}'; {advice}"
        super().__init__(hint, obj, name, **options)


class _Sandbox(SandboxedEnvironment):
    """Lets a template read the fields of our own records at once. Checking each is much of rendering."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if attribute in getattr(type(obj), "__dataclass_fields__", ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class PromptRenderer:
    """Renders the built-in templates and a user's, which go by the path that the settings give."""

    def __init__(self, templates: Mapping[str, str]) -> None:
        self.own_templates = templates
        self._compiled: dict[str, tuple[jinja2.Template, str]] = {}  # with its hash
        self._variables: dict[tuple[str, str | None], set[str]] = {}
        self._prefix = "\0"  # as it was last rendered
        # A campaign folder carries its templates, and may come from someone else.
        self._jinja = _Sandbox(
            loader=jinja2.FileSystemLoader(_BUILT_IN),
            auto_reload=False,
            undefined=_HelpfulUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )

    def render(self, mutator: str, settings: MutatorSettings, context: PromptContext) -> RenderedPrompt:
        """Return a mutator's prompt, or raise UsageError if its template has a mistake."""
        name = settings.prompt or f"the built-in {mutator}"
        try:
            if name not in self._compiled:
                self._compiled[name] = self._compile(name, self._source(mutator, settings))
            template, version = self._compiled[name]
            text = template.render(vars(context)).strip() + "\n"
            continues = context.continued and self.uses("continued", mutator, settings)
            return RenderedPrompt(
                text, version, 0 if continues else self._shared_length(text, context), continues
            )
        except jinja2.TemplateNotFound as error:
            raise UsageError(
                f"the prompt {name} includes '{error.name}', which is not a built-in part; "
                f"{suggest(str(error.name), _built_in_files('parts/*'))}"
            ) from None
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise UsageError(f"the prompt {name}{_line_of(error)}: {_explain(error)}") from None

    def uses(self, variable: str, mutator: str, settings: MutatorSettings) -> bool:
        """Return whether a mutator's template refers to a variable, outside the parts that it includes."""
        if (key := (mutator, settings.prompt)) not in self._variables:
            tree = self._jinja.parse(self._source(mutator, settings))
            self._variables[key] = meta.find_undeclared_variables(tree)
        return variable in self._variables[key]

    def check(self, mutator: str, settings: MutatorSettings) -> None:
        """Render on made-up values, to find a mistake before the campaign starts."""
        self.render(mutator, settings, sample_context(mutator))

    def _shared_length(self, text: str, context: PromptContext) -> int:
        """Return the length of the part that starts every prompt, if it starts this one."""
        if not text.startswith(self._prefix):
            self._prefix = self._jinja.get_template(_SHARED_PREFIX).render(vars(context))
        return len(self._prefix) if text.startswith(self._prefix) else 0

    def _source(self, mutator: str, settings: MutatorSettings) -> str:
        return self.own_templates[settings.prompt] if settings.prompt else built_in_prompt(mutator)

    def _compile(self, name: str, source: str) -> tuple[jinja2.Template, str]:
        """Return a template with its hash.

        If it includes built-in parts, the hash covers them too, since they change between releases.
        """
        known, tree = [field.name for field in fields(PromptContext)], self._jinja.parse(source)
        for variable in sorted(meta.find_undeclared_variables(tree) - set(known)):
            raise UsageError(
                f"the prompt {name} uses the unknown variable '{variable}'; {suggest(variable, known)}"
            )
        parts = sorted(_BUILT_IN.glob("parts/*")) if list(meta.find_referenced_templates(tree)) else []
        return self._jinja.from_string(source), digest(source, *(part.read_bytes() for part in parts))


def _line_of(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    line = getattr(error, "lineno", None) or next(
        (f.lineno for f in frames if f.filename == "<template>"), None
    )
    return f", line {line}" if line else ""


def _explain(error: Exception) -> str:
    """Return an error's message, with advice if the template may have code that looks like Jinja's syntax."""
    if not isinstance(error, jinja2.TemplateSyntaxError):
        return str(error)
    line = "".join((error.source or "").split("\n")[error.lineno - 1 : error.lineno])
    advice = "; if these double braces are code, put it between {% raw %} and {% endraw %}"
    return f"{error.message}{advice if '{{' in line else ''}"
