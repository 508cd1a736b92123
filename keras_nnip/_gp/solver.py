"""Solves a sparse GP's ridge regression, and gives its errors on rows that it has left out."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import tensorflow as tf

from keras_nnip._core.linalg import add_diagonal, squared_norm
from keras_nnip._core.types import Array

_LEAST_KEPT = 1e-9
_JITTER = 1e-14  # of the trace


class Solver:
    """`(G + ρI)⁻¹`, for a Gram matrix `G` and a ridge `ρ`."""

    def __init__(self, gram: tf.Tensor) -> None:
        self.gram, self._factors = gram, dict[float, tf.Tensor]()

    @cached_property
    def spectrum(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The eigenvalues `[F, 1]` and eigenvectors, in whose basis every ridge is diagonal."""
        # LAPACK's divide and conquer is four times as quick as TensorFlow's QR iteration.
        values, vectors = np.linalg.eigh(self.gram)
        return tf.constant(np.maximum(values, 0)[:, None]), tf.constant(vectors)

    def rotated(self, cross: tf.Tensor) -> tf.Tensor:
        return tf.matmul(self.spectrum[1], cross, transpose_a=True)

    def _by_ridge(self, ridge: np.ndarray, function: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """Column `k` of `function(L)`, for the Cholesky factor `L` of `G + ridge[k] I`."""
        found, jitter = tf.zeros([], self.gram.dtype), _JITTER * tf.linalg.trace(self.gram)
        for value in np.unique(ridge):
            if value not in self._factors:
                self._factors[value] = tf.linalg.cholesky(add_diagonal(self.gram, value + jitter))
            found = tf.where(ridge == value, function(self._factors[value]), found)
        return found

    def solve(self, cross: tf.Tensor, ridge: np.ndarray) -> tf.Tensor:
        return self._by_ridge(ridge, lambda factor: tf.linalg.cholesky_solve(factor, cross))

    def spread(self, design: tf.Tensor, ridge: np.ndarray) -> tf.Tensor:
        """`φᵀ (G + ρI)⁻¹ φ`, `[N, K]`. Times a row's weight, it is its leverage."""

        def spread(factor: tf.Tensor) -> tf.Tensor:
            return squared_norm(
                tf.transpose(tf.linalg.triangular_solve(factor, tf.transpose(design)))
            )

        return self._by_ridge(ridge, spread)


def left_out(
    residual: Array, leverage: Array, total: Callable[[Array], np.ndarray] = np.asarray
) -> np.ndarray:
    """The errors of rows had the fit not seen them: `(I - H)⁻¹ r`, for their hat matrix `H`.

    Rows with one input have an `H` of rank one, and leave together if `total` sums over them.
    """
    residual, leverage = np.asarray(residual), np.asarray(leverage)
    return residual + total(leverage * residual) / np.maximum(1 - total(leverage), _LEAST_KEPT)


def left_out_together(residual: np.ndarray, hat: np.ndarray) -> np.ndarray:
    """`left_out` for any block of rows. Along the eigenvectors of its `H`, each leaves alone."""
    leverage, vectors = np.linalg.eigh(hat)
    return vectors @ left_out(vectors.T @ residual, leverage[:, None])
