"""Inducing variables, which are all that the three methods differ in.

Each kind gives whitened features `φ(x) = K_zz^(-1/2) k_zx`, so that `Q(x, x') = φ(x)·φ(x')`.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy.linalg import lapack

from keras_nnip._core.linalg import add_diagonal, pad_to, whitener
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.types import Array
from keras_nnip._gp import spectral
from keras_nnip._gp.kernels import KernelFamily

# Caps how far whitening can magnify float32's rounding of the kernel values.
POINT_JITTER = 1e-6
_UNIT_JITTER = 1e-10


class Inducing(NamedTuple):
    """`φ = basis(x) @ whitening`.

    With no `terms` the basis is the kernel at the `points`. On the spectral route the points are
    the units' directions and the basis is each unit's series, cut as `K_zz` was.
    """

    points: tf.Tensor  # [B, E], or [B, E + 1] on the spectral route
    whitening: tf.Tensor  # [B, M]
    length: tf.Tensor  # []
    terms: tf.Tensor  # [DEGREES] on the spectral route, else [0]

    def padded(self, count: int) -> "Inducing":
        """Fills up to `count` points, with ones whose features are zero."""
        points = pad_to(self.points, count, self.points.shape[1])
        return self._replace(points=points, whitening=pad_to(self.whitening, count, count))


def at_points(
    family: KernelFamily, length: float, points: Array, jitter: float = POINT_JITTER
) -> Inducing:
    """Ordinary inducing points. Any that are added at the end leave the others' features alone."""
    scale, points = tf.constant(length, tf.float64), tf.convert_to_tensor(points)
    gram = family.operator(scale, points).to_dense()
    gram = add_diagonal(gram, jitter * tf.linalg.diag_part(gram))
    return Inducing(points, whitener(gram), scale, tf.zeros([0], tf.float64))


def _unit_whitener(gram: tf.Tensor) -> tf.Tensor:
    """`K_zz^(-1/2)`. Dead and duplicate units make it singular, so each gets its own jitter."""
    scale = tf.math.reciprocal_no_nan(tf.sqrt(tf.linalg.diag_part(gram)))[:, None]
    return scale * whitener(add_diagonal(scale * gram * tf.transpose(scale), _UNIT_JITTER))


def spectral_gram(
    family: KernelFamily, length: float, directions: tf.Tensor, slope: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """`K_zz` of leaky ReLU units with weights of norm one, and the terms of their series."""
    profile, dim = family.at(tf.constant(length, tf.float64)).profile, directions.shape[1]
    terms, inner = spectral.unit_series(
        lambda c: profile(1 - c, tf.cast(length, c.dtype)), slope, dim
    )
    return spectral.series(inner, directions @ tf.transpose(directions), dim), terms


def spectral_units(
    family: KernelFamily, length: float, weights: tf.Tensor, slope: float
) -> Inducing:
    """Leaky ReLU units, from their weights `[H, d + 1]` with the bias last."""
    norms = tf.norm(weights, axis=1, keepdims=True)
    directions, alive = tf.math.divide_no_nan(weights, norms), tf.sign(norms)
    gram, terms = spectral_gram(family, length, directions, slope)
    whitening = _unit_whitener(alive * gram * tf.transpose(alive))
    return Inducing(directions, whitening, tf.constant(length, tf.float64), terms)


def node_units(nodes: Inducing, values: tf.Tensor) -> Inducing:
    """Any units, from their `values` `[B, H]` at the nodes: `K_zz = z(X)ᵀ K_XX⁻¹ z(X)`."""
    units = tf.matmul(nodes.whitening, values, transpose_a=True)
    gram = tf.matmul(units, units, transpose_a=True)
    return nodes._replace(whitening=nodes.whitening @ (units @ _unit_whitener(gram)))


def pivot_rows(family: KernelFamily, rows: tf.Tensor, count: int) -> np.ndarray:
    """The places of up to `count` rows that leave the least prior variance unexplained."""
    if len(rows) <= count:
        return np.arange(len(rows))
    candidates = rows[: max(RECIPE.rows.judged, 3 * count)]
    matrix = family.operator(tf.constant(family.usual_length, rows.dtype), candidates).to_dense()
    # LAPACK's pivoted Cholesky is done before TFP's has been traced.
    least = 1e-12 * float(tf.reduce_mean(tf.linalg.diag_part(matrix)))
    _, pivots, rank, _ = lapack.dpstrf(np.asarray(matrix).T, least, lower=True)
    return pivots[: min(count, max(rank, 1))] - 1
