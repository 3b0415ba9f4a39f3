"""Writes a kernel as a module that needs no evolve, with a test and a benchmark to go beside it."""

import textwrap
from pathlib import Path
from string import Template

from evolve.bundling import carry
from evolve.core.speedup import machine_of
from evolve.export.exported_kernel import ExportedKernel
from evolve.export.inlining import STAND_IN, as_literal, native_stub_code, without_evolve
from evolve.export.provenance import provenance
from evolve.utils.text import one_line

_TEMPLATES = Path(__file__).with_name("templates")
_FUNCTION_IMPORTS = """\
from functools import partial as _partial
from evolve.runtime.unjudged import call_unjudged, non_default_arguments"""


def module(kernel: ExportedKernel) -> str:
    """Return the source of the exported module."""
    texts = {
        "_KERNEL": ("The evolved kernel, as it was judged.", kernel.source),
        "_PROBLEM": ("The problem, with the reference.", kernel.history.problem.source),
        **({"_SEED": ("Your seed.", kernel.seed)} if kernel.seed else {}),
    }
    embedded = [
        f"# {what}\n{name} = {as_literal(without_evolve(text))}" for name, (what, text) in texts.items()
    ]
    title = f"{one_line(kernel.history.problem.name)}, kernel {kernel.candidate.id}. It needs no evolve."
    header = [title, "", *usage(kernel), "", *provenance(kernel)]
    comment = "\n".join(f"# {line}".rstrip() for line in header)
    return "\n\n".join([comment, *embedded, carry(_main(kernel))])


def usage(kernel: ExportedKernel) -> list[str]:
    """Return the lines that tell how to call the export."""
    if function := kernel.function:
        results = f" It returns only the results {' and '.join(function.picked)}." if function.picked else ""
        lines = [f"`{function.name}` takes the arguments of your own function.{results}"]
    else:
        lines = ["`ModelNew` has the constructor, the state dict and the `forward` of the problem's `Model`."]
    if fixed := kernel.history.bench.fixed_inputs:
        lines += [
            f"It may keep copies of {' and '.join(fixed)}, which the problem declares fixed.",
            "After you write to one through `.data`, or to one from inference mode, call `refresh()`.",
        ]
    return lines


def test(kernel: ExportedKernel, module_path: str) -> str:
    """Return the source of the export's test. `module_path` leads from the test's folder to the module."""
    return _companion_file(kernel, "test", module_path)


def benchmark(kernel: ExportedKernel, module_path: str) -> str:
    """Return the source of the export's benchmark. `module_path` is as for `test`."""
    recorded = {timing.shape: round(timing.time_us, 2) for timing in kernel.verdict.timings}
    return _companion_file(kernel, "benchmark", module_path, recorded=repr(recorded))


def _companion_file(kernel: ExportedKernel, template: str, module_path: str, **more: str) -> str:
    code = _fill_template(
        template, path=repr(module_path), precision=repr(kernel.history.bench.precision), **more
    )
    start = '\n\nif __name__ == "__main__":\n    main()\n' if template == "benchmark" else ""
    return f"# This file's own code is at the end, below what it needs of the judge.\n{carry(code)}{start}"


def _main(kernel: ExportedKernel) -> str:
    """Return the module's own code, before the runtime is copied into it."""
    bench, function = kernel.history.bench, kernel.function
    imports, builders = native_stub_code(
        "\n".join([kernel.source, kernel.seed or "", kernel.history.problem.source])
    )
    seed = f"Embedded(f'{{__name__}}_seed', _SEED, {STAND_IN}={STAND_IN})"
    return _fill_template(
        "module",
        imports=f"{imports}\n{_FUNCTION_IMPORTS}" if function else imports,
        builders=builders,
        public=repr(["ModelNew", "calls", "fallbacks", *([function.name, "refresh"] if function else [])]),
        seed=seed if kernel.seed else "None",
        seed_is_general=str(bool(function)),
        patterns=textwrap.indent("".join(f"{pattern},\n" for pattern in kernel.patterns), " " * 8).rstrip(),
        machine=", ".join(map(repr, machine_of(bench))),
        overwrites=str(kernel.overwrites),
        op_name=repr(f"{kernel.name}_{kernel.candidate.id}"),
        result=kernel.result or "...",
        function=_fill_template("function", code=function.code(kernel.history.problem.source))
        if function
        else "",
    )


def _fill_template(template: str, **values: str) -> str:
    return Template((_TEMPLATES / f"{template}.txt").read_text(encoding="utf-8")).substitute(values)
