"""Rows as the GP sees them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from keras_nnip._core.devices import on_cpu
from keras_nnip._core.linalg import cast
from keras_nnip._core.types import Array

_NARROW = 16
# The weight of a missing target's stand-in. It is not 0, so that every mean exists.
_STAND_IN_WEIGHT = 1e-9


class Query(NamedTuple):
    """Rows to predict at."""

    inputs: tf.Tensor  # [N, d], what the base kernel reads
    units: tf.Tensor  # [N, H], the last hidden layer
    mean: tf.Tensor  # [N, K], the network's output, or its logits
    others: tf.Tensor | None = None  # [N, J], the output's columns that are no prediction
    offsets: tf.Tensor | None = None  # [N, 3K]: the mean's rest, shift and factor
    shift: tf.Tensor | None = None  # [N, K], a classifier's offset, which is added to its logits

    @property
    def factor(self) -> tf.Tensor:
        return tf.split(self.offsets, 3, 1)[2]


class Rows(NamedTuple):
    """A `Query` with what is known of its outcomes.

    A target may be known only to lie above a `floor`. If it is missing, it is NaN and its floor is
    -inf. If it is censored, it equals its floor. `_inference/ranges.py` replaces both by stand-ins.
    """

    inputs: tf.Tensor
    units: tf.Tensor
    mean: tf.Tensor
    target: tf.Tensor  # [N, K], or [N, 1] for class numbers, or [N, 0] for none
    weight: tf.Tensor  # [N, 1]
    key: tf.Tensor  # [N], a hash of the row's raw data
    others: tf.Tensor | None = None
    offsets: tf.Tensor | None = None
    shift: tf.Tensor | None = None
    floor: tf.Tensor | None = None  # [N, K], a regression's; NaN where the target is exact
    worth: tf.Tensor | None = None  # [N, 1]: how much a censored target tells, beside an exact one

    @property
    def query(self) -> Query:
        return Query(self.inputs, self.units, self.mean, self.others, self.offsets, self.shift)

    @property
    def size(self) -> int:
        return int(self.key.shape[0])

    @property
    def missing(self) -> np.ndarray:
        """Which targets are missing. Like `exact` and `censored`, it is shaped like the target."""
        return np.isnan(self.target) if self.floor is None else np.isneginf(self.floor)

    @property
    def exact(self) -> np.ndarray:
        return ~self.missing if self.floor is None else np.isnan(self.floor)

    @property
    def censored(self) -> np.ndarray:
        return ~self.exact & ~self.missing

    @property
    def presence(self) -> np.ndarray:
        """How much each target tells, where an exact one tells 1. `[N, 1]` if none is missing."""
        worth = np.ones((self.size, 1)) if self.worth is None else np.asarray(self.worth)
        return np.where(self.missing, _STAND_IN_WEIGHT, worth) if self.missing.any() else worth

    @property
    def target_weight(self) -> np.ndarray:
        return np.asarray(self.weight) * self.presence

    @property
    def sum_weight(self) -> tf.Tensor:
        """Each row's weight in the sums that all outputs share."""
        return self.weight if self.worth is None else self.weight * self.worth

    def closest(self, values: Array | float) -> np.ndarray:
        """The targets, and where one is not exact, the point of its range nearest to `values`."""
        if self.floor is None:
            return np.asarray(self.target)
        return np.where(self.exact, self.target, np.maximum(self.floor, values))

    def informative(self) -> "Rows":
        """These rows, less those whose every target is missing."""
        kept = ~self.missing.all(1)
        return self.take(np.flatnonzero(kept)) if self.target.shape[1] and not kept.all() else self

    @classmethod
    def concat(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        return each_column(lambda *columns: tf.concat(columns, 0), *parts)

    def take(self, index: np.ndarray) -> "Rows":
        index = tf.constant(index, tf.int64)
        return each_column(lambda column: tf.gather(column, index), self)

    def part(self, start: int, stop: int) -> "Rows":
        if start == 0 and stop >= self.size:
            return self
        return each_column(lambda column: column[start:stop], self)

    def last(self, count: int) -> "Rows":
        """The last rows. They are the fairest to judge by, since the first choose the points."""
        return self.part(-count, self.size)

    def relative_weight(self) -> np.ndarray:
        """The weights `[N, 1]`, scaled to a mean of 1."""
        return self.weight.numpy() / self.weight.numpy().mean()

    def average(self, values: tf.Tensor) -> float:
        """The weighted mean over all the known targets."""
        values, weight = np.broadcast_arrays(np.asarray(values, float), self.target_weight)
        return float(np.average(values, weights=weight))

    def unlabelled(self) -> "Rows":
        return self._replace(target=self.target[:, :0], floor=None)

    def in_float64(self) -> "Rows":
        if self.weight.dtype == self.inputs.dtype == tf.float64:
            return self
        return cast(self._replace(key=None), tf.float64)._replace(key=self.key)


AnyRows = TypeVar("AnyRows", Query, Rows)


def each_column(function: Callable[..., tf.Tensor], *rows: AnyRows) -> AnyRows:
    """Applies `function` to the rows' inputs, then to their units, and so on. None stays."""
    kinds = zip(*rows, strict=True)
    return type(rows[0])(*(None if kind[0] is None else function(*kind) for kind in kinds))


def without_offsets(rows: AnyRows) -> AnyRows:
    """The rows, with only the trained part of the prediction as their mean."""
    return rows if rows.offsets is None else rows._replace(mean=tf.split(rows.offsets, 3, 1)[0])


def require_known(known: np.ndarray, among: str, least: int = 1) -> None:
    """Raises unless each output has enough exact targets. `among` names the rows counted."""
    for output in np.flatnonzero(known < max(least, 1))[:1]:
        count = f"only {known[output]} known targets" if known[output] else "no known target"
        raise ValueError(
            f"Output {output} has {count} in {among}: the rest are NaN or censored. Pass more rows "
            "that have it and fewer that do not, or leave it out with attach(network, columns=...)."
        )


def one_hot(target: tf.Tensor, classes: int) -> tf.Tensor:
    """Class numbers as one-hot rows. Targets that are probabilities already stay as they are."""
    if target.shape[1] == classes:
        return target
    return tf.cast(target == tf.range(classes, dtype=target.dtype), target.dtype)


def count_numbers(structure: object) -> int:
    return sum(leaf.shape.num_elements() for leaf in tf.nest.flatten(structure) if leaf is not None)


def weighted_mean(values: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """The mean over the rows. The `weight` is `[N, 1]`, or has the shape of the values."""
    return tf.reduce_sum(values * weight, 0) / tf.reduce_sum(weight, 0)


def average(values: Array, weight: Array) -> np.ndarray:
    """`weighted_mean` in NumPy, for the fits."""
    return np.sum(np.multiply(values, weight), 0) / np.sum(weight, 0)


@on_cpu
def row_keys(inputs: tf.Tensor, target: tf.Tensor, raw: bool) -> tf.Tensor:
    """A hash of each row. Files hold these, and only a CPU has the op that makes them."""
    if not raw and inputs.shape[1] > _NARROW:
        # A layer's last bits change with the batch size, and a row's key should not.
        inputs = tf.cast(tf.cast(inputs, tf.bfloat16), inputs.dtype)
    # NaN has many bit patterns.
    target = tf.where(tf.math.is_nan(target), tf.constant(np.inf, target.dtype), target)
    return tf.bitcast(tf.fingerprint(tf.concat([inputs, target], 1)), tf.int64)
