"""Formats times and gains for people to read."""


def format_time(time_us: float | None) -> str:
    """Return a time in µs or ms, or a dash if there is none."""
    if time_us is None:
        return "-"
    return f"{time_us:.1f} µs" if time_us < 1000 else f"{time_us / 1000:.2f} ms"


def format_gain(ratio: float, interval: tuple[float, float]) -> str:
    """Return a speed-up with its interval."""
    return f"{ratio:.2f}× ({interval[0]:.2f} to {interval[1]:.2f})"
