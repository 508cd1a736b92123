"""How well a regression's distribution foretold some rows."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._core.rows import Rows

Z95 = 1.959964
_LEVELS = (np.arange(64) + 0.5)[:, None, None] / 64
_QUANTILES_AT_ONCE = 2**21


class Scores(NamedTuple):
    nll: float
    coverage: float  # of the 95% interval
    crps: float


def normal_scores(rows: Rows, variance: tf.Tensor) -> Scores:
    sd = np.sqrt(variance)
    z = np.asarray(rows.target - rows.mean) / sd
    log_density = -(z**2 + np.log(2 * np.pi)) / 2
    crps = sd * (z * special.erf(z / 2**0.5) + 2 * np.exp(log_density) - np.pi**-0.5)
    return Scores(*map(rows.average, (np.log(sd) - log_density, np.abs(z) <= Z95, crps)))


def share_inside(below: Any, up_to: Any, level: float) -> np.ndarray:
    """How much of each target lies in the central interval, from its two normal scores.

    A target on a point mass is spread evenly over that mass, or a right interval would look wide.
    """
    below, up_to = special.ndtr(np.asarray(below, float)), special.ndtr(np.asarray(up_to, float))
    low, high, mass = (1 - level) / 2, (1 + level) / 2, up_to - below
    overlap = np.clip(up_to, low, high) - np.clip(below, low, high)
    return np.where(
        mass > 1e-12, overlap / np.maximum(mass, 1e-12), (low <= up_to) & (up_to <= high)
    )


def scores(dist: Any, rows: Rows) -> Scores:
    """Of a `Warped`. The CRPS is twice the mean pinball loss of its quantiles."""
    # Targets that were float32 must still be on their bounds.
    y = rows.target
    for bound in (dist.low, dist.high):
        y = tf.where(tf.cast(y, tf.float32) == tf.cast(bound, tf.float32), bound, y)
    pinball, parts = 0.0, -(-len(_LEVELS) * int(tf.size(y)) // _QUANTILES_AT_ONCE)
    for levels in np.array_split(_LEVELS, min(parts, len(_LEVELS))):
        errors = np.asarray(y - dist._at_score(special.ndtri(levels)))
        pinball += np.sum(errors * (levels - (errors < 0)), 0)
    below, up_to = dist._scores(y)
    each = -dist.log_prob(y), share_inside(below, up_to, 0.95), 2 * pinball / len(_LEVELS)
    return Scores(*map(rows.average, each))
