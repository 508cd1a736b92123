"""The prior's scale and the noise, by the evidence of the targets (DTC, no trace term)."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._math.recipe import Recipe
from keras_nnip._math.statistics import Spectrum

# Candidates for σ²/s². Much below the least, the points' jitter would pass for noise.
RIDGES = np.logspace(-5, 4, 91)[:, None]
# The least variance of a standardised target: float32 resolves no less.
MIN_VARIANCE = 1e-12


class Hyperparameters(NamedTuple):
    signal: tf.Tensor  # [K], s²
    ridge: tf.Tensor  # [K], σ²/s²

    @classmethod
    def fixed(cls, outputs: int, ridge: float) -> "Hyperparameters":
        ones = tf.ones([outputs], tf.float64)
        return cls(ones, ridge * ones)


def maximise_evidence(
    recipe: Recipe,
    spectrum: Spectrum,
    known_noise: tf.Tensor | None = None,
    least_ridge: float = 0.0,
) -> tuple[Hyperparameters, tf.Tensor]:
    """The best hyperparameters of each output, and twice its negative log evidence there.

    For a given ridge the best σ² is the penalised residual over the rows, unless it is known.
    """
    ridges = tf.constant(np.maximum(RIDGES, least_ridge))
    values, rows = tf.transpose(spectrum.values), spectrum.rows
    residual = spectrum.squares - (1 / (values + ridges)) @ tf.square(spectrum.cross)  # [R, K]
    # The prior's row says that s² is about the target's variance, which is 1.
    residual = tf.maximum(residual, 0) + recipe.evidence_prior_rows * tf.minimum(ridges, 1)
    if known_noise is None:
        noise = residual / rows
    else:
        noise = tf.maximum(known_noise, MIN_VARIANCE) + tf.zeros_like(residual)
        # Targets far cleaner than their spread would otherwise leave s² too small to hold them.
        noise = tf.concat([tf.maximum(noise[:1], residual[:1] / rows), noise[1:]], 0)
    complexity = tf.reduce_sum(tf.math.log1p(values / ridges), 1, keepdims=True)
    cost = rows * tf.math.log(noise) + residual / noise + complexity
    cost -= 2 * recipe.ridge_prior_power * tf.math.log(tf.minimum(ridges, 1))
    best = tf.argmin(cost, 0)
    ridge = tf.gather(ridges[:, 0], best)
    noise = tf.gather(tf.transpose(noise), best, batch_dims=1)
    return Hyperparameters(noise / ridge, ridge), tf.reduce_min(cost, 0)
