"""Guesses which untried setting is most worth timing, with a Gaussian process over those that were."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Genes = tuple[int, ...]  # for each knob, the position of its value among its choices
Array = NDArray[np.float64]

_LENGTH_SCALE = 3.0  # settings this many steps apart have a correlation of about one half
_NOISE = 0.01
_cdf, _pdf = np.vectorize(NormalDist().cdf), np.vectorize(NormalDist().pdf)


def most_promising(
    options: Sequence[Genes], timed: Sequence[tuple[Genes, float]], pending: Sequence[Genes]
) -> Genes:
    """Return the option with the greatest expected improvement.

    A setting that failed has an infinite time.
    """
    known = np.array([*(genes for genes, _ in timed), *pending], float)
    scores = _scores(np.array([time_us for _, time_us in timed]))
    inverse = np.linalg.inv(_covariance(known, known) + _NOISE * np.eye(len(known)))
    cross = _covariance(np.array(options, float), known)
    # Settings in flight count as average, which keeps the next ones from crowding around them.
    mean = cross @ inverse @ np.pad(scores, (0, len(pending)))
    deviation = np.sqrt(np.maximum(1 - (cross @ inverse * cross).sum(axis=1), 1e-9))
    z = (mean - scores.max()) / deviation
    improvement = deviation * (z * _cdf(z) + _pdf(z))
    return options[int(improvement.argmax())]


def _scores(times: Array) -> Array:
    """Return standardised speeds.

    The slower half all score alike, since the best setting often borders on a failure.
    """
    speeds = np.maximum(1 / times, np.median(1 / times) if len(times) > 3 else 0)
    return np.asarray((speeds - speeds.mean()) / (speeds.std() or 1))


def _covariance(rows: Array, columns: Array) -> Array:
    """Return the Matérn 3/2 covariance between two lists of settings."""
    distance = np.sqrt(3 * ((rows[:, None] - columns[None]) ** 2).sum(axis=2)) / _LENGTH_SCALE
    return np.asarray((1 + distance) * np.exp(-distance))
