"""What the error bars gain between clusters of rows. `_predictive/clusters.py` fits it."""

from typing import NamedTuple

import tensorflow as tf

STEPS = 3


class Widening(NamedTuple):
    """A further sd, piecewise linear in the distance to the nearest point. Zeros give 0."""

    knots: tf.Tensor  # [STEPS + 1], ascending
    rises: tf.Tensor  # [STEPS, K], from each to the next

    def __call__(self, nearest: tf.Tensor) -> tf.Tensor:
        widths = tf.maximum(self.knots[1:] - self.knots[:-1], 1e-9)
        ramps = tf.clip_by_value((nearest - self.knots[:-1]) / widths, 0, 1)
        return tf.reduce_sum(ramps[..., None] * self.rises, 1)
