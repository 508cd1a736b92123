"""Split conformal prediction: a new score is at most the `⌈level (n + 1)⌉`-th of `n` held-out ones.

Where the rows are sequences, each has a weight of 1, shared among its positions (Lee, Barber and
Willett, 2023). The level then holds for the share of a new sequence's positions, on average.
Long sequences may be the harder ones, so a threshold must also cover that share of all positions.

Without that last rule, and with a row's true labels as its positions, this is conformal risk
control (Angelopoulos et al., 2022) of the share of a row's labels that its set misses.

For another mix of rows, each has a weight of at most 1, and `n` is their sum. That is weighted
conformal prediction (Tibshirani et al., 2019), with the greatest weight for every new row's.
"""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._conformal.histogram import Histogram
from keras_nnip._core.rounding import with_margin
from keras_nnip._core.types import Array

# So that 0.9 of 10 is 9, whichever way it was rounded.
_LEVEL_TOLERANCE = 1e-12
UNUSED = 1e15
# Where a cell has no room for all its scores, these levels stay exact, the first ones first.
_ROUND_LEVELS = np.array(
    list(
        dict.fromkeys(
            [900, 950, 990, 800, 500, 975, 995, 999, 980, *range(950, 0, -50), *range(990, 0, -10)]
        )
    )
)
FEWEST_RANKS = 6
# A cell of all rows may keep this many times as many ranks as one of a group.
_OVERALL_CLAIM = 4
# Where rows have weights, or split theirs among their labels, ranks come in parts of a row.
_PARTS = 1000


def rows_needed(level: float) -> int:
    """The least `n` with `⌈level (n + 1)⌉ ≤ n`."""
    level -= _LEVEL_TOLERANCE
    return max(1, math.ceil(level / (1 - level)))


def count_below(ascending: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """How many entries are less than each value."""
    if tf.executing_eagerly():
        return tf.reshape(tf.searchsorted(ascending, tf.reshape(values, [-1])), tf.shape(values))
    # LiteRT and ONNX lack `searchsorted`, and XLA's compares every pair.
    size = ascending.shape[0]

    def halve(count: tf.Tensor, step: tf.Tensor | int) -> tuple[tf.Tensor, tf.Tensor | int]:
        further = tf.minimum(count + step, size)
        return tf.where(tf.gather(ascending, further - 1) < values, further, count), step // 2

    state = tf.zeros_like(values, tf.int32), 2 ** (size.bit_length() - 1)
    if tf.get_static_value(ascending) is None:
        # Unrolled, it would take XLA seconds to compile.
        return tf.while_loop(lambda _, step: step > 0, halve, state)[0]
    while state[1]:
        state = halve(*state)
    return state[0]


def kept_ranks(rows: float, room: int, parts: int = 1) -> np.ndarray:
    """Which ranks of `rows × parts` to keep in `room`: round levels, the tail, and an even grid."""
    at_round_levels = np.ceil(_ROUND_LEVELS[: room - 1] * (rows + 1) * parts / 1000 - 1e-6)
    if (rows := int(rows * parts + 1e-6)) <= room:
        return np.arange(1, rows + 1)
    spare = (room - 1 - len(at_round_levels)) // 2
    tail, even = rows + 1 - np.geomspace(1, rows, spare), np.linspace(1, rows, spare)
    return np.unique(np.r_[rows, at_round_levels, tail, even].round().clip(1, rows)).astype(int)


def _reaching(
    cumulative: np.ndarray, first: np.ndarray, end: np.ndarray, share: np.ndarray
) -> np.ndarray:
    """The first bin, from `first` up to `end`, by which a cell has this share of its total."""
    # The weights of a sequence sum to 1 only up to rounding.
    wanted = cumulative[first] + share * (cumulative[end] - cumulative[first]) - 1e-6
    return np.minimum(np.searchsorted(cumulative, wanted), end) - 1


class NoRoomError(ValueError):
    """There are too many cells to keep even the commonest levels of each."""


class Thresholds(NamedTuple):
    """A table of quantiles: scores, each with the highest level that it serves in its cell."""

    keys: Array  # [size], ascending: the cell's number plus that level
    scores: Array  # [size]

    @staticmethod
    def spare(size: int, overall: int) -> int:
        """The room left for the groups, once the `overall` cells have the least they need."""
        return size - overall * _OVERALL_CLAIM * FEWEST_RANKS

    @classmethod
    def padded(cls, keys: np.ndarray, scores: np.ndarray, size: int) -> "Thresholds":
        """The table of these entries, sorted and filled up to `size`."""
        order, spare = np.argsort(keys), np.full(size - len(keys), UNUSED)
        return cls(np.r_[keys[order], spare], np.r_[scores[order], spare])

    @classmethod
    def of(
        cls,
        histogram: Histogram,
        size: int,
        wanted: Callable[[np.ndarray], np.ndarray] | None = None,
        overall: int = 0,
        weighted: bool = False,
    ) -> "Thresholds":
        """Each cell's order statistics: the `r`-th of `n` scores serves the level `r / (n + 1)`.

        Large cells keep only some ranks, so that all fit in `size`. The first `overall` cells are
        those of all rows, and keep more. `wanted(cells)` says which cells to keep at all. A
        threshold covers its share of both the weights and the counts, or if `weighted` the weights.
        """
        bins, parts = histogram.bins(), _PARTS if weighted else 1
        cells, scores, weights, counts = (b[wanted(bins[0])] for b in bins) if wanted else bins
        starts = np.flatnonzero(np.diff(cells, prepend=-1))
        ends = np.r_[starts[1:], len(cells)]
        rows = np.add.reduceat(weights, starts).round(6 if weighted else 0)
        claims = np.where(cells[starts] < overall, _OVERALL_CLAIM, 1)
        # The most ranks that every cell can be allowed.
        room = bisect.bisect(
            range(1, size + 1), size, key=lambda r: np.minimum(rows * parts, claims * r).sum()
        )
        if room < FEWEST_RANKS:
            raise NoRoomError
        scores = with_margin(scores, counts)
        to_cover = [weights] if weighted else [weights, counts]
        cumulative = [np.r_[0, np.cumsum(each)] for each in to_cover]
        keys, quantiles = [], []
        for n, claim in np.unique(np.c_[rows, claims], axis=0):
            alike = (rows == n) & (claims == claim)
            ranks = kept_ranks(n, int(claim) * room, parts) / parts
            first, end = starts[alike, None], ends[alike, None]
            at = np.max([_reaching(each, first, end, ranks / n) for each in cumulative], 0)
            quantiles.append(np.maximum.accumulate(scores[at], 1).ravel())
            keys.append((cells[first] + ranks / (n + 1)).ravel())
        return cls.padded(np.concatenate(keys), np.concatenate(quantiles), size)

    def at(self, cells: Array | int, level: Array | float, otherwise: float = np.inf) -> tf.Tensor:
        """Each cell's quantile at its least level of `level` or more, or else `otherwise`."""
        cells = tf.cast(cells, tf.float64)
        level = tf.convert_to_tensor(level, tf.float64)
        wanted = cells + tf.maximum(level - _LEVEL_TOLERANCE, 1e-8)
        place = tf.minimum(count_below(self.keys, wanted), self.keys.shape[0] - 1)
        key = tf.gather(self.keys, place)
        served = (key >= wanted) & (key < cells + 1)
        return tf.where(served, tf.gather(self.scores, place), tf.constant(otherwise, tf.float64))
