"""Which rows to take, for any error rate: Learn then Test (Angelopoulos et al., 2021).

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


def fewest_rows(error: float) -> int:
    """The fewest rows, with no mistake among them, that can show so low an error rate."""
    return int(np.ceil(np.log(RISK) / np.log1p(-error)))


def _error_bound(mistakes: np.ndarray, rows: np.ndarray, risk: np.ndarray) -> np.ndarray:
    """Clopper and Pearson's upper bound on the error rate, at a confidence of `1 - risk`."""
    bound = special.betaincinv(mistakes + 1, np.maximum(rows - mistakes, 1), 1 - risk)
    return np.where(mistakes < rows, bound, 1)


def _passed(
    mistakes: np.ndarray, doubts: np.ndarray, weights: np.ndarray, starts: np.ndarray, exact: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Levels `1 - error`, at most `TESTS`, and the greatest doubt to take at each.

    The rows come in a histogram's bins, which are `exact` unless they have been merged.
    """
    doubts, place = np.unique(doubts, return_inverse=True)
    tied = np.bincount(place, weights)
    rows, mistakes = np.cumsum(tied), np.cumsum(np.bincount(place, weights * mistakes))
    ranks = np.ceil(np.geomspace(starts[0], rows[-1], TESTS - len(starts)) - 1e-6)
    ranks = np.union1d(starts, ranks)
    tested, sequence = np.searchsorted(rows, ranks), np.searchsorted(starts, ranks, "right") - 1
    least_error = np.ones(len(ranks))
    for first in range(len(starts)):
        later = sequence >= first
        risk = RISK * (sequence[later] - first + 1) / len(starts)
        bounds = _error_bound(mistakes[tested[later]], rows[tested[later]], risk)
        least_error[later] = np.minimum(least_error[later], np.maximum.accumulate(bounds))
    # The margin must not reach rows that the test did not count.
    halfway = np.r_[(doubts[:-1] + doubts[1:]) / 2, np.inf] if exact else doubts
    limits = np.minimum(with_margin(doubts, tied), halfway)[tested]
    useful = least_error < np.minimum.accumulate(np.r_[least_error[1:], 1][::-1])[::-1]
    return 1 - least_error[useful], limits[useful]


def thresholds(
    histogram: Histogram, rates: np.ndarray, least_start: int, most_doubt: float = np.inf
) -> Thresholds:
    """The greatest doubt to take at each level, in one cell for each decision.

    The histogram has decision `d`'s right rows in cell `2d`, and its mistakes in `2d + 1`. `rates`
    are the shares of rows that each decision can be right on. They set where the tests start, so
    they must not come from these rows. No row here or later is taken beyond `most_doubt`.
    """
    cells, doubts, weights, _ = histogram.bins()
    ends = np.searchsorted(cells, 2 * np.arange(len(rates) + 1))
    keys, scores = [np.zeros(0)], [np.zeros(0)]
    for decision, own in enumerate(map(slice, ends, ends[1:])):
        if rows := weights[own].sum():
            starts = np.unique(np.ceil(rows * rates[decision] * _STARTS))
            starts = np.union1d(starts[starts >= least_start], max(starts[-1], least_start))
            bins = cells[own] % 2, doubts[own], weights[own]
            levels, limits = _passed(*bins, np.minimum(starts, rows), histogram.stride == 1)
            keys.append(decision + levels)
            scores.append(np.minimum(limits, most_doubt))
    return Thresholds.padded(np.concatenate(keys), np.concatenate(scores), TESTS * len(rates))
