"""Class probabilities from logits and one latent variance: `link(logits / sqrt(α + βv))`."""

import numpy as np
import tensorflow as tf
from scipy import optimize

from keras_nnip._math.rows import Rows

# The probit approximation: a variance `V` of the logits divides them by `sqrt(1 + πV/8)`.
PROBIT = np.pi / 8
# A log-normal prior on α and on β times the typical v, for few rows to fall back on.
_PRIOR_CENTRE = np.log([0.8, 0.2])
_LOGITS_AT_ONCE = 2**20


def temper(logits: tf.Tensor, variance: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    return logits * tf.math.rsqrt(alpha + PROBIT * variance)


def negative_log_likelihood(logits: tf.Tensor, target: tf.Tensor, categorical: bool) -> tf.Tensor:
    """`[N, 1]`, for class numbers or for probabilities."""
    if not categorical:
        each = tf.nn.sigmoid_cross_entropy_with_logits(target, logits)
        return tf.reduce_sum(each, 1, keepdims=True)
    if target.shape[1] == logits.shape[1]:
        return -tf.reduce_sum(target * tf.nn.log_softmax(logits), 1, keepdims=True)
    labels = tf.cast(target[:, 0], tf.int32)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)[:, None]


def fit_temperature(rows: Rows, variance: tf.Tensor, categorical: bool) -> tuple[float, float]:
    """α and β, from validation rows and their latent variance `[N, 1]`."""
    typical, step = float(np.median(variance)), max(1, _LOGITS_AT_ONCE // rows.mean.shape[1])

    def part_cost(logs: np.ndarray, start: int) -> np.ndarray:
        part, relative = rows.part(start, start + step), variance[start : start + step] / typical
        at = tf.constant(logs)
        with tf.GradientTape() as tape:
            tape.watch(at)
            logits = part.mean * tf.math.rsqrt(tf.exp(at[0]) + tf.exp(at[1]) * relative)
            each = negative_log_likelihood(logits, part.target, categorical)
            total = tf.reduce_sum(part.weight * each)
        return np.append(total, tape.gradient(total, at))

    def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
        total = np.sum([part_cost(logs, start) for start in range(0, rows.size, step)], 0)
        away = logs - _PRIOR_CENTRE
        return total[0] + away @ away / 2, total[1:] + away

    best = optimize.minimize(cost, _PRIOR_CENTRE, jac=True, bounds=2 * [(-12, 12)], tol=1e-7)
    alpha, beta = np.exp(best.x)
    return float(alpha), float(beta) / typical
