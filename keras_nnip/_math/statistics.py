"""The sums over rows that the posterior needs. They add across batches and machines."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf


class Statistics(NamedTuple):
    """Weighted sums of the whitened features `φ` and the standardised targets, in float64."""

    gram: tf.Tensor  # [P, P], Σ w φφᵀ
    cross: tf.Tensor  # [P, K], Σ w φy
    squares: tf.Tensor  # [K], Σ w y²
    rows: tf.Tensor  # [], Σ w
    categories: tf.Tensor  # [V], positive for those that some row had

    @classmethod
    def of(cls, features: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor) -> "Statistics":
        root = tf.sqrt(weights)
        features, targets = features * root, targets * root
        return cls(
            gram=tf.matmul(features, features, transpose_a=True),
            cross=tf.matmul(features, targets, transpose_a=True),
            squares=tf.reduce_sum(tf.square(targets), 0),
            rows=tf.reduce_sum(weights),
            categories=tf.zeros([0], features.dtype),
        )

    def plus(self, other: "Statistics") -> "Statistics":
        return Statistics(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def times(self, factor: tf.Tensor) -> "Statistics":
        return Statistics(*(factor * total for total in self))


class Spectrum(NamedTuple):
    """The points' block of the statistics in its eigenbasis, where every ridge is diagonal."""

    values: tf.Tensor  # [M, 1]
    vectors: tf.Tensor  # [M, M]
    cross: tf.Tensor  # [M, K]
    squares: tf.Tensor  # [K]
    rows: tf.Tensor  # []

    @classmethod
    def of(cls, statistics: Statistics, size: int) -> "Spectrum":
        # LAPACK's divide and conquer is quicker than TensorFlow's QR iteration.
        values, vectors = np.linalg.eigh(np.asarray(statistics.gram)[:size, :size])
        arrays = (
            np.maximum(values, 0)[:, None],
            vectors,
            vectors.T @ statistics.cross.numpy()[:size],
        )
        return cls._make([*map(tf.constant, arrays), statistics.squares, statistics.rows])
