"""The one posterior that all methods share, for a prior of scale 1.

The features are the points' `φ` and, under "full", the units' `u`. With `G` their Gram matrix and
`ρ = σ²/s²`, the variance is `k - Q + ρ [φ u] (G + ρI)⁻¹ [φ u]ᵀ`. The inverse is taken by blocks:
the points' in its eigenbasis, and the units' by one Cholesky factor of its Schur complement. So the
GP without the units, which were trained on the targets, comes out on the way.
"""

from typing import NamedTuple

import tensorflow as tf

from keras_nnip._math.linalg import Product, add_diagonal, squared_norm, whitener
from keras_nnip._math.statistics import Spectrum, Statistics

_SCHUR_JITTER = 1e-12
# Some four sds of the error that float32's kernel values leave: `benchmarks.speed.precision`.
_VARIANCE_ROUNDING, _MEAN_ROUNDING = 6e-7, 6e-7


class Coordinates(NamedTuple):
    """Rows as the posterior sees them: its covariance is diagonal in these."""

    basis: tf.Tensor  # [N, B]
    points: tf.Tensor  # [N, M], φ in the eigenbasis
    units: tf.Tensor  # [N, H], what the points leave of u, scaled to the posterior
    prior: tf.Tensor  # [N, 1], the base kernel's k(x, x)


class Posterior(NamedTuple):
    rotation: tf.Tensor  # [B, M], from the basis to `Coordinates.points`
    unit_factor: tf.Tensor  # [H, H]
    unit_overlap: tf.Tensor  # [M, H]
    remaining: tf.Tensor  # [M, K + 1], ρ/(λ + ρ): for each output, then for the shared ridge
    point_mean: tf.Tensor  # [M, K]
    unit_mean: tf.Tensor  # [H, K]

    def locate(
        self, basis: tf.Tensor, units: tf.Tensor, prior: tf.Tensor, product: Product = tf.matmul
    ) -> Coordinates:
        points = product(basis, self.rotation)
        rest = product(units, self.unit_factor) - product(points, self.unit_overlap)
        return Coordinates(basis, points, rest, prior)

    def variance(self, at: Coordinates, product: Product = tf.matmul) -> tf.Tensor:
        """`[N, K + 1]`: for each output, then for the shared ridge."""
        # A column of ones gets `Q` from the same pass over the features.
        columns = tf.concat([tf.ones_like(self.remaining[:, :1]), self.remaining], 1)
        sums = product(tf.square(at.points), columns)
        return tf.nn.relu(at.prior - sums[:, :1]) + sums[:, 1:] + squared_norm(at.units)

    def rounding(self, at: Coordinates, trust: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Bounds on what float32 does to the variance and to the mean, with careful products."""
        on_basis = self.rotation @ (self.point_mean - trust * self.unit_overlap @ self.unit_mean)
        terms = tf.sqrt(tf.square(at.basis) @ tf.square(on_basis) + 1e-30)
        return _VARIANCE_ROUNDING * at.prior, _MEAN_ROUNDING * terms

    def mean(self, at: Coordinates, trust: tf.Tensor, product: Product = tf.matmul) -> tf.Tensor:
        """From the mean without the units at `trust` 0 to that with them at 1."""
        return product(at.points, self.point_mean) + trust * product(at.units, self.unit_mean)


def unexplained(at: Coordinates) -> tf.Tensor:
    """`k - Q`."""
    return tf.nn.relu(at.prior - squared_norm(at.points))


def shared_ridge(ridge: tf.Tensor) -> tf.Tensor:
    """The units' block takes one ridge for all outputs, so that it needs one factor."""
    return tf.exp(tf.reduce_mean(tf.math.log(ridge)))


def condition(
    whitening: tf.Tensor, statistics: Statistics, spectrum: Spectrum, ridge: tf.Tensor
) -> Posterior:
    """The optimal posterior given the statistics."""
    size, shared = len(spectrum.values), shared_ridge(ridge)
    coupling = tf.matmul(spectrum.vectors, statistics.gram[:size, size:], transpose_a=True)
    overlap = coupling / (spectrum.values + shared)  # [M, H]
    unit_gram = statistics.gram[size:, size:]
    schur = unit_gram - tf.matmul(coupling, overlap, transpose_a=True)
    jitter = _SCHUR_JITTER * tf.linalg.trace(statistics.gram)
    factor = tf.sqrt(shared) * whitener(add_diagonal(schur, shared + jitter))
    point_mean = spectrum.cross / (spectrum.values + ridge)
    missed = statistics.cross[size:] - tf.matmul(coupling, point_mean, transpose_a=True)
    ridges = tf.concat([ridge, [shared]], 0)
    return Posterior(
        rotation=whitening @ spectrum.vectors,
        unit_factor=factor,
        unit_overlap=overlap @ factor,
        remaining=ridges / (spectrum.values + ridges),
        point_mean=point_mean,
        unit_mean=tf.matmul(factor, missed, transpose_a=True) / shared,
    )
