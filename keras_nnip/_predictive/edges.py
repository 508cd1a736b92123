"""Point masses at a least or greatest target that many rows share, such as 0 in spending.

Unlike a bound, an edge is only what was seen. So the latent values over a gap beyond it all map to
the edge, and those further out make a small tail.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rounding import is_on
from keras_nnip._core.rows import Rows, average
from keras_nnip._gp.problem import Problem
from keras_nnip._likelihoods.johnson_su import Warped

# The normal score at which a gap ends. It leaves one row in 10,000 beyond the edge.
_GAP_SCORE = 3.72


class Edges(NamedTuple):
    """Each `[2, K]`, for the lower edge and the upper. All zeros give none."""

    values: tf.Tensor  # one that is missing has the other's value
    shares: tf.Tensor  # of the rows that lay on it; 0 for no edge
    beyond: tf.Tensor  # how many rows `update` has seen beyond it

    @classmethod
    def of(cls, problem: Problem, bounds: np.ndarray, wanted: bool) -> "Edges":
        """Finds the least and the greatest targets that many rows share, and are no bounds."""
        rows = [each for each in (problem.training_rows, problem.validation_rows) if each]
        both = Rows.concat([each._replace(weight=each.relative_weight()) for each in rows])
        # The truth is above a floor, so exact targets that tie with one are not the greatest.
        target, exact = both.closest(-np.inf), both.exact
        target = np.where(both.censored, np.nextafter(target, np.inf), target)
        ends = np.stack([target.min(0, where=exact, initial=np.inf), target.max(0)])
        different = np.unique(both.key, return_index=True)[1]
        on_end = (target[:, None] == ends) & exact[:, None]
        shares = average(on_end, both.target_weight[:, None])
        # Some one row is always the least, and among a few it is a large share.
        shared = on_end[different].sum(0) >= min(RECIPE.rows.handful, len(different) / 4)
        found = wanted & shared & (shares >= RECIPE.shares.small) & (ends[0] < ends[1])
        found &= ~is_on(ends, bounds)
        return cls(np.where(found, ends, found[::-1] * ends[::-1]), found * shares, 0 * ends)

    def following(self, target: np.ndarray, new: float, old: float) -> "Edges":
        """Drops the edges that too many rows have passed. `target` samples the `new` rows."""
        values, shares, target = np.asarray(self.values), np.asarray(self.shares), target[:, None]
        on_edge = is_on(target, values)
        past = (np.c_[[-1, 1]] * (target - values) > 0) & ~on_edge
        beyond, on = self.beyond + new * past.mean(0), old * shares + new * on_edge.mean(0)
        most = np.maximum(RECIPE.rows.lone, RECIPE.shares.small * on)
        kept = (shares > 0) & np.less_equal(beyond, most)
        values = np.where(kept, values, kept[::-1] * values[::-1])
        return Edges._make(
            map(tf.constant, (values, kept * on / (old + new), kept * np.array(beyond)))
        )

    def within(self, bounds: np.ndarray) -> np.ndarray:
        """`[2, K]`: the edges, and the bounds where there are none."""
        return np.where(np.asarray(self.shares) > 0, self.values, bounds)

    def arguments(self, dist: Warped, knees: tf.Tensor) -> dict[str, tf.Tensor]:
        """The arguments that give `dist` these edges. A gap ends at its tail's knee, if any."""
        (lower, upper), present = tf.unstack(self.values), tf.sign(self.shares)
        ends = tf.where(knees > 0, tf.minimum(knees, _GAP_SCORE), _GAP_SCORE)
        gaps = lower - dist._latent(-ends[0]), dist._latent(ends[1]) - upper
        zeros = tf.zeros_like(dist.loc)
        return {
            "lower_edge": lower + zeros,
            "upper_edge": upper + zeros,
            "lower_gap": present[0] * tf.maximum(gaps[0], dist.scale),
            "upper_gap": present[1] * tf.maximum(gaps[1], dist.scale),
        }

    def described(self) -> list[tuple[int, float, float]]:
        """The output, the value and the share of each, for the report."""
        values, shares = np.transpose(self.values), np.transpose(self.shares)
        return [(int(k), float(values[k, i]), float(shares[k, i])) for k, i in np.argwhere(shares)]
