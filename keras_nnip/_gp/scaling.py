"""Sets the size of the error bars from residuals: leave-one-out ones, then validation rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import optimize

from keras_nnip._core.devices import on_cpu
from keras_nnip._core.distances import distances, usual_distance
from keras_nnip._core.linalg import squared_norm
from keras_nnip._core.recipe import ScalingRecipe
from keras_nnip._core.rows import Rows, weighted_mean
from keras_nnip._gp.extrapolation import Extrapolation, filled, landmark_count
from keras_nnip._gp.kernels import KernelFamily
from keras_nnip._gp.noise import NoiseShape, fit_noise_shape
from keras_nnip._gp.posterior import MIN_VARIANCE, shared_ridge, unexplained
from keras_nnip._gp.process import Features, GaussianProcess, Scaling

# The probit approximation: a variance `V` of the logits divides them by `sqrt(1 + πV/8)`.
PROBIT = np.pi / 8
_LOGITS_AT_ONCE = 2**20
# Each row's negative log likelihood `[N, 1]`, from its logits and its target.
Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def trust_in_training_residuals(parameters: int, rows: float) -> float:
    """A network with `p` parameters can hide about `p/N` of the noise on `N` rows, and no more."""
    return math.exp(-parameters / rows)


def _error_share(
    recipe: ScalingRecipe, network: tf.Tensor, process: tf.Tensor, trust: float
) -> tf.Tensor:
    """A guess of the network's squared error over the GP's, from its own on the training rows.

    It is the less of two upper bounds: the ratio to the power `trust`, and the ratio times all
    that the network's weights could have hidden.
    """
    ratio = tf.minimum(network / process, 1)
    return tf.minimum(ratio**trust, ratio / max(trust, 1e-9) ** recipe.hidden_error)


def _fit_extrapolation(
    recipe: ScalingRecipe, features: Features, rows: Rows, offsets: tf.Tensor, share: tf.Tensor
) -> Extrapolation:
    padded = features.inducing.points.numpy()
    points = padded[np.any(features.inducing.whitening, 1)]
    apart = distances(features.embed(rows.inputs).numpy(), points)
    radius = usual_distance(apart, 1.0, recipe.cap_quantile)
    usual = np.quantile(np.abs(offsets), recipe.cap_quantile, axis=0)
    values = radius, recipe.far_slope, usual, 1 - np.sqrt(share)
    landmarks = filled(points, landmark_count(len(padded)))
    return Extrapolation(landmarks, *(tf.constant(value, tf.float64) for value in values))


def _best_factor(
    squares: Any, scaled: Any, fixed: Any, weight: Any, prior_rows: float
) -> tuple[np.ndarray, np.ndarray]:
    """The `s` `[K]` of least NLL under `s scaled + fixed`, drawn towards 1, and its cost."""
    squares, scaled, fixed, weight = map(np.asarray, (squares, scaled, fixed, weight))
    best = np.zeros(squares.shape[1])
    for reach in (12.0, 3.0, 0.75, 0.19, 0.05):
        costs, steps = [], np.linspace(-reach, reach, 7)
        for step in steps:
            variance = np.exp(best + step) * scaled + fixed
            data = weight[:, 0] @ (np.log(variance) + squares / variance)
            costs.append(data + prior_rows * (best + step + np.exp(-best - step)))
        best += steps[np.argmin(costs, 0)]
    return np.exp(best), np.min(costs, 0)


def fit_regression_scaling(
    recipe: ScalingRecipe,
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
    errors = target - process.features.standardise(rows.mean)
    if not full:
        # These methods have no term for the network's own distance from the GP.
        squares = tf.square(errors / kept)
    squares += MIN_VARIANCE
    if full:
        network, left_out = (
            weighted_mean(s, weight) for s in (tf.square(errors) + MIN_VARIANCE, squares)
        )
        share = _error_share(recipe, network, left_out, trust)
        offsets = errors - (1 - trust) * without - trust * with_units
        process = process._replace(
            extrapolation=_fit_extrapolation(recipe, process.features, rows, offsets, share)
        )
        squares *= share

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
            shape = fit_noise_shape(recipe.noise, at, posterior.rotation, units, ratios, weight)
    else:
        floor = tf.square(noise / process.features.target_scale)
        factor = tf.constant(
            _best_factor(squares, variance, floor, weight, recipe.validation_prior_rows)[0]
        )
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
    recipe: ScalingRecipe,
    process: GaussianProcess,
    family: KernelFamily,
    rows: Rows,
    known_noise: bool,
) -> GaussianProcess:
    """For each output, a factor and the disagreement's discount. Neither shrinks the excess."""
    scaling, extrapolation, moments = (
        process.scaling,
        process.extrapolation,
        process.moments(family, rows),
    )
    fixed = moments.excess + moments.unknown + float(known_noise) * moments.noise
    scaled = tf.nn.relu(moments.function + moments.noise - fixed)
    weight, squares = rows.weight / tf.reduce_mean(rows.weight), tf.square(rows.target - rows.mean)
    fit = partial(
        _best_factor, squares, scaled, weight=weight, prior_rows=recipe.validation_prior_rows
    )
    if extrapolation is None:
        factor, _ = fit(fixed + tf.square(moments.disagreement))
    else:
        tried, scale = (
            [extrapolation._replace(discount=d) for d in recipe.discounts],
            process.features.target_scale,
        )
        factors, costs = zip(
            *(fit(fixed + tf.square(c.discounted(moments.offset, scale))) for c in tried),
            strict=True,
        )
        # Few rows cannot tell, and then the disagreement counts in full.
        best = np.argmin(
            costs - recipe.discount_penalty * np.log1p(-np.c_[list(recipe.discounts)]), 0
        )
        factor = np.choose(best, factors)
        extrapolation = extrapolation._replace(
            discount=tf.constant(np.take(recipe.discounts, best))
        )
    scaling = scaling._replace(
        noise=scaling.noise * (1 if known_noise else factor),
        within_cap=scaling.within_cap * factor,
        beyond_cap=tf.maximum(scaling.beyond_cap, recipe.far_margin * scaling.within_cap * factor),
    )
    return process._replace(scaling=scaling, extrapolation=extrapolation)


