"""Recognises the inputs of training rows, in a table whose rows repeat.

Their errors differ in size from those of new inputs, but no distance to a few points could tell the
two apart. So each is filed under one random projection of it, and checked by another. Both are
rounded, which makes a short hash in plain arithmetic that XLA and every export can do.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.blends import BLENDED_ROWS

CELLS, PLACES = 2048, 8
_CELL_WIDTH = 1e-3  # in the projection's sds
_TOLERANCE = 1e-5  # well above what float32 does to a projection
_CHECK_DIGITS = 6
# Two projections pin down an input that varies in so few directions, or nearly.
_FEW_DIRECTIONS, _JUDGED_ROWS = 3, 256


class KnownInputs(NamedTuple):
    """All zeros know none."""

    centre: tf.Tensor  # [d], which float32 holds exactly
    directions: tf.Tensor  # [d, 2]
    checks: tf.Tensor  # [CELLS, PLACES], 0 where a place is empty
    log_factor: tf.Tensor  # [K], on the Normal's variance at these inputs

    @classmethod
    def of(cls, inputs: np.ndarray, group: np.ndarray, outputs: int) -> "KnownInputs":
        """Equal `inputs` share a `group`. Where a cell is full, the first have its places."""
        _, first, copies = np.unique(group, return_index=True, return_counts=True)
        inputs, copies = inputs[np.sort(first)], copies[np.argsort(first)]
        centre, sd = inputs.mean(0).astype("float32").astype(float), inputs.std(0)
        directions = np.random.default_rng(0).normal(size=(len(sd), 2)) / np.sqrt(len(sd))
        directions /= np.where(np.ptp(inputs, axis=0) > 0, sd, np.abs(centre) + 1)[:, None]
        checks, taken = np.zeros((CELLS, PLACES)), np.zeros(CELLS, int)
        standard = (inputs - inputs.mean(0)) * directions[:, 0]
        if np.linalg.matrix_rank(standard[:_JUDGED_ROWS], 1e-4) <= _FEW_DIRECTIONS:
            inputs = inputs[copies >= BLENDED_ROWS]
        for place, check in (inputs - centre) @ directions:
            # Rounding may take a row over a cell's edge.
            ends = np.floor((place + np.array([-1, 1]) * _TOLERANCE) / _CELL_WIDTH) % CELLS
            for cell in {int(end) for end in ends if taken[int(end)] < PLACES}:
                checks[cell, taken[cell]] = round(1 + abs(check), _CHECK_DIGITS)
                taken[cell] += 1
        return cls._make(map(tf.constant, (centre, directions, checks, np.zeros(outputs))))

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        """`[N, 1]`: 1 for a known input, and else 0."""
        projected = matmul(inputs - self.centre, self.directions)
        cell = tf.floor(projected[:, 0] / _CELL_WIDTH)
        cell = tf.cast(cell - CELLS * tf.floor(cell / CELLS), tf.int32)
        checks = tf.gather(self.checks, tf.clip_by_value(cell, 0, CELLS - 1))
        gap = tf.reduce_min(tf.abs(checks - (1 + tf.abs(projected[:, 1:]))), 1, keepdims=True)
        return tf.cast(gap < _TOLERANCE, inputs.dtype)
