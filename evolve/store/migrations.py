"""Brings records that an earlier release stored up to date, as they are read. The file is not changed."""

import re
from dataclasses import replace

from evolve.core.records import Ablation, Evaluation, FailureKind, Recheck, Record, Stage, Verdict

# What the judge's messages said before a verdict had a kind of failure. The first match counts.
_KINDS_BY_REASON = {
    r"hung: no answer within": FailureKind.HANG,
    r"still building after": FailureKind.BUILD_TIMEOUT,
    r"crashed: |exited with status ": FailureKind.CRASH,
    r"OutOfMemoryError\b": FailureKind.OUT_OF_MEMORY,
    r"InterpreterError\b": FailureKind.INTERPRETER,
    r"\w+(Error|Exception)\b": FailureKind.ERROR,
}


def migrate(record: Record) -> Record:
    """Return a record as this release would have stored it."""
    if isinstance(record, Evaluation | Recheck | Ablation):
        verdict = record.verdict
        if verdict and not verdict.ok and not verdict.failure:
            return replace(record, verdict=_with_failure_kind(verdict))
    return record


def _with_failure_kind(verdict: Verdict) -> Verdict:
    reason = verdict.reason or ""
    default = FailureKind.ERROR if verdict.stage in (Stage.STATIC, Stage.BUILD) else FailureKind.WRONG
    kind = next((kind for pattern, kind in _KINDS_BY_REASON.items() if re.search(pattern, reason)), default)
    at_unlisted_size = reason.startswith("an unlisted size within get_ranges")
    return replace(verdict, failure=kind, at_unlisted_size=at_unlisted_size)
