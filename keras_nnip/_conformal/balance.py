"""Weights under which held-out rows are like a population, and where no weights can make them so.

It is raking (Deming and Stephan, 1940) by one cut of one column at a time: that at which the shares
of rows differ most surely. So a small segment gets its own weight, and chance differences get none.
"""

import numpy as np
from scipy import sparse

from keras_nnip._core import two_sample

_LEVELS = np.arange(1, 32) / 32  # each sample's quantiles are the cuts
_LEAST_SIDE = 8  # of the held-out rows, on each side of a cut
_FIRST_P_VALUE, _LATER_SCORE = 0.05, 1.5  # to cut a column at all, and to cut it again
_MOST_STEPS = 200
_APART = 0.25  # A row lies apart if no held-out value is within this many sds of it.
# Chance explains a share of rows in one gap of up to `_CHANCE_GAP` times the heaviest held-out
# row's. That share is kept within `_UNCOVERED`.
_CHANCE_GAP, _UNCOVERED = 10, (0.05, 0.25)


def _in_bins(rows: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
    """Each value's bin, `[N, d]`, and the same as indicators."""
    bins = np.transpose(list(map(np.searchsorted, cuts, rows.T))).astype(np.int32)
    size, starts = cuts.shape[1] + 1, np.arange(0, bins.size + 1, bins.shape[1])
    places = np.ravel(bins + size * np.arange(len(cuts), dtype=np.int32))
    shape = len(rows), size * len(cuts)
    return bins, sparse.csr_array((np.ones(bins.size, bool), places, starts), shape)


def balancing_weights(held_out: np.ndarray, population: np.ndarray) -> np.ndarray:
    """Weights `[n]` with a sum of 1, for held-out rows `[n, d]` and a population `[m, d]`."""
    (n, d), m = held_out.shape, len(population)
    quantiles = [np.quantile(rows, _LEVELS, 0, method="lower") for rows in (held_out, population)]
    cuts = np.sort(np.concatenate(quantiles).T)
    (bins, own), (_, theirs) = _in_bins(held_out, cuts), _in_bins(population, cuts)

    def below(indicators: sparse.csr_array, weight: np.ndarray) -> np.ndarray:
        return np.cumsum((weight @ indicators).reshape(d, -1), 1)[:, :-1]

    counts, wanted = below(own, np.ones(n)), (below(theirs, np.ones(m)) + 0.5) / (m + 1)
    usable = np.minimum(counts, n - counts) >= _LEAST_SIDE
    needed = np.full((d, 1), two_sample.critical_score(_FIRST_P_VALUE / (8 * d)))
    weights = np.full(n, 1 / n)
    for _ in range(_MOST_STEPS):
        found = below(own, weights).clip(1e-12, 1 - 1e-12)
        scores = usable * np.abs(two_sample.share_scores(found, wanted, 1 / (weights @ weights), m))
        column, cut = at = np.unravel_index(np.argmax(scores * (scores > needed)), scores.shape)
        if scores[at] <= needed[column]:
            break
        lower, upper = wanted[at] / found[at], (1 - wanted[at]) / (1 - found[at])
        weights *= np.where(bins[:, column] <= cut, lower, upper)
        needed[column] = _LATER_SCORE
    return weights / weights.sum()


def uncovered(
    held_out: np.ndarray, population: np.ndarray, weights: np.ndarray, ids: int
) -> np.ndarray:
    """`[d]`: the population's share at values that the held-out rows lack; 0 where it is chance.

    The first columns are `ids`, which have no distances.
    """
    n, m, shares = len(held_out), len(population), []
    new_categories = np.zeros(population.shape, bool)
    for place, (own, theirs) in enumerate(zip(held_out.T, population.T, strict=True)):
        values, kind, counts = np.unique(own, return_inverse=True, return_counts=True)
        # By Good and Turing's rule, new values are as common as those that came once.
        by_chance = 1.5 * weights @ (counts[kind] == 1)
        if place < ids:
            shares.append(np.mean(~np.isin(theirs, values)) - by_chance)
            continue
        gap, ends = np.searchsorted(values, theirs), np.r_[-np.inf, values, np.inf]
        distance = np.minimum(theirs - ends[gap], ends[gap + 1] - theirs)
        apart = distance > _APART * own.std() + 1e-5 * np.abs(theirs)
        shares.append(np.bincount(gap, apart).max() / m)
        new_categories[:, place] = apart & (shares[-1] > by_chance + _CHANCE_GAP / n)
    least = max(np.clip(_CHANCE_GAP * weights.max(), *_UNCOVERED), min(3 / m, 0.5))
    # Many small categories, each in a column of its own, add up.
    together = new_categories.any(0) & (new_categories.any(1).mean() > least)
    return np.where(together | np.greater(shares, least), shares, 0)
