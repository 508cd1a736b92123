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
# Fewer possible inputs than 2 to this power could all be tried against the hashes.
_SAFE_BITS, _FEW_VALUES, _BITS_OF_A_NUMBER = 40, 64, 17


class KnownInputs(NamedTuple):
    """A hash table of inputs. All zeros give an empty one."""

    centre: tf.Tensor  # [d], which float32 holds exactly
    directions: tf.Tensor  # [d, 2]
    checks: tf.Tensor  # [CELLS, PLACES], 0 where a place is empty
    log_factor: tf.Tensor  # [K], on the Normal's variance at these inputs

    @classmethod
    def of(cls, inputs: np.ndarray, outputs: int) -> "KnownInputs":
        centre, sd = inputs.mean(0).astype("float32").astype(float), inputs.std(0)
        directions = np.random.default_rng(0).normal(size=(len(sd), 2)) / np.sqrt(len(sd))
        directions /= np.where(np.ptp(inputs, axis=0) > 0, sd, np.abs(centre) + 1)[:, None]
        empty = cls._make(map(tf.constant, (centre, directions, 0, np.zeros(outputs))))
        return empty.of_only(inputs)

    def of_only(self, inputs: np.ndarray) -> "KnownInputs":
        """The table of these different `inputs`. Those that find their cell full are left out."""
        checks, taken = np.zeros((CELLS, PLACES)), np.zeros(CELLS, int)
        for place, check in (inputs - np.asarray(self.centre)) @ np.asarray(self.directions):
            # Rounding may take a row over a cell's edge.
            ends = np.floor((place + np.array([-1, 1]) * _TOLERANCE) / _CELL_WIDTH) % CELLS
            for cell in {int(end) for end in ends if taken[int(end)] < PLACES}:
                checks[cell, taken[cell]] = round(1 + abs(check), _CHECK_DIGITS)
                taken[cell] += 1
        return self._replace(checks=tf.constant(checks))

    def for_files(self, inputs: np.ndarray) -> "KnownInputs":
        """Drops the rare `inputs` if a search could undo their hashes. They then count as new."""
        values = 1 + np.count_nonzero(np.diff(np.sort(inputs, 0), axis=0), 0)
        if np.where(values > _FEW_VALUES, _BITS_OF_A_NUMBER, np.log2(values)).sum() >= _SAFE_BITS:
            return self
        inputs, copies = np.unique(inputs, return_counts=True, axis=0)
        return self.of_only(inputs[copies >= BLENDED_ROWS])

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        """`[N, 1]`: 1 for a known input, and else 0."""
        projected = matmul(inputs - self.centre, self.directions)
        cell = tf.floor(projected[:, 0] / _CELL_WIDTH)
        cell = tf.cast(cell - CELLS * tf.floor(cell / CELLS), tf.int32)
        checks = tf.gather(self.checks, tf.clip_by_value(cell, 0, CELLS - 1))
        gap = tf.reduce_min(tf.abs(checks - (1 + tf.abs(projected[:, 1:]))), 1, keepdims=True)
        return tf.cast(gap < _TOLERANCE, inputs.dtype)
