"""Writes a kernel as a module that needs no evolve, with a test and a benchmark to go beside it."""

import textwrap
from pathlib import Path
from string import Template

from evolve.bundling import carry
from evolve.core.speedup import machine_of
from evolve.export.inlining import STAND_IN, as_literal, stand_in_for, without_evolve
from evolve.export.provenance import provenance
from evolve.export.subject import ExportedKernel
from evolve.utils.text import one_line

_TEMPLATES = Path(__file__).with_name("templates")
_FUNCTION_IMPORTS = (
    "from functools import partial as _partial\nfrom evolve.runtime.unjudged import call_unjudged, differing"
)


def module(subject: ExportedKernel) -> str:
    texts = {
        "_KERNEL": ("The evolved kernel, as it was judged.", subject.source),
        "_PROBLEM": ("The problem, with the reference.", subject.history.problem.source),
        **({"_SEED": ("Your seed.", subject.seed)} if subject.seed else {}),
    }
    embedded = [
        f"# {what}\n{name} = {as_literal(without_evolve(text))}" for name, (what, text) in texts.items()
    ]
    title = f"{one_line(subject.history.problem.name)}, kernel {subject.candidate.id}. It needs no evolve."
    header = [title, "", *usage(subject), "", *provenance(subject)]
    comment = "\n".join(f"# {line}".rstrip() for line in header)
    return "\n\n".join([comment, *embedded, carry(_main(subject))])


def usage(subject: ExportedKernel) -> list[str]:
    if function := subject.function:
        results = f" It returns only the results {' and '.join(function.picked)}." if function.picked else ""
        return [f"`{function.name}` takes the arguments of your own function.{results}"]
    return ["`ModelNew` has the constructor, the state dict and the `forward` of the problem's `Model`."]


def test(subject: ExportedKernel, module_path: str) -> str:
    """`module_path` leads from its own folder to the module."""
    return _beside(subject, "test", module_path)


def benchmark(subject: ExportedKernel, module_path: str) -> str:
    recorded = {one.shape: round(one.time_us, 2) for one in subject.verdict.timings}
    return _beside(subject, "benchmark", module_path, recorded=repr(recorded))


def _beside(subject: ExportedKernel, template: str, module_path: str, **more: str) -> str:
    code = _filled(template, path=repr(module_path), precision=repr(subject.history.bench.precision), **more)
    start = '\n\nif __name__ == "__main__":\n    main()\n' if template == "benchmark" else ""
    return f"# Its own part is at the end, below what it needs of the judge.\n{carry(code)}{start}"


def _main(subject: ExportedKernel) -> str:
    bench, function = subject.history.bench, subject.function
    imports, builders = stand_in_for(
        "\n".join([subject.source, subject.seed or "", subject.history.problem.source])
    )
    seed = f"Embedded(f'{{__name__}}_seed', _SEED, {STAND_IN}={STAND_IN})"
    return _filled(
        "module",
        imports=f"{imports}\n{_FUNCTION_IMPORTS}" if function else imports,
        builders=builders,
        public=repr(["ModelNew", "calls", "fallbacks", *([function.name] if function else [])]),
        seed=seed if subject.seed else "None",
        seed_is_general=str(bool(function)),
        forms=textwrap.indent("".join(f"{one},\n" for one in subject.forms), " " * 8).rstrip(),
        machine=", ".join(map(repr, machine_of(bench))),
        overwrites=str(subject.overwrites),
        op_name=repr(f"{subject.name}_{subject.candidate.id}"),
        result=subject.result or "...",
        function=_filled("function", code=function.code(subject.history.problem.source)) if function else "",
    )


def _filled(template: str, **values: str) -> str:
    return Template((_TEMPLATES / f"{template}.txt").read_text(encoding="utf-8")).substitute(values)
