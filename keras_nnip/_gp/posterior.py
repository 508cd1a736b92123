"""The posterior of the GP that gives the variance, for a prior of scale 1.

With `G` the Gram matrix of its features and `ρ = σ²/s²`, the variance is
`k - Q + ρ [u φ] (G + ρI)⁻¹ [u φ]ᵀ`. The inverse is taken by blocks: the points' in its eigenbasis,
and the units' by one Cholesky factor of its Schur complement. So the GP without the units, which
were trained on the targets, comes out on the way.

`s²` and `σ²` maximise the evidence of the targets (DTC, with no trace term).
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.devices import on_cpu
from keras_nnip._core.linalg import squared_norm, whitener
from keras_nnip._core.recipe import RECIPE
from keras_nnip._gp.inducing import POINT_JITTER
from keras_nnip._gp.sparse import Solver, Sums

# The least variance of a standardised target: float32 resolves no less.
MIN_VARIANCE = 1e-12
_SCHUR_JITTER = 1e-12
# About four sds of the error that float32's kernel values leave: `benchmarks.speed.precision`.
_ROUNDING = 6e-7


def points_solver(sums: Sums, points: int) -> Solver:
    """The solver of the GP that has the inducing points alone, without the units."""
    return Solver(sums.gram[-points:, -points:])


class Hyperparameters(NamedTuple):
    signal: tf.Tensor  # [K], s²
    ridge: tf.Tensor  # [K], σ²/s²


@on_cpu
def maximise_evidence(
    sums: Sums,
    solver: Solver,
    known_noise: tf.Tensor | None = None,
    least_ridge: float = 0.0,
) -> tuple[Hyperparameters, tf.Tensor]:
    """The best hyperparameters of each output, and twice its negative log evidence there.

    For a given ridge the best σ² is the penalised residual over the rows, unless it is known.
    """
    # Under a ridge near the points' jitter, that jitter would pass for noise.
    least_ridge = max(least_ridge, 10 * POINT_JITTER)
    ridges = tf.constant(np.maximum(np.c_[list(RECIPE.common.ridges)], least_ridge))
    values, rows = tf.transpose(solver.spectrum[0]), sums.rows
    cross = solver.rotated(sums.cross[-values.shape[1] :])
    residual = sums.squares - (1 / (values + ridges)) @ tf.square(cross)  # [R, K]
    # A made-up row acts as a prior that s² is about the target's variance, which is 1.
    residual = tf.maximum(residual, 0) + tf.minimum(ridges, 1)
    if known_noise is None:
        noise = residual / rows
    else:
        noise = tf.maximum(known_noise, MIN_VARIANCE) + tf.zeros_like(residual)
        # Targets far cleaner than their spread would otherwise leave s² too small to hold them.
        noise = tf.concat([tf.maximum(noise[:1], residual[:1] / rows), noise[1:]], 0)
    complexity = tf.reduce_sum(tf.math.log1p(values / ridges), 1, keepdims=True)
    cost = rows * tf.math.log(noise) + residual / noise + complexity
    # Where few rows cannot tell noise from a rough function, a prior `ρ` on `log ρ` says noise.
    cost -= 2 * tf.math.log(tf.minimum(ridges, 1))
    best = tf.argmin(cost, 0)
    ridge = tf.gather(ridges[:, 0], best)
    noise = tf.gather(tf.transpose(noise), best, batch_dims=1)
    return Hyperparameters(noise / ridge, ridge), tf.reduce_min(cost, 0)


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

    def locate(self, basis: tf.Tensor, units: tf.Tensor, prior: tf.Tensor) -> Coordinates:
        points = matmul(basis, self.rotation)
        rest = matmul(units, self.unit_factor) - matmul(points, self.unit_overlap)
        return Coordinates(basis, points, rest, prior)

    def variance(self, at: Coordinates) -> tf.Tensor:
        """`k - Q + Σ φ² ρ / (λ + ρ) + |u|²`: a column for each output, and one for the shared ρ."""
        # A column of ones gets `Q` from the same pass over the features.
        columns = tf.concat([tf.ones_like(self.remaining[:, :1]), self.remaining], 1)
        sums = matmul(tf.square(at.points), columns)
        return tf.nn.relu(at.prior - sums[:, :1]) + sums[:, 1:] + squared_norm(at.units)

    def rounding(self, at: Coordinates, trust: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Bounds on what float32 does to the variance and the mean, with compensated products."""
        on_basis = self.rotation @ (self.point_mean - trust * self.unit_overlap @ self.unit_mean)
        terms = tf.sqrt(tf.square(at.basis) @ tf.square(on_basis) + 1e-30)
        return _ROUNDING * at.prior, _ROUNDING * terms

    def mean(self, at: Coordinates, trust: tf.Tensor) -> tf.Tensor:
        """The GP's mean: without the units at a `trust` of 0, and with them at 1."""
        return matmul(at.points, self.point_mean) + trust * matmul(at.units, self.unit_mean)


def unexplained(at: Coordinates) -> tf.Tensor:
    """`k - Q`, the prior variance that the inducing variables cannot express."""
    return tf.nn.relu(at.prior - squared_norm(at.points))


def shared_ridge(ridge: tf.Tensor) -> tf.Tensor:
    """The outputs' geometric mean ridge, which the units use so that one factor serves all."""
    return tf.exp(tf.reduce_mean(tf.math.log(ridge)))


@on_cpu
def condition(whitening: tf.Tensor, sums: Sums, solver: Solver, ridge: tf.Tensor) -> Posterior:
    """The optimal posterior, given the `points_solver`. NumPy keeps a small `update` quick."""
    values, vectors, gram, cross, ridges = map(np.asarray, (*solver.spectrum, *sums[:2], ridge))
    units, shared = len(gram) - len(values), float(shared_ridge(ridge))
    coupling = vectors.T @ gram[units:, :units]
    overlap = coupling / (values + shared)  # [M, H]
    schur = gram[:units, :units] - coupling.T @ overlap
    schur[np.diag_indices_from(schur)] += shared + _SCHUR_JITTER * np.trace(gram)
    factor = np.sqrt(shared) * np.asarray(whitener(tf.constant(schur)))
    point_mean = vectors.T @ cross[units:] / (values + ridges)
    missed = cross[:units] - coupling.T @ point_mean
    ridges = np.append(ridges, shared)
    arrays = Posterior(
        rotation=np.asarray(whitening) @ vectors,
        unit_factor=factor,
        unit_overlap=overlap @ factor,
        remaining=ridges / (values + ridges),
        point_mean=point_mean,
        unit_mean=factor.T @ missed / shared,
    )
    return Posterior._make(map(tf.constant, arrays))
