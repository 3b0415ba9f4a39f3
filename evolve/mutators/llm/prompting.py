"""Renders prompts. `PromptContext` is everything that a template can see."""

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
from evolve.core.records import Bench, Idea, KernelUse, Problem, Shape, Timing
from evolve.core.roles import Role, role_of
from evolve.core.source import digest

_BUILT_IN = Path(__file__).parents[1] / "prompts"
_SHARED_PREFIX = "parts/task.md"


@dataclass(frozen=True)
class KernelSummary:
    """What a prompt sees of a parent or a mate."""

    id: str
    source: str
    time_us: float | None  # None if the judge rejected it
    timings: tuple[Timing, ...]
    ideas: tuple[Idea, ...]  # the latest that went into it, oldest first
    kernels: tuple[KernelUse, ...]
    peak_bytes: int | None
    tolerance_used: float | None
    unlisted_timings: tuple[Timing, ...] = ()  # at sizes within the ranges, which are given only roughly
    barred: str | None = None  # why it cannot win, however fast it is
    unsettled: str | None = None  # why its times cannot be trusted
    has_fixed_lines: bool = False  # outside its evolve blocks


@dataclass(frozen=True)
class Sibling:
    """An idea that was tried on the parent, and its result."""

    idea: Idea
    result: str


@dataclass(frozen=True)
class Win:
    """A change that made another kernel faster."""

    idea: Idea
    gain: float
    diff: str


@dataclass(frozen=True)
class FailedAttempt:
    """The failure that `repair` is asked to fix."""

    reason: str
    reply: str | None  # the reply that could not be applied; None if the parent is the failed kernel


@dataclass(frozen=True)
class PromptContext:
    """The variables of a template, which are also the first argument of a Python mutator."""

    problem: Problem
    bench: Bench
    backend: str
    tags: tuple[str, ...]  # the island's
    known_tags: tuple[str, ...]
    count: int  # how many ideas `ideate` asks for
    idea: Idea
    parent: KernelSummary | None = None
    mate: KernelSummary | None = None
    tried: tuple[Sibling, ...] = ()
    failure: FailedAttempt | None = None
    notes: tuple[str, ...] = ()
    wins: tuple[Win, ...] = ()
    promising: tuple[str, ...] = ()  # tags, sampled by their past results
    stalled: bool = False
    max_slowdown: float | None = None  # against the seed, at any one shape; None with no seed


@dataclass(frozen=True)
class RenderedPrompt:
    """A prompt that is ready to send."""

    text: str
    template: str  # its hash
    stable: int  # the length of the prefix that it shares with other prompts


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


class PromptRenderer:
    """Renders the built-in templates and a user's, which go by the path that the settings give."""

    def __init__(self, templates: Mapping[str, str]) -> None:
        self.own_templates = templates
        self._compiled: dict[str, tuple[jinja2.Template, str]] = {}  # with its hash
        self._shows_idea: dict[tuple[str, str | None], bool] = {}
        # A campaign folder carries its templates, and may come from someone else.
        self._jinja = SandboxedEnvironment(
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
            prefix = self._jinja.get_template(_SHARED_PREFIX).render(vars(context))
            return RenderedPrompt(text, version, len(prefix) if text.startswith(prefix) else 0)
        except jinja2.TemplateNotFound as error:
            raise UsageError(
                f"the prompt {name} includes '{error.name}', which is not a built-in part; "
                f"{suggest(str(error.name), _built_in_files('parts/*'))}"
            ) from None
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise UsageError(f"the prompt {name}{_line_of(error)}: {_explain(error)}") from None

    def shows_idea(self, mutator: str, settings: MutatorSettings) -> bool:
        """Return whether a mutator's template passes the plan's idea on to the model."""
        if (key := (mutator, settings.prompt)) not in self._shows_idea:
            tree = self._jinja.parse(self._source(mutator, settings))
            self._shows_idea[key] = "idea" in meta.find_undeclared_variables(tree)
        return self._shows_idea[key]

    def check(self, mutator: str, settings: MutatorSettings) -> None:
        """Render on made-up values, to find a mistake before the campaign starts."""
        self.render(mutator, settings, _sample_context(mutator))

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


def _sample_context(mutator: str) -> PromptContext:
    idea = Idea("An idea.", ("tag",))
    timed = KernelSummary(
        "0" * 12,
        "",
        2.0,
        (Timing("default", 2.0, 1.0, 3.0, 1.0, 20, 1.0, 1.0, 0.5, "memory", 1.0),),
        (idea,),
        (KernelUse("kernel", 2.0, 1, True, 32, 0, 0),),
        1,
        0.5,
    )
    bench = Bench("", "cuda", "a GPU", {}, "strict", (Shape("default", "", 1, 3.0, 1, 1, 1.0),), 3.0)
    return PromptContext(
        Problem("sample", ""),
        bench,
        "triton",
        idea.tags,
        idea.tags,
        3,
        idea,
        parent=timed,
        mate=timed if role_of(mutator) is Role.CROSSOVER else None,
        tried=(Sibling(idea, "slower"),),
        failure=FailedAttempt("A reason.", "A reply.") if role_of(mutator) is Role.REPAIR else None,
        notes=("A note.",),
        wins=(Win(idea, 1.1, "+a line"),),
        promising=idea.tags,
        max_slowdown=1.1,
    )
