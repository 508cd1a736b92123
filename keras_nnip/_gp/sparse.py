"""The sparse GP `f ~ GP(0, k + u·u')`, for a kernel `k` and some linear features `u`.

A head has one with few points for the variance, whose `u` are the hidden units, and one with many
for the means, whose `u` are ramps. With the points' whitened features `φ = L⁻¹ k_z`, each is a
ridge regression on `[u φ]`. So it needs only sums over rows, which add across batches and machines.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.graphs import in_graph
from keras_nnip._core.linalg import add_diagonal, gram_matrix, squared_norm
from keras_nnip._core.sample import SAMPLE_SIZE
from keras_nnip._core.types import Array
from keras_nnip._gp import spectral
from keras_nnip._gp.inducing import Inducing
from keras_nnip._gp.kernels import KernelFamily, polar

# Whitening a sum squares the condition number of `K_zz`. Up to this trace of its inverse, the
# features can still be told from rounding, which this share of the sum's diagonal outweighs.
_WELL_CONDITIONED, _SUM_ROUNDING = 1e6, 1e-13
_LEAST_KEPT = 1e-9
_JITTER = 1e-14  # of the trace


class Sums(NamedTuple):
    """Weighted sums of the features and the targets, in float64."""

    gram: tf.Tensor  # [F, F], Σ w φφᵀ
    cross: tf.Tensor  # [F, K], Σ w φy
    squares: tf.Tensor  # [K], Σ w y²
    rows: tf.Tensor  # [], Σ w
    categories: tf.Tensor  # [V], positive for those that some row had

    @classmethod
    def of(cls, features: tf.Tensor, targets: Array, weights: tf.Tensor) -> "Sums":
        return cls(
            gram=gram_matrix(features, weights),
            cross=tf.matmul(features, weights * targets, transpose_a=True),
            squares=tf.reduce_sum(weights * tf.square(targets), 0),
            rows=tf.reduce_sum(weights),
            categories=tf.zeros([0], features.dtype),
        )

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def times(self, factor: tf.Tensor) -> "Sums":
        return Sums(*(factor * total for total in self))


def _design(
    inducing: Inducing, x: tf.Tensor, linear: tf.Tensor, family: KernelFamily, whitens_last: bool
) -> tf.Tensor:
    basis = SparseGP(family, inducing).basis(x)
    return tf.concat([linear, basis if whitens_last else basis @ inducing.whitening], 1)


def _last_rows_by(factor: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """`diag(I, factor) @ matrix`."""
    linear, points = tf.split(matrix, [-1, factor.shape[1]])
    return tf.concat([linear, factor @ points], 0)


class SparseGP(NamedTuple):
    family: KernelFamily
    inducing: Inducing
    whitens_last: bool = False  # whether `design` leaves the whitening to `finished`

    def prior(self, x: tf.Tensor) -> tf.Tensor:
        """`k(x, x)`, `[N, 1]`. For a zonal kernel `κ(1) = 1`, which rounding would spoil."""
        if self.family.profile is not None:
            return squared_norm(x) + 1
        return self.family.at(self.inducing.length).apply(x, x)[:, None]

    def basis(self, x: tf.Tensor) -> tf.Tensor:
        """`K_xz`."""
        points, _, length, terms = self.inducing
        if terms.shape[0]:
            radius, direction = polar(x)
            cosine = matmul(direction, tf.transpose(points))
            return radius * spectral.series(terms, cosine, points.shape[1])
        return self.family.operator(length, x, points).to_dense()

    def for_many_rows(self) -> "SparseGP":
        """The same GP, set to whiten its sums and not each row if that is safe. It is quicker."""
        trace = tf.reduce_sum(tf.square(self.inducing.whitening))
        return self._replace(whitens_last=bool(trace < _WELL_CONDITIONED))

    def design(self, x: tf.Tensor, linear: tf.Tensor | None = None) -> tf.Tensor:
        """What `Sums.of` takes: `[u φ]`, or with `whitens_last`, `[u k_z]`."""
        tensors = self.inducing, x, x[:, :0] if linear is None else linear
        # Large tables come in chunks of this one size, which repays XLA's compiling.
        if x.shape[0] == SAMPLE_SIZE and self.family.compiles:
            return in_graph(_design, tensors, self.family, self.whitens_last, xla=True)
        return _design(*tensors, self.family, self.whitens_last)

    def finished(self, sums: Sums) -> Sums:
        """The sums of `[u φ]`, from those of the `design`."""
        if not self.whitens_last:
            return sums
        factor = tf.transpose(self.inducing.whitening)
        gram = add_diagonal(sums.gram, _SUM_ROUNDING * tf.linalg.diag_part(sums.gram))
        gram = _last_rows_by(factor, tf.transpose(_last_rows_by(factor, gram)))
        return sums._replace(gram=gram, cross=_last_rows_by(factor, sums.cross))

    def weights(self, coefficients: tf.Tensor) -> tf.Tensor:
        """The weights of the plain features `[u k_z]`, from the coefficients of `[u φ]`."""
        return _last_rows_by(self.inducing.whitening, coefficients)

    def means(self, design: tf.Tensor, coefficients: tf.Tensor) -> tf.Tensor:
        """`[u φ] @ coefficients`."""
        return design @ (self.weights(coefficients) if self.whitens_last else coefficients)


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
