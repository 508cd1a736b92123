"""Checks `predictive()` against the Normal, on validation rows that its fit has not seen."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_nnip._core.recipe import PredictiveRecipe
from keras_nnip._core.rows import Rows
from keras_nnip._predictive.johnson_su import Warped
from keras_nnip._predictive.populations import Distribution, mean_and_error
from keras_nnip._predictive.regression import LocationScale
from keras_nnip._predictive.scoring import EVEN_IN_P, crps


def failures(
    recipe: PredictiveRecipe,
    rows: Rows,
    sd: np.ndarray,
    fit: Callable[[Rows], LocationScale],
    distribution: Distribution,
) -> tuple[np.ndarray, np.ndarray]:
    """Booleans `[K]`: worse than the Normal of this `sd`; biased where the network is not."""
    y, f, weight = (np.asarray(column) for column in (rows.target, rows.mean, rows.weight))
    scores, means, odd = np.zeros_like(y), np.zeros_like(y), np.arange(rows.size) % 2 == 1
    for fold in (odd, ~odd):
        dist = distribution(fit(rows.take(np.flatnonzero(~fold))), rows.take(np.flatnonzero(fold)))
        scores[fold], means[fold] = crps(dist, y[fold], EVEN_IN_P), dist.mean()
    normal = Warped(*(tf.constant(v, tf.float64) for v in (f, sd, 0, 0, -np.inf, np.inf)))
    loss, loss_error = mean_and_error(scores - crps(normal, y, EVEN_IN_P), weight)
    (bias, error), (own_bias, own_error) = (mean_and_error(m - y, weight) for m in (means, f))
    # A bias that the network's larger errors would hide is no reason to go back to them.
    limit = recipe.net_errors * np.maximum(error, own_error)
    limit = np.maximum(limit, recipe.net_bias * y.std(0))
    biased = (np.abs(bias) > limit) & (np.abs(own_bias) < np.minimum(limit, np.abs(bias) / 2))
    worse = loss > np.maximum(recipe.net_errors * loss_error, recipe.net_loss * scores.mean(0))
    return worse, biased
