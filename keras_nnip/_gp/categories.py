"""Categories that no training row had.

An Embedding leaves their vectors as initialised, amid the trained ones, where no kernel could tell
them apart. So their ids come along, as the first columns of the inputs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.arithmetic import matmul


class Slot(NamedTuple):
    """One id of a row."""

    vocabulary: range  # its ids' places among those of all Embedding layers
    strays: range  # its out-of-vocabulary ids, which never count as seen
    columns: slice  # its vector's place in the inputs
    learnt: bool = True  # from these rows, rather than trained elsewhere and frozen
    vectors: Callable[[np.ndarray], tf.Tensor] = tf.identity  # looks ids up, during calibration


def vocabulary_size(slots: Sequence[Slot]) -> int:
    return max((slot.vocabulary.stop for slot in slots), default=0)


class Categories(NamedTuple):
    offsets: tf.Tensor  # [C], where each slot's vocabulary starts
    shares: tf.Tensor  # [C, K], of each output's variance that each slot accounts for
    unseen: tf.Tensor  # [V], 1 or 0

    def places(self, inputs: tf.Tensor) -> tf.Tensor:
        places = tf.cast(inputs[:, : self.offsets.shape[0]] + self.offsets, tf.int32)
        return tf.clip_by_value(places, 0, self.unseen.shape[0] - 1)

    def counts(self, inputs: tf.Tensor) -> tf.Tensor:
        places = self.places(inputs)
        ones = tf.ones_like(places, inputs.dtype)
        return tf.math.unsorted_segment_sum(ones, places, self.unseen.shape[0])

    def given(self, slots: Sequence[Slot], counts: tf.Tensor) -> "Categories":
        """Marks the ids that have `counts` as seen. An out-of-vocabulary id always stays new."""
        unseen = counts.numpy() == 0
        for slot in slots:
            own = unseen[slot.vocabulary.start : slot.vocabulary.stop]
            own &= slot.learnt
            own[slot.strays.start : slot.strays.stop] = True
        return self._replace(unseen=tf.constant(unseen.astype("float64")))

    def unknown_share(self, inputs: tf.Tensor) -> tf.Tensor:
        """`[N, K]`: the share of each output's variance that is due to unseen categories."""
        return matmul(tf.gather(self.unseen, self.places(inputs)), self.shares)


def swapped_share(
    inputs: tf.Tensor, columns: slice | list[int], output: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """The share `[K]` of each output's variance that is due to these columns.

    It is half the mean squared change when rows swap them, over the variance.
    """
    usual, swapped = output(inputs), np.array(inputs)
    swapped[:, columns] = np.roll(swapped[:, columns], 1, 0)
    change = tf.reduce_mean(tf.square(output(tf.constant(swapped)) - usual), 0)
    return tf.math.divide_no_nan(change, 2 * tf.math.reduce_variance(usual, 0))


def fit_categories(
    slots: Sequence[Slot],
    inputs: tf.Tensor,
    output: Callable[[tf.Tensor], tf.Tensor],
    variances: int,
) -> Categories | None:
    """Measures how much each id matters. Classes share one variance, so they get their average."""
    if not slots:
        return None
    shares = tf.stack([swapped_share(inputs, slot.columns, output) for slot in slots])
    shares = tf.reduce_mean(shares, 1, keepdims=True) if variances == 1 else shares
    offsets = tf.constant([slot.vocabulary.start for slot in slots], tf.float64)
    unseen = tf.ones([vocabulary_size(slots)], tf.float64)
    return Categories(offsets, shares, unseen)
