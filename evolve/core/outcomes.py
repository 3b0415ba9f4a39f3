"""How an attempt ends. It is apart from the records, which take too long to load for `evolve --help`."""

from enum import StrEnum


class Outcome(StrEnum):
    IMPROVED = "improved"  # correct, and confirmed as faster than its island's elite
    CORRECT = "correct"
    REJECTED = "rejected"  # by the judge
    DUPLICATE = "duplicate"
    UNUSABLE = "unusable"  # the reply gave no kernel, or no ideas
    IDEAS = "ideas"
    WAITING = "waiting"  # for a reply; never stored
    PENDING = "pending"  # for the judge; never stored
