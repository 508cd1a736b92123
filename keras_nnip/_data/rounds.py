"""Finds where a stream starts to go round again, from the order of its rows."""

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._backend import T
from keras_nnip._core.devices import on_cpu
from keras_nnip._core.sample import LEAST_KINDS, Sample

_MOST_ROWS = 2**23  # later rows are not looked at
_LEAST_RETURNS = 30  # rows that came once in a shuffled pass, and must have come back since
_SHORTEST_ECHO = 0.1  # the share of a pass that must have been repeated exactly
_LAST_STRETCH, _LEAST_LATE = 0.05, 3  # this last share of a pass must have so many new rows
_DISPERSION = 1.2  # the copies' variance over their mean. Random draws of equal rows give 1.


def _is_dense(leaf: object) -> bool:
    return isinstance(leaf, tf.Tensor | np.ndarray) and len(leaf.shape) > 0


@on_cpu
def row_hashes(batch: object) -> np.ndarray:
    leaves = list(filter(_is_dense, keras.tree.flatten(batch)))
    found = np.zeros(len(leaves[0]) if leaves else 0, np.int64)
    for leaf in (leaf for leaf in leaves if len(leaf) == len(found) > 0):
        found = 31 * found + tf.fingerprint(leaf).numpy().view(np.int64)[:, 0]
    return found


def first_rows(batch: T, count: int) -> T:
    return keras.tree.map_structure(lambda leaf: None if leaf is None else leaf[:count], batch)


def rows_in(batch: object) -> int:
    return next((len(leaf) for leaf in keras.tree.flatten(batch) if _is_dense(leaf)), 0)


def _pass_length(keys: np.ndarray) -> int | None:
    """The number of rows in one pass, if these hashes of rows show more than one pass."""
    first = np.unique(keys, return_index=True)[1]
    if len(first) < LEAST_KINDS:
        return None
    # A pass ends after the last new row, where the next rows are the first ones over again.
    end, sums = first.max() + 1, np.r_[0, np.cumsum(keys)]
    lengths = np.arange(end, int(len(keys) / (1 + _SHORTEST_ECHO)) + 1)
    echo = np.minimum(lengths, len(keys) - lengths)
    if len(exact := lengths[sums[lengths + echo] - sums[lengths] == sums[echo]]):
        # Common rows let a slightly short length fit too, so prefer one that repeats in order.
        in_order = (n for n in exact[:64] if np.array_equal(keys[n:], keys[:-n]))
        return int(next(in_order, exact[0]))
    # In under two shuffled passes, new rows stop suddenly, and then those seen once come back.
    kinds, copies = np.unique(keys[:end], return_counts=True)
    alone = kinds[copies == 1]
    late = np.sum(first >= (1 - _LAST_STRETCH) * end)
    sudden = late >= max(_LAST_STRETCH * len(alone) / 2, _LEAST_LATE)
    return int(end) if sudden and np.isin(alone, keys[end:]).sum() >= _LEAST_RETURNS else None


class Rounds:
    """Hashes the rows of a stream's batches as they come, to find the length of one pass."""

    def __init__(self) -> None:
        self.rows, self._keys, self._looked = 0, [np.zeros(0, np.int64)], 0
        self._length: int | None = None

    def add(self, batch: object) -> None:
        if self.rows < _MOST_ROWS:
            self._keys.append(row_hashes(batch))
        self.rows += rows_in(batch)

    def length(self, lag: float = 0) -> int | None:
        """The rows of one pass. It looks again once the rows have grown by the share `lag`."""
        if len(self._keys) > 1 and self.rows > (1 + lag) * self._looked:
            self._keys, self._looked = [np.concatenate(self._keys)], self.rows
            self._length = _pass_length(self._keys[0])
        return self._length


def as_one_pass(sample: Sample) -> Sample:
    """Corrects the sample of a stream that has no clear passes, such as one of random draws.

    If most rows came several times, and all about equally often, then each counts once.
    """
    copies = sample.tally.counted
    seen, missing = sample.seen // sample.rounds, sample.missing / sample.rounds
    sample = sample._replace(seen=seen, rounds=1, missing=missing)
    if sample.repeat_rate() < 0.5 or copies.var() > _DISPERSION * copies.mean():
        return sample
    return sample.merged()._replace(seen=sample.distinct, missing=missing * sample.distinct / seen)
