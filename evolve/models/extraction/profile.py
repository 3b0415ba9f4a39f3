"""Ranks where a pass's time goes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from evolve.fitness.arena import synchronize
from evolve.fitness.judge import hardware
from evolve.models.extraction import passes, selection
from evolve.models.extraction.calls import Span
from evolve.models.extraction.clock import chrome_trace
from evolve.models.reports import Cost, Profile
from evolve.models.workloads import Workload
from evolve.utils.ownership import write_own

_MOST_SHAPES = 4


def profile(workload: Workload, name: str, trace: Path | None) -> Profile:
    measured = passes.measure(workload)
    if trace:
        _write_trace(workload, trace)
    operators = defaultdict(list)
    for span in measured.root.walk():
        if span.place.kind == "operator" and span.time_us:
            operators[span.title].append(span)
    ops = [_cost(spans, measured.time_us) for spans in operators.values()]
    if other_us := measured.elsewhere_us:
        ops.append(Cost("kernels outside PyTorch", other_us / measured.time_us, other_us, 0, "memory", 0, ()))
    fusable = selection.grouped(_fusable(measured.root))
    modules = [_cost(group.spans, measured.time_us) for group in fusable]
    times = measured.time_us, measured.wall_us
    return Profile(name, hardware.name(workload.device), *times, _ranked(ops), _ranked(modules))


def _fusable(span: Span) -> Iterable[Span]:
    """The fusable modules and helpers, at every depth, but not one that only passes its call on."""
    for child in span.children:
        if child.place.kind != "operator":
            if selection.is_fusable(child) and child.call is not span.call:
                yield child
            yield from _fusable(child)


def _cost(spans: Sequence[Span], total_us: float) -> Cost:
    time_us = sum(one.time_us for one in spans)
    bounds, shapes = Counter[str](), Counter[str]()
    for span in spans:
        bounds[span.floor[1]] += round(1000 * span.time_us)
        shapes[span.shapes] += round(1000 * span.time_us)
    costliest = max(spans, key=lambda one: shapes[one.shapes])
    match = costliest.call and costliest.call.match
    return Cost(
        name=costliest.title,
        share=time_us / total_us,
        time_us=time_us,
        calls=len(spans),
        bound="compute" if bounds["compute"] > bounds["memory"] else "memory",
        winnable_us=time_us - sum(one.floor_us for one in spans),
        shapes=tuple(text for text, _ in shapes.most_common(_MOST_SHAPES)),
        operator=match.operator if match else None,
    )


def _ranked(costs: list[Cost]) -> tuple[Cost, ...]:
    return tuple(sorted(costs, key=lambda one: -one.time_us))


def _write_trace(workload: Workload, path: Path) -> None:
    """Of a pass of its own, which nothing of ours slows down."""
    run = workload.prepared(0)
    with TemporaryDirectory() as folder:
        with chrome_trace(draft := Path(folder, "trace.json")):
            run()
            synchronize(workload.device)
        write_own(path, [draft.read_text(errors="replace")])
