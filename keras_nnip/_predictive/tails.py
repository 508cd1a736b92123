"""Gives targets that were set aside as wild their share of `predictive()`'s tails.

They take no part in the centre or the scale, whose fit they would rule. Instead, as much of each
tail as they had of the rows is stretched, until it reaches about as far as they did.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows
from keras_nnip._likelihoods.johnson_su import LEAST_TAIL, count_to_root, warp

_MOST_SHARE = 0.08  # of both sides, that the rest is widened for


def wild_totals(rows: Rows | None, counts: bool) -> np.ndarray | float:
    """`[2, 2, K]`: how many errors in `W` lie below and above 0, and their log sizes' sums."""
    if rows is None:
        return 0.0
    target, mean = (np.asarray(v, float) for v in (rows.target, rows.mean))
    target = np.where(np.isnan(target), mean, target)
    errors = np.subtract(count_to_root(target), count_to_root(mean)) if counts else target - mean
    sides = np.stack([np.less(errors, 0), np.greater(errors, 0)])
    return np.stack([sides.sum(1), np.sum(sides * np.log(np.abs(errors) + 1e-300), 1)])


class Tails(NamedTuple):
    """Each `[2, K]` is for the lower tail and the upper. All zeros give none."""

    totals: tf.Tensor  # [2, 2, K], `wild_totals` of the errors in `W`
    rows: tf.Tensor  # [K], that those were among
    scores: tf.Tensor  # [2, K], the size of `z` at the knee
    sizes: tf.Tensor  # [2, K], the errors' geometric mean
    widening: tf.Tensor  # [K], of the scale: the other rows have less than all of the mass

    def plus(self, totals: np.ndarray | float, rows: np.ndarray | int) -> "Tails":
        """Adds the `totals` of more rows. A few wild ones are slips, and get no tail."""
        totals, rows = totals + np.asarray(self.totals), rows + np.asarray(self.rows)
        counts, logs = totals
        shares = np.maximum(counts - RECIPE.rows.lone, 0) / np.maximum(rows, 1)
        shares *= shares >= RECIPE.shares.tail
        scores = np.where(shares > 0, -special.ndtri(np.clip(shares, 1e-9, 0.25)), 0)
        sizes = np.where(shares > 0, np.exp(logs / np.maximum(counts, 1)), 0)
        level = RECIPE.scale.kept_level
        wanted = level / (1 - np.minimum(shares.sum(0), _MOST_SHARE))
        widening = special.erfinv(wanted) / special.erfinv(level) - 1
        return Tails._make(
            tf.constant(v, tf.float64) for v in (totals, rows, scores, sizes, widening)
        )

    def added(
        self, shape: dict[str, tf.Tensor], sizes: tf.Tensor | None = None
    ) -> dict[str, tf.Tensor]:
        """A `Warped`'s arguments, with the knees. Other `sizes` may stand in for its own."""
        scale, sizes = shape["scale"] * (1 + self.widening), self.sizes if sizes is None else sizes
        rest = scale, tf.maximum(shape["tail"], LEAST_TAIL), shape["skew"]
        found = {"scale": scale}
        for i, (side, sign) in enumerate((("lower", -1), ("upper", 1))):
            # About the mean of a standard normal beyond the knee.
            mean = self.scores[i] + 1 / (self.scores[i] + 0.8)
            knee, further = (warp(sign * z, *rest) for z in (self.scores[i], mean))
            found[f"{side}_knee"] = tf.sign(self.scores[i]) * (shape["loc"] + knee)
            found[f"{side}_slope"] = tf.maximum(sizes[i] / (tf.abs(further - knee) + 1e-30), 1)
        return shape | found
