"""Counts with their nouns, for messages."""


def counted(number: int, noun: str) -> str:
    """Return "1 reply" or "2,000 replies". The noun is given in the singular, and has a regular plural."""
    if number != 1:
        noun = f"{noun[:-1]}ies" if noun.endswith("y") and noun[-2] not in "aeou" else f"{noun}s"
    return f"{number:,} {noun}"
