"""Checks `predictive()` against the network, on validation rows that its fit has not seen."""

import numpy as np
import tensorflow as tf

from keras_nnip._core.recipe import PredictiveRecipe
from keras_nnip._core.rows import Rows
from keras_nnip._likelihoods.johnson_su import Warped
from keras_nnip._predictive.populations import ScaleFit, mean_and_error
from keras_nnip._predictive.scoring import EVEN_IN_P, crps


def failures(recipe: PredictiveRecipe, rows: Rows, fit: ScaleFit) -> tuple[np.ndarray, np.ndarray]:
    """Booleans `[K]`: worse than the network with a constant variance; biased where that is not."""
    y, f, weight = (np.asarray(column) for column in (rows.target, rows.mean, rows.target_weight))
    scores, means, odd = np.zeros_like(y), np.zeros_like(y), np.arange(rows.size) % 2 == 1
    for fold in (odd, ~odd):
        block = fit.block(rows.take(np.flatnonzero(~fold)))
        dist = fit.answers(block, rows.take(np.flatnonzero(fold))).predictive
        scores[fold], means[fold] = crps(dist, y[fold], EVEN_IN_P), dist.mean()
    sd = np.sqrt(mean_and_error((y - f) ** 2, weight)[0])
    normal = Warped(*(tf.constant(v, tf.float64) for v in (f, sd, 0, 0, -np.inf, np.inf)))
    loss, loss_error = mean_and_error(scores - crps(normal, y, EVEN_IN_P), weight)
    (bias, error), (own_bias, own_error) = (mean_and_error(m - y, weight) for m in (means, f))
    # A bias that the network's larger errors would hide is no reason to go back to them.
    limit = recipe.net_errors * np.maximum(error, own_error)
    limit = np.maximum(limit, recipe.net_bias * y.std(0))
    biased = (np.abs(bias) > limit) & (np.abs(own_bias) < np.minimum(limit, np.abs(bias) / 2))
    worse = loss > np.maximum(recipe.net_errors * loss_error, recipe.net_loss * scores.mean(0))
    enough = np.sum(~rows.missing, 0) >= recipe.net_rows
    return worse & enough, biased & enough
