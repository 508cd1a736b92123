"""Categories that no training row had, of which the network has learnt nothing.

An Embedding leaves their vectors as initialised, amid the trained ones, where no kernel could tell
them apart. So their ids come along, as the first columns of the inputs.

In one-hot columns, a new category sets a column that no training row had set, or none at all. No
names tell which columns belong together, so a group is some two-valued columns of which no training
row had two set.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.graphs import if_any
from keras_nnip._core.layout import Layout
from keras_nnip._core.recipe import RECIPE

GROUPS = 8  # those that matter most
_MOST_COLUMNS = 4096
_STEP = 0.25  # a constant column that moves by less is not set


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


def one_hot_columns(layout: Layout) -> int:
    """How many columns are searched for groups. It is 0 if they are too many to be a table."""
    return layout.inputs if layout.full and layout.inputs <= _MOST_COLUMNS else 0


def _groups(is_set: np.ndarray) -> list[list[int]]:
    """Puts each column, commonest first, in the first group with which it shares no row."""
    groups, taken = list[list[int]](), np.zeros((0, len(is_set)), bool)
    counts = is_set.sum(0)
    for column in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:
        free = np.flatnonzero(~taken[:, is_set[:, column]].any(1))
        if not len(free):
            groups, taken = [*groups, []], np.r_[taken, np.zeros((1, len(is_set)), bool)]
        place = free[0] if len(free) else -1
        groups[place].append(column)
        taken[place] |= is_set[:, column]
    return [group for group in groups if len(group) > 1]


class OneHot(NamedTuple):
    """The groups of one-hot columns. All zeros mean that there are none."""

    unset: tf.Tensor  # [d], a column's value where it is not set
    steps: tf.Tensor  # [d], half the way to its other value
    members: tf.Tensor  # [d, GROUPS + 1], 1 or 0; the last are the columns that were never set
    complete: tf.Tensor  # [GROUPS], 1 if every row had one of its columns set
    shares: tf.Tensor  # [GROUPS, K], of each output's variance that each group accounts for

    @classmethod
    def of(
        cls, inputs: np.ndarray, ids: int, output: Callable[[tf.Tensor], tf.Tensor]
    ) -> "OneHot | None":
        """Finds the groups, if any, and how much each matters to the network's `output`."""
        low, high = inputs.min(0), inputs.max(0)
        two_valued = np.all((inputs == low) | (inputs == high), 0) & (np.arange(len(low)) >= ids)
        is_set = (inputs > low) & two_valued
        # Only the largest are tried on the network, which bounds the time.
        groups = sorted(_groups(is_set), key=lambda group: -is_set[:, group].sum())[: 4 * GROUPS]
        if not groups:
            return None
        some = tf.constant(inputs[: RECIPE.rows.costly])
        shares = np.array([swapped_share(some, group, output) for group in groups])
        kept = np.argsort(-shares.sum(1), kind="stable")[:GROUPS]
        members = np.zeros((len(low), GROUPS + 1))
        for place, index in enumerate(kept):
            members[groups[index], place] = 1
        members[:, -1] = two_valued & (low == high)
        steps = np.where(low < high, (high - low) / 2, _STEP * np.maximum(np.abs(low) / 100, 1))
        complete = np.all(is_set @ members[:, :-1], 0).astype(float)
        shares = np.pad(shares[kept], [(0, GROUPS - len(kept)), (0, 0)])
        # Other columns' least values are those of single rows, which no file may hold.
        used = members.any(1)
        return cls._make(map(tf.constant, (low * used, steps * used, members, complete, shares)))

    def _is_set(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.abs(inputs - self.unset) > self.steps, inputs.dtype)

    def _new(self, inputs: tf.Tensor) -> tf.Tensor:
        """`[N, GROUPS]`: 1 where a row has none of a group's categories, nor the one left out."""
        has = tf.minimum(self._is_set(inputs) @ self.members, 1)
        return (1 - has[:, :-1]) * tf.maximum(self.complete, has[:, -1:])

    def unknown_share(self, inputs: tf.Tensor) -> tf.Tensor:
        """`[N, K]`: the share of each output's variance that is due to unseen categories."""
        zeros = tf.zeros_like(inputs[:, :1]) + tf.zeros_like(self.shares[0])
        return if_any(self.shares, lambda: self._new(inputs) @ self.shares, lambda: zeros)

    def made_new(self, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Gives each row a new category in one group, which is drawn by how much it matters."""
        members, unset, steps = map(np.asarray, (self.members, self.unset, self.steps))
        never = np.flatnonzero(members[:, -1])
        chances = np.sum(self.shares, 1) * np.maximum(self.complete, len(never) > 0)
        if not chances.any():
            return inputs
        group = rng.choice(GROUPS, len(inputs), p=chances / chances.sum())
        inputs = np.where(members.T[group] > 0, unset, inputs)
        if len(never):
            columns = rng.choice(never, len(inputs))
            inputs[np.arange(len(inputs)), columns] += steps[columns] / _STEP
        return inputs

    def newly_set(self, inputs: tf.Tensor) -> np.ndarray:
        """`[N, d]`: 1 where a column is set that never was."""
        return np.asarray(self._is_set(inputs) * self.members[:, -1])

    def having_seen(self, inputs: tf.Tensor) -> "OneHot":
        """A column that was never set joins the group in which enough of these rows lack one."""
        members = np.array(self.members)
        together = self.newly_set(inputs).T @ self._new(inputs).numpy() * np.any(self.shares, 1)
        for column in np.flatnonzero(together.max(1) >= RECIPE.rows.few):
            members[column] = np.eye(GROUPS + 1)[together[column].argmax()]
        return self._replace(members=tf.constant(members))
