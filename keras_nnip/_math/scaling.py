"""Sets the size of the error bars from residuals: leave-one-out ones, then validation rows."""

import math

import numpy as np
import tensorflow as tf

from keras_nnip._math.evidence import MIN_VARIANCE
from keras_nnip._math.kernels import KernelFamily
from keras_nnip._math.linalg import squared_norm
from keras_nnip._math.noise import NoiseShape, fit_noise_shape
from keras_nnip._math.posterior import shared_ridge, unexplained
from keras_nnip._math.process import GaussianProcess, Scaling
from keras_nnip._math.recipe import Recipe
from keras_nnip._math.rows import Rows, weighted_mean
from keras_nnip._math.temperature import PROBIT, Loss, fit_temperature


def trust_in_training_residuals(parameters: int, rows: float) -> float:
    """A network with `p` parameters can hide about `p/N` of the noise on `N` rows, and no more."""
    return math.exp(-parameters / rows)


def _best_factor(
    squares: tf.Tensor, scaled: tf.Tensor, fixed: tf.Tensor, weight: tf.Tensor, prior_rows: float
) -> tf.Tensor:
    """The `s` `[K]` of least NLL under the variance `s scaled + fixed`, drawn towards 1."""
    best = tf.zeros_like(squares[0])
    for reach in (12.0, 1.0, 1 / 12):
        costs, steps = [], np.linspace(-reach, reach, 13)
        for step in steps:
            variance = tf.exp(best + step) * scaled + fixed
            data = tf.reduce_sum(weight * (tf.math.log(variance) + squares / variance), 0)
            costs.append(data + prior_rows * (best + step + tf.exp(-best - step)))
        best += tf.gather(steps, tf.argmin(costs, 0))
    return tf.exp(best)


def fit_regression_scaling(
    recipe: Recipe,
    process: GaussianProcess,
    family: KernelFamily,
    rows: Rows,
    trust: float,
    noise: str | float,
    full: bool,
) -> GaussianProcess:
    """Fits the noise and the variance's factor to leave-one-out residuals of the training rows.

    Those of the GP without the units are honest, but too large where the network beats that GP.
    Those with the units are too small where the network has overfitted. `trust` weighs the two.
    """
    posterior, (signal, ridge) = process.posterior, process.hyperparameters
    weight, target = (
        rows.weight * process.features.weight_scale,
        process.features.standardise(rows.target),
    )
    at, units = process.locate(family, rows.inputs, rows.units)
    spread = tf.square(at.points) @ posterior.remaining[:, :-1]
    kept = tf.maximum(1 - weight * spread / ridge, 1e-6)  # one less the leverage
    kept_with_units = tf.maximum(kept - weight * squared_norm(at.units) / shared_ridge(ridge), 1e-6)
    without, with_units = (target - posterior.mean(at, t) for t in (0.0, 1.0))
    squares = (1 - trust) * tf.square(without / kept) + trust * tf.square(
        with_units / kept_with_units
    )
    if not full:
        # These methods have no term for the network's own distance from the GP.
        squares = tf.square((target - process.features.standardise(rows.mean)) / kept)
    squares += MIN_VARIANCE

    variance = signal * (unexplained(at) + spread / kept + squared_norm(at.units))
    cap = tf.constant(np.quantile(variance, recipe.cap_quantile, axis=0))
    shape = NoiseShape.constant(at.basis.shape[1], units.shape[1], len(signal))
    if isinstance(noise, str):
        # The evidence books k - Q as noise, and the variance already has it.
        unheld = weighted_mean(unexplained(at), weight)
        floor = signal * tf.maximum(ridge - unheld, recipe.least_noise_share * ridge)
        ratios = squares / (floor + variance)
        total = tf.reduce_sum(weight * ratios, 0) + recipe.scale_prior_rows
        factor = total / (tf.reduce_sum(weight) + recipe.scale_prior_rows)
        floor *= factor
        if noise == "auto":
            shape = fit_noise_shape(recipe, at, posterior.rotation, units, ratios, weight)
    else:
        floor = tf.square(noise / process.features.target_scale)
        factor = _best_factor(squares, variance, floor, weight, recipe.validation_prior_rows)
    scaling = Scaling.plain(len(signal))._replace(
        noise=floor,
        within_cap=factor,
        beyond_cap=recipe.far_margin * tf.maximum(factor, 1),
        cap=cap,
        unknown=tf.constant(recipe.far_margin, tf.float64),
        trust=tf.constant(trust, tf.float64),
        disagreement=tf.constant(float(full), tf.float64),
    )
    return process._replace(noise_shape=shape, scaling=scaling)


def fit_validation_scale(
    recipe: Recipe, process: GaussianProcess, family: KernelFamily, rows: Rows, known_noise: bool
) -> GaussianProcess:
    """One factor for each output. It never shrinks the variance beyond the cap."""
    scaling = process.scaling

    def rescaled(factor: tf.Tensor | float) -> GaussianProcess:
        noise = scaling.noise if known_noise else factor * scaling.noise
        return process._replace(
            scaling=scaling._replace(noise=noise, within_cap=factor * scaling.within_cap)
        )

    whole, fixed = (rescaled(factor).moments(family, rows) for factor in (1.0, 0.0))
    rest = fixed.epistemic + fixed.noise
    scaled = whole.epistemic + whole.noise - rest
    weight = rows.weight / tf.reduce_mean(rows.weight)
    squares = tf.square(rows.target - rows.mean)
    fitted = rescaled(_best_factor(squares, scaled, rest, weight, recipe.validation_prior_rows))
    beyond_cap = tf.maximum(scaling.beyond_cap, recipe.far_margin * fitted.scaling.within_cap)
    return process._replace(scaling=fitted.scaling._replace(beyond_cap=beyond_cap))


def fit_classifier_scaling(
    recipe: Recipe,
    process: GaussianProcess,
    family: KernelFamily,
    rows: Rows,
    validation: Rows | None,
    trust: float,
    loss: Loss,
) -> GaussianProcess:
    """Without validation rows the probabilities are only ever softened, and by little."""
    if validation is None:
        typical = np.median(process.left_out(family, rows)[0])
        alpha, beta = 1.0, (recipe.least_softening + recipe.softening * (1 - trust)) / typical
    else:
        validation = validation._replace(
            weight=validation.weight / tf.reduce_mean(validation.weight)
        )
        variance = process.moments(family, validation).function
        alpha, beta = fit_temperature(recipe, validation, variance, loss)
    factor = tf.constant([beta / PROBIT], tf.float64)
    temperature = tf.constant(alpha, tf.float64)
    return process._replace(
        scaling=process.scaling._replace(
            within_cap=factor, beyond_cap=factor, unknown=factor[0], temperature=temperature
        )
    )
