"""Finds when different kernels win different shapes, so that a dispatcher over them would be faster."""

from collections.abc import Sequence
from statistics import fmean

from evolve.population.members import Member

_BETTER_AT_A_SHAPE = 0.95  # beyond the luck of the fastest among many timings
_BETTER_IN_ALL = 0.97


def routes(members: Sequence[Member], weights: Sequence[float]) -> list[Member] | None:
    """Return the kernel to use for each shape, if together they promise to beat the best single one."""
    timed = [member for member in members if member.times_us]
    elite = min(
        (member for member in timed if member.confirmed), key=lambda member: member.time_us, default=None
    )
    if elite is None:
        return None
    chosen = [elite] * len(weights)
    for shape in sorted(range(len(weights)), key=lambda shape: -weights[shape] * elite.times_us[shape]):
        fastest = min(timed, key=lambda member: member.times_us[shape])
        # A kernel that is in use already keeps the dispatcher short.
        in_use = min(chosen, key=lambda member: member.times_us[shape])
        for member in (in_use, fastest):
            if member.times_us[shape] < _BETTER_AT_A_SHAPE * chosen[shape].times_us[shape]:
                chosen[shape] = member
    promised = fmean([member.times_us[shape] for shape, member in enumerate(chosen)], weights)
    is_mixed = len({member.id for member in chosen}) > 1
    return chosen if is_mixed and promised < _BETTER_IN_ALL * fmean(elite.times_us, weights) else None
