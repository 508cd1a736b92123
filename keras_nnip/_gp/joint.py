"""The function's covariance across rows: `k(X, X) - φ diag(λ/(λ + ρ)) φᵀ + u uᵀ`, rescaled."""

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


def joint_factor(
    process: GaussianProcess,
    family: KernelFamily,
    rows: Query,
    moments: Moments,
    centre_on_gp: bool,
    noise: bool,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The shift `[K, N]` from the network's mean, and the Cholesky factor `[K, N, N]`."""
    length, x = process.features.inducing.length, process.features.embed(rows.inputs)
    at, _ = process.locate(family, x, rows.units)
    signs = tf.ones_like(moments.function) if rows.offsets is None else tf.sign(rows.factor)
    step = max(1, _STRIP_ENTRIES // len(x))
    strips = (family.operator(length, x[i : i + step], x) for i in range(0, len(x), step))
    prior = tf.concat([strip.to_dense() for strip in strips], 0)
    factors = []
    for k, remaining in enumerate(tf.unstack(process.posterior.remaining[:, :-1], axis=1)):
        left = tf.concat([at.points * (remaining - 1), at.units], 1)
        right = tf.concat([at.points, at.units], 1)
        variance = at.prior * (1 + _JITTER) + tf.reduce_sum(left * right, 1, keepdims=True)
        # A row's factor on its variance scales its row and its column by its square root.
        sides = signs[:, k, None] * tf.sqrt(moments.function[:, k, None] / variance)
        offset = float(not centre_on_gp) * moments.disagreement[:, k, None]
        left, right = (tf.concat([side * sides, offset], 1) for side in (left, right))
        covariance = sides * prior * tf.transpose(sides) + tf.matmul(left, right, transpose_b=True)
        diagonal = (moments.function[:, k, None] + squared_norm(offset)) * (1 + _JITTER)
        diagonal = diagonal[:, 0] + float(noise) * moments.noise[:, k] + _LEAST_VARIANCE
        factors.append(tf.linalg.cholesky(tf.linalg.set_diag(covariance, diagonal)))
    return tf.transpose(moments.offset) * float(centre_on_gp), tf.stack(factors)
