"""A bounded, uniform sample of a stream of rows, in which a row counts as often as it came.

A row's key gives it a number `u` from 0 to 1. If it came `c` times, its copies have the priorities
`(u + j) / c`, for `j` below `c`, and the sample is the copies of least priority. So it depends on
neither order, batching nor sharding, and a common row is never missed.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.rows import Rows

SAMPLE_SIZE = 4096
_TALLY_SIZE = 2**17
LEAST_KINDS = 16  # Fewer different rows may seem to go round again by chance.
# Merged copies hide how often rows repeat by nature. It is taken to be no more often than this.
_HIDDEN_REPEATS = 0.35


def _uniform(key: np.ndarray) -> np.ndarray:
    return np.asarray(key) / 2**64 + 0.5


def target_totals(rows: Rows) -> np.ndarray:
    """`[2, K]`: the weighted sums of each output's known targets or class's rows, and of 1."""
    target, weight = np.asarray(rows.target, float), np.asarray(rows.weight, float)[:, 0]
    outputs = rows.mean.shape[1]
    if target.shape[1] == outputs:
        return np.stack(np.broadcast_arrays(weight @ np.nan_to_num(target), weight @ rows.presence))
    classes = target[:, 0].astype(int) if target.shape[1] else np.zeros(len(weight), int)
    return np.stack([np.bincount(classes, weight, outputs), np.full(outputs, weight.sum())])


class Tally(NamedTuple):
    """How often each row came. Of very many different rows, it keeps those of least priority."""

    key: np.ndarray  # [D], ascending
    copies: np.ndarray  # [D]
    weight: np.ndarray  # [D], of all the copies together
    reach: float = 1.0  # every row whose `u` is at most this has been counted in full

    @classmethod
    def of(cls, key: np.ndarray, copies: np.ndarray, weight: np.ndarray, reach: float) -> "Tally":
        """Adds up entries, among which a key may come more than once."""
        # A stable sort is quick on entries that are nearly in order.
        order = np.argsort(key, kind="stable")
        key = key[order]
        starts = np.flatnonzero(np.r_[True, key[1:] != key[:-1]][: len(key)])
        columns = [key[starts], *(np.add.reduceat(v[order], starts) for v in (copies, weight))]
        if len(starts) > 2 * _TALLY_SIZE:
            priority = _uniform(columns[0]) / columns[1]
            reach = min(reach, np.partition(priority, _TALLY_SIZE)[_TALLY_SIZE])
            columns = [column[priority <= reach] for column in columns]
        return cls._make([*columns, reach])

    def find(self, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The copies of each key, or 0, and its place if it has any."""
        place = np.minimum(np.searchsorted(self.key, key), len(self.key) - 1)
        return self.copies[place] * (self.key[place] == np.asarray(key)), place

    def judges(self, key: np.ndarray) -> np.ndarray:
        """Whether each key would surely be here, had it come."""
        return _uniform(key) <= self.reach

    @property
    def counted(self) -> np.ndarray:
        """The copies of a fair share, `reach`, of the different rows."""
        return self.copies[self.judges(self.key)]


