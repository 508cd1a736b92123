"""The function's covariance across rows: `k(X, X) - φ diag(λ/(λ + ρ)) φᵀ + u uᵀ`, rescaled."""

from collections.abc import Callable

import tensorflow as tf

from keras_nnip._core.linalg import squared_norm
from keras_nnip._core.rows import Query
from keras_nnip._gp.kernels import KernelFamily
from keras_nnip._gp.process import GaussianProcess, Moments

# Repeated rows make the covariance singular.
_JITTER = 1e-10
_LEAST_VARIANCE = 1e-60  # where an exposure is 0
# The kernel makes several passes, which are quick while a strip of the matrix stays in the cache.
_STRIP_ENTRIES = 2**17


def correlations(
    process: GaussianProcess, family: KernelFamily, rows: Query
) -> Callable[[int], tf.Tensor]:
    """The posterior's `[N, N]`, as a function of the output. The last is of the shared ridge."""
    length, x = process.features.inducing.length, process.features.embed(rows.inputs)
    at, _ = process.locate(family, x, rows.units)
    step = max(1, _STRIP_ENTRIES // len(x))
    strips = (family.operator(length, x[i : i + step], x) for i in range(0, len(x), step))
    prior = tf.concat([strip.to_dense() for strip in strips], 0)

    def of_output(k: int) -> tf.Tensor:
        left = tf.concat([at.points * (process.posterior.remaining[:, k] - 1), at.units], 1)
        right = tf.concat([at.points, at.units], 1)
        variance = at.prior * (1 + _JITTER) + tf.reduce_sum(left * right, 1, keepdims=True)
        sides = tf.math.rsqrt(variance)
        return sides * (prior + tf.matmul(left, right, transpose_b=True)) * tf.transpose(sides)

    return of_output


def shared_factor(correlation: tf.Tensor, variance: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For outputs with one correlation: their sds `[K, N]`, and its Cholesky factor."""
    ones = tf.ones_like(correlation[0]) * (1 + _JITTER)
    factor = tf.linalg.cholesky(tf.linalg.set_diag(correlation, ones))
    return tf.sqrt(tf.transpose(variance) + _LEAST_VARIANCE), factor


def joint_factor(
    correlation: Callable[[int], tf.Tensor],
    rows: Query,
    moments: Moments,
    offsets: tf.Tensor,
    noise: bool,
) -> tf.Tensor:
    """The covariance's Cholesky factor, `[K, N, N]`. The rows' `offsets` err together."""
    signs = tf.ones_like(moments.function) if rows.offsets is None else tf.sign(rows.factor)
    sds, factors = signs * tf.sqrt(moments.function), []
    for k in range(sds.shape[1]):
        sd, offset = sds[:, k, None], offsets[:, k, None]
        covariance = sd * correlation(k) * tf.transpose(sd) + offset * tf.transpose(offset)
        diagonal = (moments.function[:, k, None] + squared_norm(offset)) * (1 + _JITTER)
        diagonal = diagonal[:, 0] + float(noise) * moments.noise[:, k] + _LEAST_VARIANCE
        factors.append(tf.linalg.cholesky(tf.linalg.set_diag(covariance, diagonal)))
    return tf.stack(factors)
