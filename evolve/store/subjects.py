"""The ids under which each record is indexed."""

from evolve.core.records import (
    Ablation,
    Attempt,
    Bench,
    Candidate,
    Diagnosis,
    Disassembly,
    Evaluation,
    Inspection,
    Migration,
    Plan,
    Problem,
    Prompt,
    Recheck,
    Record,
    Reply,
    SelfReport,
    Setup,
)
from evolve.core.roles import Role

LANDMARK = ""  # the subject of all that decides which candidate is the best


def subjects(record: Record) -> tuple[str, ...]:
    """Return the ids that a record is indexed under."""
    match record:
        case Plan() | Attempt():
            return (record.id,)
        case Prompt() | Reply() | SelfReport():
            return (record.attempt,)
        case Candidate():
            return (record.id, record.plan.id, *([LANDMARK] if record.plan.role is Role.SEED else []))
        case Evaluation():
            return (record.candidate, *([LANDMARK] if record.verdict.confirmed else []))
        case Migration() | Inspection() | Recheck() | Ablation() | Disassembly() | Diagnosis():
            return (record.candidate,)
        case Problem() | Setup() | Bench():
            return (LANDMARK,)
    return ()


def references(record: Record) -> tuple[str, ...]:
    """Return the subjects without which a record cannot be understood."""
    if not isinstance(record, Plan):
        return subjects(record)
    return (record.id, *record.parents, *([record.earlier] if record.on_draft and record.earlier else []))
