"""The outcomes of an attempt. They are not among the records, which load too slowly for `evolve --help`."""

from enum import StrEnum


class Outcome(StrEnum):
    """How an attempt ended, or what it still waits for."""

    IMPROVED = "improved"  # correct, and confirmed as faster than its island's elite
    CORRECT = "correct"
    REJECTED = "rejected"  # by the judge, or by the compiler in `tell`
    DUPLICATE = "duplicate"
    UNUSABLE = "unusable"  # the reply gave no kernel, or no ideas
    BUILT = "built"  # compiled at the model's request, and not sent to the judge
    SKIPPED = "skipped"  # an agent declined the prompt, or the model had no further change
    IDEAS = "ideas"
    WAITING = "waiting"  # for a reply; never stored
    PENDING = "pending"  # for the judge; never stored
