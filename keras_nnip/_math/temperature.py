"""Class probabilities from logits and one latent variance: `link(logits / sqrt(α + βv))`."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from scipy import optimize

from keras_nnip._math.recipe import Recipe
from keras_nnip._math.rows import Rows

# The probit approximation: a variance `V` of the logits divides them by `sqrt(1 + πV/8)`.
PROBIT = np.pi / 8
_LOGITS_AT_ONCE = 2**20
# Each row's negative log likelihood `[N, 1]`, from its logits and its target.
Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def temper(logits: tf.Tensor, variance: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    return logits * tf.math.rsqrt(alpha + PROBIT * variance)


def fit_temperature(
    recipe: Recipe, rows: Rows, variance: tf.Tensor, loss: Loss
) -> tuple[float, float]:
    """α and β, from validation rows and their latent variance `[N, 1]`."""
    centre = np.log(recipe.temperature_prior)
    typical, step = float(np.median(variance)), max(1, _LOGITS_AT_ONCE // rows.mean.shape[1])

    def part_cost(logs: np.ndarray, start: int) -> np.ndarray:
        part, relative = rows.part(start, start + step), variance[start : start + step] / typical
        at = tf.constant(logs)
        with tf.GradientTape() as tape:
            tape.watch(at)
            logits = part.mean * tf.math.rsqrt(tf.exp(at[0]) + tf.exp(at[1]) * relative)
            each = loss(logits, part.target)
            total = tf.reduce_sum(part.weight * each)
        return np.append(total, tape.gradient(total, at))

    def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
        total = np.sum([part_cost(logs, start) for start in range(0, rows.size, step)], 0)
        away = logs - centre
        return total[0] + away @ away / 2, total[1:] + away

    best = optimize.minimize(cost, centre, jac=True, bounds=2 * [(-12, 12)], tol=1e-7)
    alpha, beta = np.exp(best.x)
    return float(alpha), float(beta) / typical
