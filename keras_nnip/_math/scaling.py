"""Sets the size of the error bars from residuals: leave-one-out ones, then validation rows."""

import math

import numpy as np
import tensorflow as tf

from keras_nnip._math.evidence import MIN_VARIANCE
from keras_nnip._math.kernels import KernelFamily
from keras_nnip._math.linalg import squared_norm
from keras_nnip._math.model import Model, Scaling
from keras_nnip._math.noise import NoiseShape, fit_noise_shape
from keras_nnip._math.posterior import shared_ridge, unexplained
from keras_nnip._math.rows import Rows, weighted_mean
from keras_nnip._math.temperature import PROBIT, fit_temperature

# Away from the data the kernel's own assumptions fail too, which the posterior cannot know.
FAR_MARGIN = 2.0
_CAP_QUANTILE = 0.95
# What the training rows' verdict on the scale is worth, in validation rows.
_VALIDATION_PRIOR_ROWS = 15.0
_LEVEL_PRIOR_ROWS = 1.0
_LEAST_NOISE_SHARE = 0.1


def trust_in_training_residuals(parameters: int, rows: float) -> float:
    """A network with `p` parameters can hide about `p/N` of the noise on `N` rows, and no more."""
    return math.exp(-parameters / rows)


def plain_scaling(outputs: int) -> Scaling:
    """The posterior variance as it is, with no noise."""
    zeros, zero = tf.zeros([outputs], tf.float64), tf.zeros([], tf.float64)
    return Scaling(zeros, zeros + 1, zeros + 1, zeros, zero + 1, zero, zero, zero + 1)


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
    model: Model, family: KernelFamily, rows: Rows, trust: float, noise: str | float, full: bool
) -> Model:
    """Fits the noise and the level to leave-one-out residuals of the training rows.

    Those of the GP without the units are honest, but too large where the network beats that GP.
    Those with the units are too small where the network has overfitted. `trust` weighs the two.
    """
    posterior, (signal, ridge) = model.posterior, model.hyperparameters
    weight, target = (
        rows.weight * model.features.weight_scale,
        model.features.standardise(rows.target),
    )
    at, units = model.locate(family, rows.inputs, rows.units)
    spread = tf.square(at.points) @ posterior.remaining[:, :-1]
    kept = tf.maximum(1 - weight * spread / ridge, 1e-6)  # one less the leverage
    kept_with_units = tf.maximum(kept - weight * squared_norm(at.units) / shared_ridge(ridge), 1e-6)
    without, with_units = (target - posterior.mean(at, t) for t in (0.0, 1.0))
    squares = (1 - trust) * tf.square(without / kept) + trust * tf.square(
        with_units / kept_with_units
    )
    if not full:
        # These methods have no term for the network's own distance from the GP.
        squares = tf.square((target - model.features.standardise(rows.mean)) / kept)
    squares += MIN_VARIANCE

    variance = signal * (unexplained(at) + spread / kept + squared_norm(at.units))
    cap = tf.constant(np.quantile(variance, _CAP_QUANTILE, axis=0))
    shape = NoiseShape.constant(at.basis.shape[1], units.shape[1], len(signal))
    if isinstance(noise, str):
        # The evidence books k - Q as noise, and the variance already has it.
        unheld = weighted_mean(unexplained(at), weight)
        floor = signal * tf.maximum(ridge - unheld, _LEAST_NOISE_SHARE * ridge)
        ratios = squares / (floor + variance)
        total = tf.reduce_sum(weight * ratios, 0) + _LEVEL_PRIOR_ROWS
        level = total / (tf.reduce_sum(weight) + _LEVEL_PRIOR_ROWS)
        floor *= level
        if noise == "auto":
            shape = fit_noise_shape(at, posterior.rotation, units, ratios, weight)
    else:
        floor = tf.square(noise / model.features.target_scale)
        level = _best_factor(squares, variance, floor, weight, _VALIDATION_PRIOR_ROWS)
    scaling = plain_scaling(len(signal))._replace(
        noise=floor,
        near=level,
        far=FAR_MARGIN * tf.maximum(level, 1),
        cap=cap,
        unknown=tf.constant(FAR_MARGIN, tf.float64),
        trust=tf.constant(trust, tf.float64),
        disagreement=tf.constant(float(full), tf.float64),
    )
    return model._replace(noise_shape=shape, scaling=scaling)


def fit_validation_scale(
    model: Model, family: KernelFamily, rows: Rows, known_noise: bool
) -> Model:
    """One factor for each output. It never shrinks the variance beyond the cap."""
    scaling = model.scaling

    def rescaled(factor: tf.Tensor | float) -> Model:
        noise = scaling.noise if known_noise else factor * scaling.noise
        return model._replace(scaling=scaling._replace(noise=noise, near=factor * scaling.near))

    whole, fixed = (rescaled(factor).moments_of(family, rows) for factor in (1.0, 0.0))
    rest = fixed.epistemic + fixed.noise
    scaled = whole.epistemic + whole.noise - rest
    weight = rows.weight / tf.reduce_mean(rows.weight)
    squares = tf.square(rows.target - rows.mean)
    fitted = rescaled(_best_factor(squares, scaled, rest, weight, _VALIDATION_PRIOR_ROWS))
    far = tf.maximum(scaling.far, FAR_MARGIN * fitted.scaling.near)
    return model._replace(scaling=fitted.scaling._replace(far=far))


def fit_classifier_scaling(
    model: Model, family: KernelFamily, rows: Rows, validation: Rows | None, trust: float, kind: str
) -> Model:
    """Without validation rows the probabilities are only ever softened, and by little."""
    if validation is None:
        typical = np.median(model.left_out(family, rows)[0])
        alpha, beta = 1.0, (0.02 + 0.2 * (1 - trust)) / typical
    else:
        validation = validation._replace(
            weight=validation.weight / tf.reduce_mean(validation.weight)
        )
        variance = model.moments_of(family, validation).function
        alpha, beta = fit_temperature(validation, variance, kind == "categorical")
    factor = tf.constant([beta / PROBIT], tf.float64)
    temperature = tf.constant(alpha, tf.float64)
    return model._replace(
        scaling=model.scaling._replace(
            near=factor, far=factor, unknown=factor[0], temperature=temperature
        )
    )
