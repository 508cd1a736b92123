"""The block "correlation": that of the outputs' standardised errors, `L Lᵀ + diag(1 - |L|²)`."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._core.arithmetic import Arithmetic, matmul
from keras_nnip._core.distributions import TakesArrayIndices, align
from keras_nnip._core.layout import Blocks
from keras_nnip._core.linalg import squared_norm
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.types import Distribution
from keras_nnip._gp.problem import Problem
from keras_nnip._predictive.answers import Answers

RANK = 32
# Of each variance, so that the covariance can be inverted in float32.
_LEAST_OWN_SHARE = 1e-3


class Correlation(NamedTuple):
    rows: tf.Tensor  # [], how many it was fitted to
    loadings: tf.Tensor  # [K, rank], L


def _pairwise(errors: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`[K, K]`: made-up errors, with the correlation that each pair has where both are known."""
    errors, known = errors * known, known.astype(float)
    squares, rows = np.square(errors).T @ known, known.T @ known
    correlation = errors.T @ errors / np.sqrt(squares * squares.T + 1e-100) * rows / (rows + 2)
    np.fill_diagonal(correlation, 1)
    values, vectors = np.linalg.eigh(correlation)
    return (vectors * np.sqrt(np.maximum(values, 0))).T


def loadings_of(
    errors: np.ndarray, weight: np.ndarray, known: np.ndarray | None = None
) -> np.ndarray:
    """Probabilistic PCA of errors `[n, K]`. They are not centred: a shared bias adds up too."""
    n, outputs = errors.shape
    errors = errors * np.sqrt(weight)
    errors = errors if known is None or known.all() else _pairwise(errors, known)
    errors /= np.maximum(np.linalg.norm(errors, axis=0), 1e-100)
    _, singular, axes = np.linalg.svd(errors, full_matrices=False)
    rank = min(RANK, outputs - 1, max(1, n // RECIPE.rows.per_parameter))
    rest = np.sum(singular[rank:] ** 2) / (outputs - rank)
    kept = np.maximum(singular[:rank] ** 2 - rest, 0) * (1 - max(_LEAST_OWN_SHARE, 1 / (n + 1)))
    return np.pad(axes[:rank].T * np.sqrt(kept), [(0, 0), (0, min(outputs, RANK) - rank)])


def fit_correlation(problem: Problem, blocks: Blocks) -> Correlation | None:
    if problem.setup.layout.variances == 1:
        return None
    validation, most = problem.validation_rows, RECIPE.common.outlying_sds
    enough = validation and np.sum(~validation.missing.any(1)) >= RECIPE.rows.fair
    rows = validation if validation and enough else problem.training_rows
    if rows.mean.shape[1] > RECIPE.rows.costly:
        rows = rows.last(RECIPE.rows.costly)
    unseen = blocks.get("unseen", blocks["predictive"]) if problem.setup.layout.full else None
    moments = Answers(problem.setup, blocks["process"], unseen, rows).normal
    errors = tf.math.divide_no_nan(rows.target - rows.mean, tf.sqrt(moments.variance))
    # One wild row would otherwise set every correlation.
    loadings = loadings_of(np.clip(errors, -most, most), rows.weight.numpy(), ~rows.missing)
    return Correlation(tf.constant(rows.size, tf.float64), tf.constant(loadings))


def _own_shares(loadings: tf.Tensor) -> tf.Tensor:
    """The share of each output's variance that no other output has a part in."""
    return 1 - tf.reduce_sum(tf.square(loadings), 1)


class MultivariateNormal(
    TakesArrayIndices, tfp.distributions.MultivariateNormalDiagPlusLowRankCovariance
):
    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        return super()._log_prob(align(y, self.loc))


def multivariate_normal(mean: tf.Tensor, sd: tf.Tensor, loadings: tf.Tensor) -> Distribution:
    return MultivariateNormal(mean, tf.square(sd) * _own_shares(loadings), sd[..., None] * loadings)


def sd_of_sum(sd: tf.Tensor, loadings: tf.Tensor) -> tf.Tensor:
    """`[..., 1]`: `sqrt(sdᵀ C sd)`, for the correlation matrix `C`."""
    own = tf.reduce_sum(tf.square(sd) * _own_shares(loadings), -1, keepdims=True)
    arithmetic = Arithmetic.float32_here() if sd.dtype == tf.float32 else Arithmetic.FLOAT64
    with arithmetic.in_use():
        shared = squared_norm(matmul(tf.reshape(sd, [-1, loadings.shape[0]]), loadings))
    return tf.sqrt(own + tf.reshape(shared, tf.shape(own)))
