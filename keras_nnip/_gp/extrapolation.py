"""Variance that grows with the distance from the data.

`Widening` is what the error bars gain between clusters of rows. `Extrapolation` has the terms that
formats 2 and 3 added to the first GP's variance, which a calibration now leaves at 0.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.blends import with_far_rows
from keras_nnip._core.distances import squared_distance_matrix
from keras_nnip._core.graphs import if_any
from keras_nnip._core.layout import Layout
from keras_nnip._core.rows import Rows

STEPS = 3


class Widening(NamedTuple):
    """A further sd, piecewise linear in the distance to the nearest point. Zeros give 0."""

    knots: tf.Tensor  # [STEPS + 1], ascending
    rises: tf.Tensor  # [STEPS, K], from each to the next

    def __call__(self, nearest: tf.Tensor) -> tf.Tensor:
        widths = tf.maximum(self.knots[1:] - self.knots[:-1], 1e-9)
        ramps = tf.clip_by_value((nearest - self.knots[:-1]) / widths, 0, 1)
        return tf.reduce_sum(ramps[..., None] * self.rises, 1)


def landmark_count(layout: Layout) -> int:
    """How many landmarks a file has room for, with the spare ones for `update`'s far rows."""
    own = max(layout.points, layout.smoother_points // 3)
    return own + max(own // 4, 16)


class Extrapolation(NamedTuple):
    """Its arrays are in standardised units, and all zeros change nothing."""

    landmarks: tf.Tensor  # [L, E]
    radius: tf.Tensor  # [], how far ordinary rows lie from the nearest
    slope: tf.Tensor  # [], the sd for each unit of distance beyond that
    usual_offset: tf.Tensor  # [K], the size of `μ_GP - f` on ordinary rows
    discount: tf.Tensor  # [K], the share of that which is the GP's error
    widening: Widening

    def variances(self, embedded: tf.Tensor) -> list[tf.Tensor]:
        """`(slope (D - radius)₊)²` and the widening's, for the distance `D` to a landmark."""

        def found() -> list[tf.Tensor]:
            squares = squared_distance_matrix(embedded, self.landmarks)
            distance = tf.sqrt(tf.maximum(tf.reduce_min(squares, 1, keepdims=True), 1e-30))
            beyond = self.slope * tf.nn.relu(distance - self.radius)
            return [tf.square(beyond), tf.square(self.widening(distance))]

        zeros = tf.zeros_like(embedded[:, :1])
        return if_any(self.slope, found, lambda: [zeros, zeros + tf.zeros_like(self.discount)])

    def discounted(self, offset: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        """`μ_GP - f`, less the part of a usual difference that is the GP's own error."""
        usual = self.usual_offset * scale
        return offset - self.discount * tf.minimum(tf.maximum(offset, -usual), usual)

    def with_rows(self, embedded: np.ndarray, rows: Rows) -> "Extrapolation":
        """Adds landmarks beside the rows beyond the radius, in up to half of the spare places."""
        if not self.slope:
            return self
        places = np.asarray(self.landmarks)
        used, count = np.r_[places[:1], places[np.any(places != places[0], 1)]], len(places)
        spare = (count - len(used) + 1) // 2
        found = with_far_rows(used, rows, embedded, spare, "landmarks", float(self.radius))
        # Copies of the first landmark change no distance.
        found = np.r_[found, np.repeat(found[:1], count - len(found), 0)]
        return self._replace(landmarks=tf.constant(found))