def fit_classifier_scaling(
    recipe: ScalingRecipe,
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


def temper(logits: tf.Tensor, variance: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    return logits * tf.math.rsqrt(alpha + PROBIT * variance)


@on_cpu
def fit_temperature(
    recipe: ScalingRecipe, rows: Rows, variance: tf.Tensor, loss: Loss
) -> tuple[float, float]:
    """α and β, from validation rows and their latent variance `[N, 1]`."""
    centre = np.log(recipe.temperature_prior)
    typical, step = float(np.median(variance)), max(1, _LOGITS_AT_ONCE // rows.mean.shape[1])

    def part_cost(logs: np.ndarray, start: int) -> np.ndarray:
        part, relative = rows.part(start, start + step), variance[start : start + step] / typical
        at = tf.constant(logs)
        with tf.GradientTape() as tape:
            tape.watch(at)
            logits = part.mean * tf.math.rsqrt(tf.exp(at[0]) + tf.exp(at[1]) * relative)
            each = loss(logits, part.target)
            total = tf.reduce_sum(part.weight * each)
        return np.append(total, tape.gradient(total, at))

    def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
        total = np.sum([part_cost(logs, start) for start in range(0, rows.size, step)], 0)
        away = logs - centre
        return total[0] + away @ away / 2, total[1:] + away

    best = optimize.minimize(cost, centre, jac=True, bounds=2 * [(-12, 12)], tol=1e-7)
    alpha, beta = np.exp(best.x)
    return float(alpha), float(beta) / typical
