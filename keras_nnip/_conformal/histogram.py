"""Scores of any number of held-out rows, in bounded memory."""

import numpy as np

# A score's bin is `ceil(asinh(score) / _BIN)`: as fine as float32 near 1, and relative beyond.
_BIN = 2.0**-20
_BIN_BITS = 28
_LARGEST = 1e30
# With this many for each cell, merged bins add at most 0.4 points of coverage.
_MOST_BINS, _BINS_FOR_EACH_CELL = 2**19, 2**10

# Each bin's key, the weight of its scores, and their number.
Contents = tuple[np.ndarray, np.ndarray, np.ndarray]


class Histogram:
    """A sparse histogram for each of many numbered cells. It rounds every score up.

    When it is full its bins merge in pairs, so that neither order nor batching changes it.
    """

    def __init__(self, cells: int = 1) -> None:
        self._most_bins = max(_MOST_BINS, cells * _BINS_FOR_EACH_CELL)
        self.stride = 1  # how many of the finest bins make one
        self._parts: list[Contents] = [(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))]
        self._waiting = 0

    def add(self, cells: np.ndarray | int, scores: np.ndarray, weights: np.ndarray | float) -> None:
        """Counts scores in cells. The arguments broadcast, and scores of weight 0 are left out."""
        scores = np.clip(np.nan_to_num(scores, nan=_LARGEST), -_LARGEST, _LARGEST)
        bins = np.ceil(np.arcsinh(scores, dtype=float) / _BIN).astype(np.int64)
        keys = (np.asarray(cells, np.int64) << _BIN_BITS) + bins + 2 ** (_BIN_BITS - 1)
        weights = np.broadcast_to(weights, keys.shape)
        used = weights > 0
        self._include(keys[used], weights[used], np.ones(used.sum()))

    def reset(self, stride: int, contents: Contents) -> None:
        """Replaces the bins by the joined `contents` of several histograms, at their top stride."""
        self.stride, self._parts, self._waiting = stride, [], 0
        self._include(*contents)

    def _include(self, keys: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> None:
        self._parts.append((keys, weights, counts))
        self._waiting += len(keys)
        if self._waiting > self._most_bins:
            self.contents()

    def contents(self) -> Contents:
        """The bins in use, in order of cell and then of score."""
        if self._waiting:
            keys, weights, counts = map(np.concatenate, zip(*self._parts, strict=True))
            order = np.argsort(keys)
            keys = keys[order]
            while True:
                keys += -keys % self.stride
                starts = np.flatnonzero(np.diff(keys, prepend=-1))
                if len(starts) <= self._most_bins or self.stride * _BIN >= 1:
                    break
                self.stride *= 2
            weights, counts = (np.add.reduceat(each[order], starts) for each in (weights, counts))
            self._parts, self._waiting = [(keys[starts], weights, counts)], 0
        return self._parts[0]

    def bins(self) -> tuple[np.ndarray, ...]:
        """Each bin's cell, greatest score, weight and count."""
        keys, weights, counts = self.contents()
        bins = keys % 2**_BIN_BITS - 2 ** (_BIN_BITS - 1)
        return keys >> _BIN_BITS, np.sinh(bins * _BIN), weights, counts
