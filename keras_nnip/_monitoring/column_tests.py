"""Tests a batch against the `Sketch` of the training rows, column by column."""

from typing import NamedTuple

import numpy as np
from scipy import special

from keras_nnip._core import two_sample
from keras_nnip._core.recipe import RECIPE
from keras_nnip._sketch.columns import Sketch

# The reference's own error is the same for every batch, and a large batch would meet an unlucky
# one with an alarm every time. So a batch counts for no more rows than the reference, or this.
_ALWAYS_COUNTED = 500
# A value still ties with a quantile that it misses by these shares of its size and of the column's
# spread, or by float16's rounding.
_OF_SIZE, _OF_SPREAD = 1.5e-4, 3e-3


class Verdict(NamedTuple):
    """The result of each column's test."""

    p_value: np.ndarray
    score: np.ndarray  # the test's statistic, which orders p-values that have rounded to 0
    usual: np.ndarray  # [d, 2Q], the reference's shares


def counted(reference: float, batch: float) -> float:
    return min(batch, max(reference, _ALWAYS_COUNTED))


class Counts:
    """A batch's rows below each of a sketch's thresholds.

    Rounding moves all the rows that tie on a quantile across its thresholds at once, which is no
    drift. So the rows are also counted with looser ties, which a column keeps if they fit better.
    """

    def __init__(self, sketch: Sketch, least_spread: float = 0.0) -> None:
        """A column's spread counts as at least `least_spread`."""
        quantiles, tied = sketch.quantiles, np.diff(sketch.most)[:, ::2] >= RECIPE.shares.tail
        with np.errstate(over="ignore"):
            rounding = np.nan_to_num(np.abs(quantiles.astype(np.float16) - quantiles), posinf=0)
        spread = np.maximum(np.ptp(quantiles, axis=1)[:, None], least_spread)
        slack = rounding + _OF_SIZE * np.abs(quantiles) + _OF_SPREAD * spread
        # Where several quantiles are one value, only the first has the rows that tie on it.
        tied |= np.diff(quantiles, prepend=np.nan) == 0
        self._sketch, self._loosened = sketch, np.flatnonzero(tied.any(1))
        loose = sketch._replace(slack=sketch.slack + slack * tied)
        self._loose = Sketch._make([*(each[self._loosened] for each in loose[:-1]), loose.rows])
        self._below, self._loosely = np.zeros(sketch.least.shape), np.zeros(self._loose.least.shape)

    def add(self, values: np.ndarray) -> None:
        self._below += self._sketch.below(values)
        if len(self._loosened):
            self._loosely += self._loose.below(values[:, self._loosened])

    def _loose_shares(self, rows: int) -> np.ndarray:
        """Quantiles that tie loosely with each other share their rows as they did in training."""
        (quantiles, slack, _, usual, _), found = self._loose, self._loosely / rows
        apart = (quantiles + slack)[:, :-1] < (quantiles - slack)[:, 1:]
        for column, runs in enumerate(np.cumsum(np.pad(apart, [(0, 0), (1, 0)]), 1).repeat(2, 1)):
            first, last = np.searchsorted(runs, runs), np.searchsorted(runs, runs, "right") - 1
            was, now = usual[column], found[column]
            place = (was - was[first]) / np.maximum(was[last] - was[first], 1e-12)
            found[column] = now[first] + place * (now[last] - now[first])
        return found

    def shares(self, rows: int) -> np.ndarray:
        """`[d, 2Q]`: the share of the `rows` that lie below each threshold."""
        found, loose = self._below / rows, self._loose
        both = np.stack([found[self._loosened], self._loose_shares(rows)])
        strictly, loosely = np.sum((both - np.clip(both, loose.least, loose.most)) ** 2, 2)
        found[self._loosened] = np.where((loosely < strictly)[:, None], both[1], both[0])
        return found


def compare(sketch: Sketch, found: np.ndarray, m: float, n: float, ids: int = 0) -> Verdict:
    """Tests the shares `found` of `n` rows against the sketch's `m` rows.

    The first `ids` columns hold categories' ids.
    """
    usual, n = np.clip(found, sketch.least, sketch.most), counted(m, n)
    gap_p, score = two_sample.largest_gap(usual, found, m, n)
    rank_p = 2 * special.ndtr(-np.abs(two_sample.rank_score(usual, found, m, n)))
    p_value = np.minimum(2 * np.minimum(gap_p, rank_p), np.maximum(gap_p, rank_p))  # Simes' rule
    for i in range(ids):
        # Each id is tested alone. Their order means nothing, or is fitted to the training rows.
        own = [np.maximum(shares[i, 1::2] - shares[i, ::2], 0) for shares in (usual, found)]
        scores = np.abs(two_sample.share_scores(own[0], own[1], m, n))[own[0] + own[1] > 0]
        p_value[i] = two_sample.simes(2 * special.ndtr(-scores))
        score[i] = scores.max(initial=0)
    return Verdict(np.minimum(p_value, 1), score, usual)
