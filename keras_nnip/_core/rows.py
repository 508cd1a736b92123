"""Rows as the GP sees them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.devices import on_cpu

_NARROW = 16


class Query(NamedTuple):
    """Rows to predict at."""

    inputs: tf.Tensor  # [N, d], what the base kernel reads
    units: tf.Tensor  # [N, H], the last hidden layer
    mean: tf.Tensor  # [N, K], the network's output, or its logits


class Rows(NamedTuple):
    """A `Query` with what is known of its outcomes."""

    inputs: tf.Tensor
    units: tf.Tensor
    mean: tf.Tensor
    target: tf.Tensor  # [N, K], or [N, 1] for class numbers, or [N, 0] for none
    weight: tf.Tensor  # [N, 1]
    key: tf.Tensor  # [N], a hash of the row's raw data

    @property
    def size(self) -> int:
        return int(self.key.shape[0])

    @classmethod
    def concat(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        return cls(*(tf.concat(columns, 0) for columns in zip(*parts, strict=True)))

    def take(self, index: np.ndarray) -> "Rows":
        return Rows(*(tf.constant(np.asarray(column)[index]) for column in self))

    def part(self, start: int, stop: int) -> "Rows":
        if start == 0 and stop >= self.size:
            return self
        return Rows(*(column[start:stop] for column in self))

    def last(self, count: int) -> "Rows":
        """Points and metrics are chosen among a sample's first rows, so these are the fairest."""
        return self.part(-count, self.size)

    def relative_weight(self) -> np.ndarray:
        """`[N, 1]`, with a mean of 1."""
        return self.weight.numpy() / np.mean(self.weight)

    def average(self, values: tf.Tensor) -> float:
        """The weighted mean over the rows, and the plain one over the columns."""
        return float(tf.reduce_mean(weighted_mean(tf.cast(values, self.weight.dtype), self.weight)))

    def unlabelled(self) -> "Rows":
        return self._replace(target=self.target[:, :0])

    def in_float64(self) -> "Rows":
        if self.weight.dtype == self.inputs.dtype == tf.float64:
            return self
        return Rows._make([*(tf.cast(column, tf.float64) for column in self[:-1]), self.key])


def weighted_mean(values: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values * weight, 0) / tf.reduce_sum(weight)


@on_cpu
def row_keys(inputs: tf.Tensor, target: tf.Tensor, raw: bool) -> tf.Tensor:
    """A hash of each row. Files hold these, and only a CPU has the op that makes them."""
    if not raw and inputs.shape[1] > _NARROW:
        # A layer's last bits change with the batch size, and a row's key should not.
        inputs = tf.cast(tf.cast(inputs, tf.bfloat16), inputs.dtype)
    return tf.bitcast(tf.fingerprint(tf.concat([inputs, target], 1)), tf.int64)
