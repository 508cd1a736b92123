"""Tells when new targets plainly contradict a regression at inputs that it knows well."""

from typing import Any

import numpy as np
from scipy import stats

# Normal scores. Ordinary rows are taken to pass them as often as Student's t with 4 degrees of
# freedom would, which allows for a head that is somewhat too sure.
_SCORES = np.array([2.6, 4, 6, 10])
_USUAL_SHARES = 2 * stats.t.sf(_SCORES, 4)
_LEAST_SHARE, _CHANCE = 0.2, 1e-3
# Of the targets' sd. With almost no noise, a smaller error is only the smoother's.
_LEAST_ERROR = 0.05


def count(predictive: Any, target: Any, target_sd: Any, factors: np.ndarray) -> np.ndarray:
    """`[N, scores, K]`: whether each target lies beyond each score, times the tracked `factors`."""
    below, up_to = map(np.asarray, predictive._scores(target))
    large = np.abs(target - predictive._at_score(0.0)) > _LEAST_ERROR * np.asarray(target_sd)
    scores = np.where(large, np.maximum(below, -up_to), 0) / np.maximum(factors, 1)
    return scores[:, None] > _SCORES[:, None]


def require_agreement(beyond: np.ndarray, rows: float) -> None:
    """`beyond` is the sum of `count` over these familiar rows."""
    chance = stats.binom.sf(beyond - 1, rows, _USUAL_SHARES[:, None]) * beyond.shape[1]
    if np.any((chance < _CHANCE) & (beyond >= _LEAST_SHARE * rows)):
        which = f" of output {beyond[0].argmax()}" * (beyond.shape[1] > 1)
        raise ValueError(
            f"At familiar inputs, {beyond[0].max() / rows:.0%} of these targets{which} lie outside "
            "the head's 99% intervals, so `update` has changed nothing. Check that they are in "
            "the network's units, and in the order of x's rows. If the world has changed, train "
            "and `calibrate` on recent rows, or let the intervals follow with `track`."
        )
