"""The blocks that `track` writes, and what an interval reads of them. `tracker.py` moves them."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._conformal.groups import KEY_LIMIT, place_among

# The two-sided levels at whose normal scores a margin is kept, for each side.
MARGIN_LEVELS = np.array([0, 0.2, 0.5, 0.8, 0.9, 0.95, 0.99, 0.998])
# A length is usual once so many calls have had it.
LONGEST_CALLS = 3


class Margins(NamedTuple):
    """A factor suits the tracked level. These are what other levels and sides need beyond it."""

    scores: Any  # [L], ascending normal scores
    extra: Any  # [K + 1, SIDES, L], added to those

    def at(self, score: Any, side: int, outputs: Any) -> tf.Tensor:
        """Linear between the scores that are kept, and constant beyond them."""
        extra, starts = tf.gather(self.extra[:, side], outputs), self.scores[:-1]
        beyond = tf.cast(score, tf.float64)[..., None] - starts
        passed = tf.clip_by_value(tf.math.divide_no_nan(beyond, self.scores[1:] - starts), 0, 1)
        return extra[..., 0] + tf.reduce_sum(passed * (extra[..., 1:] - extra[..., :-1]), -1)


class Tracking(NamedTuple):
    """While there is one, it replaces "conformal" in all but the sum's interval."""

    rows: Any  # [], how many outcomes have arrived
    lengths: Any  # [LONGEST_CALLS], ascending: the rows of the longest recent calls
    log_factors: Any  # [K + 1]: on the scale of `predictive()`, and last on that of the plain sum
    margins: Margins


class TrackedGroups(NamedTuple):
    """The same for each group of rows. A group with no outcomes has the overall factors."""

    keys: Any  # [G], ascending: the labels' keys, and then a number above any key
    rows: Any  # [G]
    lengths: Any  # [G, LONGEST_CALLS]
    log_factors: Any  # [G, K + 1]
    margins: Margins  # shared, since a group has too few outcomes to show its tails

    def with_groups(self, keys: np.ndarray) -> "TrackedGroups":
        """As new arrays, with a place for each of `keys`."""
        used, (room, width) = np.asarray(self.rows) > 0, self.log_factors.shape
        old_keys, *old = (np.asarray(each)[used] for each in self[:-1])
        if len(keys := np.union1d(old_keys, keys)) > room:
            raise ValueError(
                f"`track` would then follow {len(keys):,} groups, and a head with {width - 1:,} "
                f"outputs has room for {room:,}. Merge some groups. `calibrate` and `conformalize` "
                "forget those that it has followed so far."
            )
        keys = np.pad(keys, (0, room - len(keys)), constant_values=KEY_LIMIT)
        new = np.zeros(room), np.zeros((room, LONGEST_CALLS)), np.zeros((room, width))
        for array, values in zip(new, old, strict=True):
            array[np.searchsorted(keys, old_keys)] = values
        return TrackedGroups(keys, *new, self.margins)

    def find(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each key's place, and whether its group has factors of its own."""
        place, known = place_among(self.keys, keys)
        return place, known & (tf.gather(self.rows, place) > 0)

    def at(self, keys: tf.Tensor, outputs: Any, overall: tf.Tensor) -> tf.Tensor:
        """The log factors of these outputs, for the groups with these keys."""
        (place, known), flat = self.find(keys), tf.reshape(self.log_factors, [-1])
        own = tf.gather(flat, place * self.log_factors.shape[1] + tf.cast(outputs, place.dtype))
        return tf.where(known, own, overall)
