"""Recognises the inputs of training rows, in a table whose rows repeat.

Their errors differ in size from those of new inputs, but no distance to a few points could tell the
two apart. So each is filed under one random projection of it, and checked by another. Both are
plain arithmetic, which XLA and every export can do.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.layout import Entry, Layout

_CELLS, _PLACES = 2048, 8
_CELL_WIDTH = 1e-3  # in the projection's sds
_TOLERANCE = 1e-5  # well above what float32 does to a projection


class KnownInputs(NamedTuple):
    """All zeros know none."""

    centre: tf.Tensor  # [d], which float32 holds exactly
    directions: tf.Tensor  # [d, 2]
    checks: tf.Tensor  # [CELLS, PLACES], 0 where a place is empty
    log_factor: tf.Tensor  # [K], on the Normal's variance at these inputs

    @classmethod
    def entries(cls, layout: Layout) -> "KnownInputs":
        return cls(
            centre=Entry("known.centre", layout.inputs),
            directions=Entry("known.directions", layout.inputs, 2),
            checks=Entry("known.checks", _CELLS, _PLACES),
            log_factor=Entry("known.log_factor", layout.variances),
        )

    @classmethod
    def of(cls, inputs: np.ndarray, outputs: int) -> "KnownInputs":
        """Where a cell is full, the first of the different `inputs` have its places."""
        centre, sd = inputs.mean(0).astype("float32").astype(float), inputs.std(0)
        directions = np.random.default_rng(0).normal(size=(len(sd), 2)) / np.sqrt(len(sd))
        directions /= np.where(np.ptp(inputs, axis=0) > 0, sd, np.abs(centre) + 1)[:, None]
        checks, taken = np.zeros((_CELLS, _PLACES)), np.zeros(_CELLS, int)
        for place, check in (inputs - centre) @ directions:
            # Rounding may take a row over a cell's edge.
            ends = np.floor((place + np.array([-1, 1]) * _TOLERANCE) / _CELL_WIDTH) % _CELLS
            for cell in {int(end) for end in ends if taken[int(end)] < _PLACES}:
                checks[cell, taken[cell]] = 1 + abs(check)
                taken[cell] += 1
        return cls._make(map(tf.constant, (centre, directions, checks, np.zeros(outputs))))

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        """`[N, 1]`: 1 for a known input, and else 0."""
        projected = matmul(inputs - self.centre, self.directions)
        cell = tf.floor(projected[:, 0] / _CELL_WIDTH)
        cell = tf.cast(cell - _CELLS * tf.floor(cell / _CELLS), tf.int32)
        checks = tf.gather(self.checks, tf.clip_by_value(cell, 0, _CELLS - 1))
        gap = tf.reduce_min(tf.abs(checks - (1 + tf.abs(projected[:, 1:]))), 1, keepdims=True)
        return tf.cast(gap < _TOLERANCE, inputs.dtype)
