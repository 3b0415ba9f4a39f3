"""The size limit for each kind of input. Real inputs are some fifty times smaller."""

SOURCE_BYTES = 1_000_000  # a problem, a kernel or a prompt
REPLY_BYTES = 4_000_000
SETTINGS_BYTES = 100_000
SAMPLES_BYTES = 60_000_000  # real values from recorded calls
FILE_BYTES = 100_000_000  # any other


def excess(text: str | bytes, limit: int) -> str | None:
    """Return "is over the limit of ..." if a text is too large, and otherwise None."""
    size = len(text if len(text) > limit or isinstance(text, bytes) else text.encode(errors="replace"))
    return f"is over the limit of {limit / 1e6:g} MB" if size > limit else None
