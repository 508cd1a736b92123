"""Novelty from five signals of an unknown input, on the scale of ordinary rows.

With `z` for a value standardised on ordinary rows, and `v` the GP's variance over its prior's,

    mix = z(z(input distance) + z(unit distance) + z(-max μ) + z(log v) / 4)
    score = smooth max(mix, z(log v) - 1.5, z(√length) - 3)
    novelty = (1 + softsign(min(score, z(distance to the rows from `update`)) - 3)) / 2

The distances are between directions, since for learnt features the angle tells more than the
distance. The second line lets a high variance or a great length flag a row by itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.linalg import squared_norm
from keras_nnip._novelty import clusters
from keras_nnip._novelty.clusters import Centres, Directions

# Wider rows are folded to this width, which changes a distance by about 3%.
MAX_WIDTH = 512
SIGNALS, SUMS = 6, 4
# These are read at prediction, so they are part of the saved format.
_HALFWAY_SCORE = 3.0
_LEAST_VARIANCE = 1e-6
# Among identical rows, rounding must not pass for a difference.
_LEAST_SPREADS = (1e-3, 1e-3, 1e-2, 5e-2, 1e-2, 1e-3)


def direction_width(columns: int) -> int:
    return min(columns, MAX_WIDTH) + 1


class Normaliser(NamedTuple):
    """`[S (x - origin), lift]` at length 1, where `S` scales the columns and folds them."""

    origin: tf.Tensor  # [d]
    scale: tf.Tensor  # [d], with random signs, so that folding keeps inner products on average
    lift: tf.Tensor  # [], gives a row at the origin a direction

    def _folded(self, x: tf.Tensor) -> tf.Tensor:
        x, columns = (x - self.origin) * self.scale, self.origin.shape[0]
        if columns <= MAX_WIDTH:
            return x
        folds = -(-columns // MAX_WIDTH)
        x = tf.pad(x, [(0, 0), (0, folds * MAX_WIDTH - columns)])
        return tf.reduce_sum(tf.reshape(x, [-1, folds, MAX_WIDTH]), 1)

    def __call__(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The directions, and the logs `[N, 1]` of the lengths that they had."""
        x = self._folded(x)
        x = tf.concat([x, tf.zeros_like(x[:, :1]) + self.lift], 1)
        squares = squared_norm(x) + 1e-12
        return x * tf.math.rsqrt(squares), tf.math.log(squares) / 2


def fit_normaliser(x: np.ndarray, scale: np.ndarray | float, lift: float) -> Normaliser:
    """Gives the rows a mean squared length of 1, and centres them.

    A column whose least value is about 0, as a ReLU's is, is not centred.
    """
    mean, variance = x.mean(0), x.var(0)
    origin = np.where(np.square(x.min(0)) <= variance, 0, mean)
    size = np.sqrt(np.sum((variance + np.square(mean - origin)) * np.square(scale)))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], x.shape[1])
    values = origin, signs * scale / (size if size > 1e-9 else 1), lift
    return Normaliser(*(tf.constant(value, tf.float64) for value in values))


def directions_of(
    normalisers: Sequence[Normaliser], inputs: tf.Tensor, units: tf.Tensor
) -> Directions:
    inputs, size = normalisers[0](inputs)
    return Directions(inputs, normalisers[1](units)[0], size)


def signals_of(
    centres: Centres, class_weights: tf.Tensor, directions: Directions, variance: tf.Tensor
) -> tf.Tensor:
    """The five signals, and the distance to the nearest centre, which scales that to added ones."""
    input_gaps, unit_gaps, gaps = centres.gaps(directions)
    columns = [
        clusters.soft_nearest(input_gaps),
        clusters.soft_nearest(unit_gaps),
        -tf.reduce_max(clusters.class_means(input_gaps, class_weights), 1, True),
        tf.math.log(variance + _LEAST_VARIANCE),
        tf.exp(directions.size / 2),
        clusters.nearest(gaps),
    ]
    return tf.concat(columns, 1)


class Standardiser(NamedTuple):
    """Turns signals into standard scores: one of their mix, and one of each of the last three."""

    weights: tf.Tensor  # [SIGNALS, SUMS]
    offsets: tf.Tensor  # [SUMS]

    @classmethod
    def of(
        cls, signals: np.ndarray, variance_weight: float, handicaps: tuple[float, float]
    ) -> "Standardiser":
        """From the signals of ordinary rows."""
        weights = np.diag(1 / np.hypot(signals.std(0), _LEAST_SPREADS))
        mix = weights @ [1, 1, 1, variance_weight, 0, 0]
        weights = np.c_[mix / max(np.std(signals @ mix), 1), weights[:, 3:]]
        return cls(
            tf.constant(weights), tf.constant(-signals.mean(0) @ weights - [0, *handicaps, 0])
        )

    @property
    def usual_distance(self) -> float:
        """From an ordinary row to its nearest centre. The last signal is that over √2."""
        return -(2**0.5) * float(self.offsets[-1] / self.weights[-1, -1])

    def novelty(self, signals: tf.Tensor, added: tf.Tensor | None = None) -> tf.Tensor:
        """`added` is the distance to the nearest centre of the rows from `update`."""
        sums = (matmul(signals, self.weights) + self.offsets)[:, :-1]
        most = tf.reduce_max(sums, 1, keepdims=True)
        score = most + tf.math.log(tf.reduce_sum(tf.exp(2 * (sums - most)), 1, keepdims=True)) / 2
        if added is not None:
            score = tf.minimum(score, added * self.weights[-1, -1] + self.offsets[-1])
        excess = score - _HALFWAY_SCORE
        return 0.5 + 0.5 * excess / (1 + tf.abs(excess))


class NoveltyScore(NamedTuple):
    normalisers: tuple[Normaliser, ...]  # of the kernel's inputs, and of the hidden units
    centres: Centres  # of the training rows
    class_weights: tf.Tensor  # [C, classes]
    added: Centres  # of the rows from `update`
    standardiser: Standardiser
    present: tf.Tensor  # [], 1; with 0, novelty is the GP's variance over its prior's
    left_out: tf.Tensor | None = None  # [n, 1], training rows' novelty if unseen; it is not saved

    def novelty(
        self, inputs: tf.Tensor, units: tf.Tensor, variance: tf.Tensor, just_added: bool = False
    ) -> tf.Tensor:
        """With `just_added`, each row is first taken out of the added centre that it is in."""
        directions = directions_of(self.normalisers, inputs, units)
        signals = signals_of(self.centres, self.class_weights, directions, variance)
        gaps = self.added.gaps(directions)[-1]
        if just_added:
            gaps = clusters.without_own_row(gaps, self.added.counts)
        return self.standardiser.novelty(signals, clusters.nearest(gaps))
