"""Adaptive intervals, after Gibbs and Candès (2021): `log factor += rate (miss - (1 - level))`."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._conformal.groups import KEY_LIMIT, place_among
from keras_nnip._core.layout import Entry

RATE = 0.02
# Where no outcome can miss, as on a bound, the factor would otherwise shrink without end.
LEAST_FACTOR = 0.01
# A group has few outcomes, so its `n`-th has the rate `_GAIN / (n + _DELAY)`, until that is `RATE`.
# A rate that falls so makes the factor a running estimate of a quantile (Robbins and Monro, 1951).
_GAIN, _DELAY = 5.0, 10
_GROUP_NUMBERS = 2**15


class Tracking(NamedTuple):
    """While there is one, it replaces "conformal" in all but the sum's interval."""

    rows: Any  # [], how many outcomes have arrived
    log_factors: Any  # [K + 1]: on the scale of `predictive()`, and last on that of the plain sum

    @classmethod
    def entries(cls, outputs: int) -> "Tracking":
        return cls(Entry("rows"), Entry("log_factors", outputs + 1))


class TrackedGroups(NamedTuple):
    """The same for each group of rows. A group with no outcomes has the overall factors."""

    keys: Any  # [G], ascending: the labels' keys, and then a number above any key
    rows: Any  # [G]
    log_factors: Any  # [G, K + 1]

    @staticmethod
    def room(outputs: int) -> int:
        return max(_GROUP_NUMBERS // (outputs + 3), 1)

    @classmethod
    def entries(cls, outputs: int) -> "TrackedGroups":
        size = cls.room(outputs)
        return cls(
            Entry("keys", size), Entry("rows", size), Entry("log_factors", size, outputs + 1)
        )

    def with_groups(self, keys: np.ndarray) -> "TrackedGroups":
        """As new arrays, with a place for each of `keys`."""
        old = TrackedGroups(*(np.asarray(each)[np.asarray(self.rows) > 0] for each in self))
        keys, (room, width) = np.union1d(old.keys, keys), self.log_factors.shape
        if len(keys) > room:
            raise ValueError(
                f"`track` would then follow {len(keys):,} groups, and a head with {width - 1:,} "
                f"outputs has room for {room:,}. Merge some groups. `calibrate` and `conformalize` "
                "forget those that it has followed so far."
            )
        keys = np.pad(keys, (0, room - len(keys)), constant_values=KEY_LIMIT)
        new = TrackedGroups(keys, np.zeros(room), np.zeros((room, width)))
        place = np.searchsorted(keys, old.keys)
        new.rows[place], new.log_factors[place] = old.rows, old.log_factors
        return new

    def at(self, keys: tf.Tensor, outputs: Any, overall: tf.Tensor) -> tf.Tensor:
        """The log factors of these outputs, for the groups with these keys."""
        place, known = place_among(self.keys, keys)
        flat = tf.reshape(self.log_factors, [-1])
        own = tf.gather(flat, place * self.log_factors.shape[1] + tf.cast(outputs, place.dtype))
        return tf.where(known & (tf.gather(self.rows, place) > 0), own, overall)


def tracked(
    logs: np.ndarray,
    needed: np.ndarray,
    row: np.ndarray,
    level: float,
    groups: TrackedGroups | None = None,
    places: Any = None,
) -> np.ndarray:
    """The overall log factors after outcomes that needed the factors `[N, K]`, in time order.

    Entries with the same `row` are one sequence, which makes one step by its share of misses.
    The arrays of `groups` change in place. `places[row]` is a row's place among them.
    """
    needed, least = np.log(np.maximum(needed, LEAST_FACTOR / 2), dtype=float), np.log(LEAST_FACTOR)
    starts = np.flatnonzero(np.diff(row, prepend=-1))
    sequences = len(starts) < len(row)

    def step(logs: np.ndarray, needed: np.ndarray, rate: float) -> np.ndarray:
        missed = np.mean(needed > logs, 0) if sequences else needed > logs
        return np.maximum(logs + rate * (missed - (1 - level)), least)

    each_row = np.split(needed, starts[1:]) if sequences else needed
    for start, each in zip(starts, each_row, strict=True):
        if groups is not None:
            seen = groups.rows[place := places[row[start]]]
            own = groups.log_factors[place] if seen else logs
            groups.log_factors[place] = step(own, each, max(_GAIN / (seen + _DELAY), RATE))
            groups.rows[place] += 1
        logs = step(logs, each, RATE)
    return logs
