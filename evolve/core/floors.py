"""How near a kernel is to the least time that it could take. A floor that was beaten counts for nothing."""

from collections.abc import Sequence

from evolve.core.records import Bench, Shape
from evolve.core.speedup import weighted_mean

NEAR_FLOOR = 0.95  # of the floor's speed
_NOISE = 1.03  # a time that is this many times below a floor has beaten it


def floor_us(shape: Shape) -> float:
    """Return the larger of the roofline's time and that of a plain cold read of as many bytes."""
    return max(shape.floor_us, shape.cold_read_us or 0)


def is_beaten(shape: Shape, *times_us: float) -> bool:
    """Return whether eager or one of these times is below a shape's floor, which then overcounts the work."""
    return _NOISE * min(shape.eager_us, *times_us, floor_us(shape)) < floor_us(shape)


def share_of_floor(bench: Bench, times_us: Sequence[float]) -> float | None:
    """Return the floor over a kernel's time, given its time at each shape; None if a floor was beaten."""
    if not (times_us and bench.shapes) or any(map(is_beaten, bench.shapes, times_us)):
        return None
    floors = [floor_us(shape) for shape in bench.shapes]
    return weighted_mean(floors, bench.shapes) / weighted_mean(times_us, bench.shapes)
