"""Chooses the spans that kernels should replace, and groups those that compute the same."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from evolve.models.extraction.calls import Call, Span

_MOST_PRODUCTS = 3
_MOST_CASES = 4
_PARTS_OF_ANYTHING = ("matmul", "reduce")
_LEAST_HOPE = 0.1  # of its time, even at the floor, which is only measured


@dataclass(frozen=True)
class Group:
    """Spans with one program, by call, costliest first."""

    cases: dict[Call, list[Span]]

    @property
    def spans(self) -> list[Span]:
        return [span for spans in self.cases.values() for span in spans]

    @property
    def lead(self) -> Call:
        return next(iter(self.cases))

    @property
    def time_us(self) -> float:
        return _time(self.spans)

    @property
    def floor_us(self) -> float:
        return sum(span.floor_us for span in self.spans)

    def only(self, calls: Iterable[Call]) -> "Group":
        return Group({call: self.cases[call] for call in calls})


def is_fusable(span: Span) -> bool:
    products = (one.call.products for one in span.walk() if one.call and one.place.kind == "operator")
    return span.call is not None and span.time_us > 0 and sum(products) <= _MOST_PRODUCTS


def bottlenecks(root: Span) -> list[Group]:
    """No two overlap. Those with the most to win come first."""
    groups = [one.only(list(one.cases)[:_MOST_CASES]) for one in grouped(_units(root))]
    return sorted(groups, key=lambda one: -max(one.time_us - one.floor_us, _LEAST_HOPE * one.time_us))


def grouped(spans: Iterable[Span]) -> list[Group]:
    found: dict[object, dict[Call, list[Span]]] = defaultdict(lambda: defaultdict(list))
    for span in spans:
        assert span.call
        kinds = tuple((one.layout.dtype, len(one.layout.shape)) for one in span.call.inputs)
        found[span.call.program.digest, kinds][span.call].append(span)
    return [Group(dict(sorted(cases.items(), key=lambda case: -_time(case[1])))) for cases in found.values()]


def _units(span: Span) -> Iterator[Span]:
    if span.call and is_fusable(span) and (span.call.match or not _holds_an_operator(span)):
        yield span
    else:
        for child in span.children:
            yield from _units(child)


def _holds_an_operator(span: Span) -> bool:
    """One of the library's is worth a problem of its own, for its search starts from good kernels."""
    is_model = span.place == ("", "forward", "")
    matches = (one.call.match for one in span.walk() if one.call)
    return any(match and (is_model or match.operator not in _PARTS_OF_ANYTHING) for match in matches)


def _time(spans: Sequence[Span]) -> float:
    return sum(span.time_us for span in spans)
