"""Which rows to accept, for any error rate: Learn then Test (Angelopoulos et al., 2021).

The rows are ranked by doubt, and ever more of them are put to a binomial test of their error,
until one fails. One early mistake would end a single such sequence, so several start at ranks that
are fixed beforehand. They share the risk, and one that reaches the next hands its share on
(Wiens, 2003). A test passes exactly when Clopper and Pearson's bound is at most the error rate.
"""

import numpy as np
from scipy import special

from keras_nnip._conformal.histogram import Histogram
from keras_nnip._conformal.thresholds import Thresholds
from keras_nnip._core.rounding import with_margin

RISK = 0.1
TESTS = 256
_STARTS = np.array([1 / 40, 1 / 10, 1 / 4, 1 / 2, 1])
# Fewer rows than this can hardly pass a test at 5%.
_LEAST_START = 64


def fewest_rows(error: float) -> int:
    """With no mistake among them."""
    return int(np.ceil(np.log(RISK) / np.log1p(-error)))


def _error_bound(mistakes: np.ndarray, rows: np.ndarray, risk: np.ndarray) -> np.ndarray:
    bound = special.betaincinv(mistakes + 1, np.maximum(rows - mistakes, 1), 1 - risk)
    return np.where(mistakes < rows, bound, 1)


def acceptance(histogram: Histogram) -> Thresholds:
    """The greatest doubt to accept, at the level `1 - error`. The mistakes are cell 1."""
    wrong, doubts, weights, _ = histogram.bins()
    doubts, place = np.unique(doubts, return_inverse=True)
    tied = np.bincount(place, weights)
    rows, mistakes = np.cumsum(tied), np.cumsum(np.bincount(place, weights * wrong))
    n = rows[-1]
    starts = np.ceil(n * _STARTS[n * _STARTS >= min(_LEAST_START, n)])
    ranks = np.union1d(starts, np.ceil(np.linspace(starts[0], n, TESTS - len(starts))))
    tested, sequence = np.searchsorted(rows, ranks), np.searchsorted(starts, ranks, "right") - 1
    least_error = np.ones(len(ranks))
    for first in range(len(starts)):
        later = sequence >= first
        risk = RISK * (sequence[later] - first + 1) / len(starts)
        bounds = _error_bound(mistakes[tested[later]], rows[tested[later]], risk)
        least_error[later] = np.minimum(least_error[later], np.maximum.accumulate(bounds))
    # The margin must not reach rows that the test did not count.
    halfway = np.r_[(doubts[:-1] + doubts[1:]) / 2, np.inf] if histogram.stride == 1 else doubts
    limits = np.minimum(with_margin(doubts, tied), halfway)[tested]
    useful = least_error < np.minimum.accumulate(np.r_[least_error[1:], 1][::-1])[::-1]
    return Thresholds.padded(1 - least_error[useful], limits[useful], TESTS)
