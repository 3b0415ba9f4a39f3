"""How a candidate's failure becomes a verdict: `stage` turns a `CandidateFailure` into a `Rejection`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from evolve.core.records import FailureKind, Stage, Verdict


class CandidateFailure(Exception):
    """The candidate is at fault. `reason` is for a person and for the next prompt, and no code parses it."""

    def __init__(
        self,
        reason: str,
        kind: FailureKind = FailureKind.WRONG,
        *,
        summary: str | None = None,
        quotes_worker: bool = False,
        in_build: bool = False,
        tolerance_used: float | None = None,
    ) -> None:
        self.reason = reason
        self.kind = kind
        self.summary = summary or reason  # replaces the reason where a call's values and sizes are private
        self.quotes_worker = quotes_worker  # the reason holds text that the candidate could have chosen
        self.in_build = in_build
        self.tolerance_used = tolerance_used  # if the fault is in the values of floats
        self.at_unlisted_size = False

    def __str__(self) -> str:
        return self.reason


class Rejection(Exception):
    """A candidate's failure, with the stage that it happened in."""

    def __init__(self, stage: Stage, failure: CandidateFailure) -> None:
        super().__init__(failure.reason)
        self.verdict = Verdict(
            ok=False,
            stage=stage,
            reason=failure.reason,
            tolerance_used=failure.tolerance_used,
            failure=failure.kind,
            at_unlisted_size=failure.at_unlisted_size,
        )


class NoResult(Exception):
    """A request has no result, through no fault of the judge. The caller gets this as a UsageError."""


@contextmanager
def stage(name: Stage) -> Iterator[None]:
    """Reject a candidate that fails inside at this stage, or at `build` if its compiler failed."""
    try:
        yield
    except CandidateFailure as failure:
        raise Rejection(Stage.BUILD if failure.in_build else name, failure) from None


def malformed_answer() -> CandidateFailure:
    """Return the failure of a worker that does not keep to the protocol."""
    return CandidateFailure("the worker's answer is malformed", FailureKind.CRASH)


def without_paths(text: str) -> str:
    """Return text with file names but not their folders, since a verdict is shared and shown to an LLM."""
    return re.sub(r"(?<![\w)\]/:.])/(?:[\w.+-]+/){2,}", "", text[:4000])
