"""Formats times and gains for people to read."""

from collections.abc import Iterable


def format_time(time_us: float | None) -> str:
    """Return a time in µs or ms, or a dash if there is none."""
    if time_us is None:
        return "-"
    return f"{time_us:.1f} µs" if time_us < 1000 else f"{time_us / 1000:.2f} ms"


def format_gain(ratio: float, interval: tuple[float, float]) -> str:
    """Return a speed-up with its interval."""
    return f"{ratio:.2f}× ({interval[0]:.2f} to {interval[1]:.2f})"


def format_by_scale(times: Iterable[tuple[float, float]]) -> str:
    """Return times at scales of the inputs, in the form `20.1 µs at ×1, 27.5 µs at ×8`."""
    return ", ".join(f"{format_time(time_us)} at ×{scale:.3g}" for scale, time_us in times)
