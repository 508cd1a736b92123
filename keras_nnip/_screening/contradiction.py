"""Tells when new targets plainly contradict a regression at inputs that it knows well."""

import numpy as np
from scipy import stats

from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.types import Array
from keras_nnip._likelihoods.johnson_su import Warped

# Normal scores. Ordinary rows are taken to pass them as often as Student's t with 4 degrees of
# freedom would, which allows for a head that is somewhat too sure.
_SCORES = np.array([2.6, 4, 6, 10])
_USUAL_SHARES = 2 * stats.t.sf(_SCORES, 4)
# Of the targets' sd. With almost no noise, a smaller error is only the smoother's.
_LEAST_ERROR = 0.05


def count(predictive: Warped, target: Array, target_sd: Array, widening: np.ndarray) -> np.ndarray:
    """`[N, 1 + scores, K]`: whether each target is off its median, and beyond each score.

    `widening` is how many times wider the intervals in force are than `predictive`'s.
    """
    below, up_to = map(np.asarray, predictive._scores(target))
    errors = np.abs(target - predictive._at_score(0.0))
    scores = np.maximum(below, -up_to) / np.maximum(widening, 1)
    scores = np.where(errors > _LEAST_ERROR * np.asarray(target_sd), scores, 0)
    return np.concatenate([errors[:, None] > 0, scores[:, None] > _SCORES[:, None]], 1)


def require_agreement(counts: np.ndarray, rows: float) -> None:
    """Raises if far too many targets are far off. `counts` sums `count` over familiar rows.

    Targets on their median, such as most zeros, stay there in any units, so they are no excuse.
    """
    telling, beyond = counts[0], counts[1:]
    chance = stats.binom.sf(beyond - 1, rows, _USUAL_SHARES[:, None]) * beyond.shape[1]
    if np.any((chance < RECIPE.common.p_value) & (beyond >= (1 - RECIPE.shares.bulk) * telling)):
        which = f" of output {beyond[0].argmax()}" * (beyond.shape[1] > 1)
        raise ValueError(
            f"At familiar inputs, {beyond[0].max() / rows:.0%} of these targets{which} lie outside "
            "the head's 99% intervals, so `update` has changed nothing. Check that they are in "
            "the network's units, and in the order of x's rows. If the world has changed, train "
            "and `calibrate` on recent rows, or let the intervals follow with `track`."
        )
