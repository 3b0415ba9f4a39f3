"""Guesses which untried setting is most worth timing, with a Gaussian process over those that were."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Genes = tuple[int, ...]  # for each knob, the position of its value among its choices
Array = NDArray[np.float64]

_REACH = 3.0  # settings this many steps apart are about half alike
_NOISE = 0.01
_cdf, _pdf = np.vectorize(NormalDist().cdf), np.vectorize(NormalDist().pdf)


def most_promising(
    options: Sequence[Genes], timed: Sequence[tuple[Genes, float]], pending: Sequence[Genes]
) -> Genes:
    """The option of greatest expected improvement. A setting that failed has an infinite time."""
    known = np.array([*(genes for genes, _ in timed), *pending], float)
    scores = _scores(np.array([time_us for _, time_us in timed]))
    inverse = np.linalg.inv(_likeness(known, known) + _NOISE * np.eye(len(known)))
    near = _likeness(np.array(options, float), known)
    # Settings in flight count as middling, which keeps the next ones from crowding around them.
    mean = near @ inverse @ np.pad(scores, (0, len(pending)))
    spread = np.sqrt(np.maximum(1 - (near @ inverse * near).sum(axis=1), 1e-9))
    lead = (mean - scores.max()) / spread
    improvement = spread * (lead * _cdf(lead) + _pdf(lead))
    return options[int(improvement.argmax())]


def _scores(times: Array) -> Array:
    """Standardised speeds. The slower half counts alike, for the best setting often borders on a failure."""
    speeds = np.maximum(1 / times, np.median(1 / times) if len(times) > 3 else 0)
    return np.asarray((speeds - speeds.mean()) / (speeds.std() or 1))


def _likeness(these: Array, those: Array) -> Array:
    """Matérn's kernel of order 3/2."""
    distance = np.sqrt(3 * ((these[:, None] - those[None]) ** 2).sum(axis=2)) / _REACH
    return np.asarray((1 + distance) * np.exp(-distance))
