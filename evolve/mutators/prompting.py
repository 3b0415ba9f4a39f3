"""Renders prompts. `Brief` is everything that a template can see."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

import jinja2
from jinja2 import meta
from jinja2.sandbox import SandboxedEnvironment

from evolve.config import MutatorSettings
from evolve.errors import UsageError, suggest
from evolve.records import Backend, Bench, Idea, KernelUse, Problem, Shape, Timing
from evolve.source import digest


@dataclass(frozen=True)
class Kernel:
    id: str
    source: str
    time_us: float | None  # None if the judge rejected it
    timings: tuple[Timing, ...]
    ideas: tuple[Idea, ...]  # the latest that went into it, oldest first
    kernels: tuple[KernelUse, ...]
    peak_bytes: int | None


@dataclass(frozen=True)
class Trial:
    """Something that was tried on the parent, and how it went."""

    idea: Idea
    result: str


@dataclass(frozen=True)
class Failure:
    reason: str
    reply: str | None  # the reply that could not be applied; None if the parent is the failed kernel


@dataclass(frozen=True)
class Brief:
    problem: Problem
    bench: Bench
    backend: Backend
    tags: tuple[str, ...]  # the island's
    known_tags: tuple[str, ...]
    count: int  # how many ideas `ideate` asks for
    idea: Idea
    parent: Kernel | None = None
    mate: Kernel | None = None
    tried: tuple[Trial, ...] = ()
    failure: Failure | None = None


class Prompts:
    """The built-in templates and a user's, the latter by the path that the settings give."""

    def __init__(self, templates: Mapping[str, str]) -> None:
        self._own = templates
        self._compiled: dict[str, jinja2.Template] = {}
        # A campaign folder carries its templates, and may come from someone else.
        self._jinja = SandboxedEnvironment(
            loader=jinja2.FileSystemLoader(Path(__file__).with_name("prompts")),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )

    def render(self, mutator: str, settings: MutatorSettings, brief: Brief) -> tuple[str, str]:
        """The prompt, and the hash of its template."""
        name = settings.prompt or f"{mutator}.md"
        source = self._own[name] if settings.prompt else self._built_in(name)
        try:
            if source not in self._compiled:
                self._check_names(name, source)
                self._compiled[source] = self._jinja.from_string(source)
            return self._compiled[source].render(vars(brief)).strip() + "\n", digest(source)
        except jinja2.TemplateNotFound as error:
            raise UsageError(
                f"the prompt {name} includes '{error.name}', which is not a built-in part"
            ) from None
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise UsageError(f"the prompt {name}{_line_of(error)}: {_plain(error)}") from None

    def shows_idea(self, path: str) -> bool:
        """Whether a user's template passes the plan's idea on to the model."""
        return "idea" in meta.find_undeclared_variables(self._jinja.parse(self._own[path]))

    def check(self, mutator: str, settings: MutatorSettings) -> None:
        """Render on made-up values, to find a mistake before the campaign starts."""
        self.render(mutator, settings, _sample_brief(mutator))

    def _built_in(self, name: str) -> str:
        assert self._jinja.loader
        return self._jinja.loader.get_source(self._jinja, name)[0]

    def _check_names(self, name: str, source: str) -> None:
        known = [field.name for field in fields(Brief)]
        for variable in sorted(meta.find_undeclared_variables(self._jinja.parse(source)) - set(known)):
            raise UsageError(
                f"the prompt {name} uses the unknown variable '{variable}'; {suggest(variable, known)}"
            )


def _line_of(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    line = getattr(error, "lineno", None) or next(
        (f.lineno for f in frames if f.filename == "<template>"), None
    )
    return f", line {line}" if line else ""


def _plain(error: Exception) -> str:
    message = getattr(error, "message", None) or str(error)
    return message.replace("evolve.mutators.prompting.", "").replace("evolve.records.", "")


def _sample_brief(mutator: str) -> Brief:
    idea = Idea("An idea.", ("tag",))
    timed = Kernel(
        "0" * 12,
        "",
        2.0,
        (Timing("default", 2.0, 1.0, 3.0, 1.0, 20, 1.0, 1.0, 0.5, "memory"),),
        (idea,),
        (KernelUse("kernel", 2.0, 1, True, 32, 0, 0),),
        1,
    )
    bench = Bench("", "cuda", "a GPU", {}, "strict", (Shape("default", "", 1, 3.0, 1, 1, 1.0),), 3.0)
    return Brief(
        Problem("sample", ""),
        bench,
        "triton",
        idea.tags,
        idea.tags,
        3,
        idea,
        parent=timed,
        mate=timed if mutator == "crossover" else None,
        tried=(Trial(idea, "slower"),),
        failure=Failure("A reason.", "A reply.") if mutator == "repair" else None,
    )
