"""Rows as unit vectors: between learnt features, the angle tells more than the distance."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._math.linalg import squared_norm

# Wider rows are folded to this width, which changes a distance by about 3%.
MAX_WIDTH = 512


def direction_width(columns: int) -> int:
    return min(columns, MAX_WIDTH) + 1


class Place(NamedTuple):
    """Where rows lie."""

    inputs: tf.Tensor  # [N, D], the direction of the kernel's inputs
    units: tf.Tensor  # [N, U], that of the hidden units
    size: tf.Tensor  # [N, 1], the log of the inputs' length

    @classmethod
    def split(cls, side_by_side: np.ndarray, width: int) -> "Place":
        """Undoes `np.hstack`, for inputs that are `width` wide."""
        return cls(*map(tf.constant, np.split(side_by_side, [width, -1], 1)))


class Directions(NamedTuple):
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


def fit_directions(x: np.ndarray, scale: np.ndarray | float, lift: float) -> Directions:
    """For rows of mean squared length 1. A column that rests at zero, as a ReLU does, keeps it."""
    mean, variance = x.mean(0), x.var(0)
    origin = np.where(np.square(x.min(0)) <= variance, 0, mean)
    size = np.sqrt(np.sum((variance + np.square(mean - origin)) * np.square(scale)))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], x.shape[1])
    values = origin, signs * scale / (size if size > 1e-9 else 1), lift
    return Directions(*(tf.constant(value, tf.float64) for value in values))
