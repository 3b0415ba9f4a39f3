"""The outcomes of an attempt. They are not among the records, which load too slowly for `evolve --help`."""

from enum import StrEnum


class Outcome(StrEnum):
    """How an attempt ended, or what it still waits for."""

    IMPROVED = "improved"  # correct, and confirmed as faster than its island's elite
    CORRECT = "correct"
    REJECTED = "rejected"  # by the judge
    DUPLICATE = "duplicate"
    UNUSABLE = "unusable"  # the reply gave no kernel, or no ideas
    IDEAS = "ideas"
    WAITING = "waiting"  # for a reply; never stored
    PENDING = "pending"  # for the judge; never stored
