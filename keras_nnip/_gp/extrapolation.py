"""Terms that a regression's Normal adds to the GP's variance.

Far from the data a trend may change, however smooth it has been, so the sd grows with the distance.
Near the data, part of `μ_GP - f` may be the GP's own error and not the network's.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.blends import with_far_rows
from keras_nnip._core.distances import squared_distance_matrix
from keras_nnip._core.layout import Layout
from keras_nnip._core.rows import Rows
from keras_nnip._gp.widening import Widening


def landmark_counts(layout: Layout) -> tuple[int, int]:
    """How many the training rows get, and how many with spare ones for `update`'s far rows.

    They cost little, so there are more of them than of a few inducing points.
    """
    own = max(layout.points, layout.smoother_points // 3)
    return own, own + max(own // 4, 16)


def filled(landmarks: np.ndarray, count: int) -> tf.Tensor:
    """Padded to `count` with copies of the first landmark, which change no distance."""
    return tf.constant(np.r_[landmarks, np.repeat(landmarks[:1], count - len(landmarks), 0)])


class Extrapolation(NamedTuple):
    """In standardised units. All zeros change nothing."""

    landmarks: tf.Tensor  # [L, E]
    radius: tf.Tensor  # [], how far ordinary rows lie from the nearest
    slope: tf.Tensor  # [], the sd for each unit of distance beyond that
    usual_offset: tf.Tensor  # [K], the size of `μ_GP - f` on ordinary rows
    discount: tf.Tensor  # [K], the share of that which is the GP's error
    widening: Widening

    def distance(self, embedded: tf.Tensor) -> tf.Tensor:
        """`[N, 1]`: `D`, to the nearest landmark."""
        nearest = tf.reduce_min(squared_distance_matrix(embedded, self.landmarks), 1, keepdims=True)
        return tf.sqrt(tf.maximum(nearest, 1e-30))

    def variance(self, distance: tf.Tensor) -> tf.Tensor:
        """`(slope (D - radius)₊)²`."""
        return tf.square(self.slope * tf.nn.relu(distance - self.radius))

    @property
    def used(self) -> np.ndarray:
        places = np.asarray(self.landmarks)
        return np.r_[places[:1], places[np.any(places != places[0], 1)]]

    def discounted(self, offset: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        """`μ_GP - f`, less the part of a usual difference that is the GP's own error."""
        usual = self.usual_offset * scale
        return offset - self.discount * tf.minimum(tf.maximum(offset, -usual), usual)

    def with_rows(self, embedded: np.ndarray, rows: Rows) -> "Extrapolation":
        """With landmarks by the rows beyond the radius. They take up to half of the spare ones."""
        used, count = self.used, len(self.landmarks)
        spare = (count - len(used) + 1) // 2
        found = with_far_rows(used, rows, embedded, spare, "landmarks", float(self.radius))
        return self._replace(landmarks=filled(found, count))