class Sample(NamedTuple):
    """A uniform sample of the rows seen. So is any run of its first or its last rows."""

    rows: Rows  # a row's copies all have their mean weight
    seen: int
    tally: Tally
    share: float = 1.0  # of the rows seen
    rounds: int = 1  # how often the whole table came; the tally and the rows are of one round
    is_merged: bool = False
    totals: np.ndarray | None = None  # the `target_totals` of all the rows seen, if they are known
    missing: np.ndarray = np.zeros(0)  # how many of each output's targets were missing

    @classmethod
    def of(cls, rows: Rows) -> "Sample":
        return Sampler.start(rows).sample()

    @property
    def is_whole(self) -> bool:
        return self.share == 1

    @property
    def distinct(self) -> int:
        """How many different rows were seen."""
        return min(round(len(self.tally.counted) / self.tally.reach), self.seen)

    def copies(self) -> np.ndarray:
        """`[N]`: how often each of its rows came."""
        return np.ones(self.rows.size) if self.is_merged else self.tally.find(self.rows.key)[0]

    def repeat_rate(self, last_key: int = 2**63 - 1) -> float:
        """The chance that a fresh row repeats one seen, which is that a row seen repeats another.

        It is of the rows with keys up to `last_key`: one common row there decides it.
        """
        copies = self.tally.counted[: np.searchsorted(self.tally.key, last_key, "right")]
        rate = copies[copies > 1].sum() / max(copies.sum(), 1)
        return float(min(rate, _HIDDEN_REPEATS) if self.is_merged else rate)

    def narrowed(self, rows: Rows) -> "Sample":
        """The sample with only these rows. The count of rows seen shrinks in proportion."""
        return self._replace(rows=rows, seen=round(self.seen * rows.size / self.rows.size))

    def merged(self, groups: np.ndarray | None = None) -> "Sample":
        """The sample with one heavier row for each group. By default a group is a row's copies."""
        labels = self.rows.key if groups is None else groups
        _, first, group = np.unique(labels, return_index=True, return_inverse=True)
        order = np.argsort(first)
        weight = np.bincount(group, np.ravel(self.rows.weight))[order, None]
        rows = self.rows.take(first[order])
        rows = rows._replace(weight=tf.constant(weight, rows.weight.dtype))
        return self._replace(rows=rows, is_merged=True)


class Sampler(NamedTuple):
    """A sample in the making: the different rows of least priority so far."""

    rows: Rows
    seen: int
    tally: Tally
    totals: np.ndarray
    missing: np.ndarray

    @classmethod
    def start(cls, rows: Rows) -> "Sampler":
        nothing = Tally(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))
        return cls(rows, 0, nothing, np.zeros(()), np.zeros(())).plus(rows)

    def plus(self, rows: Rows) -> "Sampler":
        missing, rows = self.missing + rows.missing.sum(0), rows.informative()
        new = np.asarray(rows.key), np.ones(rows.size), np.asarray(rows.weight, float)[:, 0]
        key, copies, weight = map(np.concatenate, zip(self.tally[:3], new, strict=True))
        tally = Tally.of(key, copies, weight, self.tally.reach)
        totals = self.totals + target_totals(rows)
        rows = Rows.concat([self.rows, rows]) if self.seen else rows
        return Sampler(rows, self.seen + len(new[0]), tally, totals, missing).thinned()

    def thinned(self) -> "Sampler":
        key, first = np.unique(self.rows.key, return_index=True)
        priority = _uniform(key) / np.maximum(self.tally.find(key)[0], 1)
        kept = first[np.argsort(priority, kind="stable")[:SAMPLE_SIZE]]
        return self._replace(rows=self.rows.take(kept))

    def sample(self) -> Sample:
        tally = self.tally
        rounds = (
            int(np.gcd.reduce(tally.copies.astype(int))) if len(tally.key) >= LEAST_KINDS else 1
        )
        tally, seen = tally._replace(copies=tally.copies / rounds), self.seen // rounds
        u, (copies, place) = _uniform(self.rows.key.numpy()), tally.find(self.rows.key)
        # Only these first copies can be drawn.
        most = np.minimum(np.ceil(copies * 3 * SAMPLE_SIZE / max(seen, 1)), copies).astype(int)
        row = np.repeat(np.arange(len(u)), most)
        priority = (u[row] + np.arange(len(row)) - (np.cumsum(most) - most)[row]) / copies[row]
        row = row[np.argsort(priority, kind="stable")[:SAMPLE_SIZE]]
        weight = (tally.weight[place] / copies)[row, None]
        rows = self.rows.take(row)._replace(weight=tf.constant(weight, self.rows.weight.dtype))
        share = rows.size / seen if seen else 1.0
        totals = None if share == 1 else self.totals
        return Sample(rows, self.seen, tally, share, rounds, totals=totals, missing=self.missing)
