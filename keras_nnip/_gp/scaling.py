"""Fits the GP, and sizes its error bars by residuals: leave-one-out, then of validation rows."""

import math
from collections.abc import Callable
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
from keras_nnip._gp.kernels import diagonal
from keras_nnip._gp.noise import NoiseShape, fit_noise_shape
from keras_nnip._gp.posterior import (
    MIN_VARIANCE,
    Hyperparameters,
    Spectrum,
    Statistics,
    maximise_evidence,
    shared_ridge,
    unexplained,
)
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features, GaussianProcess, Scaling

# The probit approximation: a variance `V` of the logits divides them by `sqrt(1 + πV/8)`.
PROBIT = np.pi / 8
_LOGITS_AT_ONCE = 2**20
# Each row's negative log likelihood `[N, 1]`, from its logits and its target.
Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def _trust(problem: Problem, statistics: Statistics) -> float:
    """`exp(-p/N)`: a network with `p` parameters can hide about `p/N` of the noise on `N` rows."""
    return math.exp(-problem.network.parameters / float(statistics.rows))


def _least_ridge(problem: Problem, features: Features) -> float:
    """The mean of `k - Q`. The evidence ignores it, so units that explain little get a huge s²."""
    if problem.setup.layout.full:
        return 0.0
    family, inputs = problem.setup.family, problem.training_rows.inputs
    prior = diagonal(family.at(features.inducing.length), inputs)
    return float(tf.reduce_mean(prior - squared_norm(features.inducing.features(family, inputs))))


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
    recipe: ScalingRecipe, squares: Any, scaled: Any, fixed: Any, weight: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The `s` `[K]` of least NLL under `s scaled + fixed`, drawn towards 1, and its cost."""
    squares, scaled, fixed, weight = map(np.asarray, (squares, scaled, fixed, weight))
    best, prior_rows = np.zeros(squares.shape[1]), recipe.validation_prior_rows
    for reach in (12.0, 3.0, 0.75, 0.19, 0.05):
        costs, steps = [], np.linspace(-reach, reach, 7)
        for step in steps:
            variance = np.exp(best + step) * scaled + fixed
            data = weight[:, 0] @ (np.log(variance) + squares / variance)
            costs.append(data + prior_rows * (best + step + np.exp(-best - step)))
        best += steps[np.argmin(costs, 0)]
    return np.exp(best), np.min(costs, 0)


def _scaled_by_training_rows(
    problem: Problem, process: GaussianProcess, trust: float
) -> GaussianProcess:
    """Fits the noise and the variance's factor to leave-one-out residuals of the training rows.

    Those of the GP without the units are honest, but too large where the network beats that GP.
    Those with the units are too small where the network has overfitted. `trust` weighs the two.
    """
    recipe, rows, setup = problem.recipe.scaling, problem.training_rows, problem.setup
    noise, full = setup.noise, setup.layout.full
    posterior, (signal, ridge) = process.posterior, process.hyperparameters
    weight = rows.weight * process.features.weight_scale
    target = process.features.standardise(rows.target)
    at, units = process.locate(setup.family, rows.inputs, rows.units)
    spread = tf.square(at.points) @ posterior.remaining[:, :-1]
    kept = tf.maximum(1 - weight * spread / ridge, 1e-6)  # one less the leverage
    kept_with_units = tf.maximum(kept - weight * squared_norm(at.units) / shared_ridge(ridge), 1e-6)
    without, with_units = (target - posterior.mean(at, t) for t in (0.0, 1.0))
    squares = (1 - trust) * tf.square(without / kept)
    squares += trust * tf.square(with_units / kept_with_units)
    errors = target - process.features.standardise(rows.mean)
    if not full:
        # These methods have no term for the network's own distance from the GP.
        squares = tf.square(errors / kept)
    squares += MIN_VARIANCE
    if full:
        network = weighted_mean(tf.square(errors) + MIN_VARIANCE, weight)
        share = _error_share(recipe, network, weighted_mean(squares, weight), trust)
        offsets = errors - (1 - trust) * without - trust * with_units
        extrapolation = _fit_extrapolation(recipe, process.features, rows, offsets, share)
        process = process._replace(extrapolation=extrapolation)
        squares *= share

    variance = signal * (unexplained(at) + spread / kept + squared_norm(at.units))
    cap = tf.constant(np.quantile(variance, recipe.cap_quantile, axis=0))
    shape = NoiseShape.constant(at.basis.shape[1], units.shape[1], len(signal))
    if isinstance(noise, str):
        # The evidence counts k - Q as noise. It is in the variance too, so it is taken out here.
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
        factor = tf.constant(_best_factor(recipe, squares, variance, floor, weight)[0])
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


def _scaled_by_validation_rows(
    problem: Problem, process: GaussianProcess, rows: Rows
) -> GaussianProcess:
    """Fits a factor and the disagreement's discount for each output. Neither shrinks the excess."""
    recipe, scaling, extrapolation = problem.recipe.scaling, process.scaling, process.extrapolation
    moments = process.moments(problem.setup.family, rows)
    known_noise = not isinstance(problem.setup.noise, str)
    fixed = moments.excess + moments.unknown + float(known_noise) * moments.noise
    scaled = tf.nn.relu(moments.function + moments.noise - fixed)
    weight, squares = rows.relative_weight(), tf.square(rows.target - rows.mean)

    def fit(disagreement: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
        return _best_factor(recipe, squares, scaled, fixed + tf.square(disagreement), weight)

    if extrapolation is None:
        factor, _ = fit(moments.disagreement)
    else:
        discounts, scale = np.array(recipe.discounts), process.features.target_scale
        tried = (extrapolation._replace(discount=d) for d in recipe.discounts)
        factors, costs = zip(
            *(fit(e.discounted(moments.offset, scale)) for e in tried), strict=True
        )
        # Where the rows are too few to tell, the penalty leaves the disagreement undiscounted.
        best = np.argmin(costs - recipe.discount_penalty * np.log1p(-discounts[:, None]), 0)
        factor = np.choose(best, factors)
        extrapolation = extrapolation._replace(discount=tf.constant(discounts[best]))
    scaling = scaling._replace(
        noise=scaling.noise * (1 if known_noise else factor),
        within_cap=scaling.within_cap * factor,
        beyond_cap=tf.maximum(scaling.beyond_cap, recipe.far_margin * scaling.within_cap * factor),
    )
    return process._replace(scaling=scaling, extrapolation=extrapolation)


def fit_regression(problem: Problem, features: Features, statistics: Statistics) -> GaussianProcess:
    setup, validation = problem.setup, problem.validation_rows
    least = _least_ridge(problem, features)
    known = None if isinstance(setup.noise, str) else tf.square(setup.noise / features.target_scale)
    spectrum = Spectrum.of(statistics, setup.layout.features[0])
    hyperparameters, _ = maximise_evidence(problem.recipe.prior, spectrum, known, least)
    process = GaussianProcess.unscaled(features, hyperparameters, statistics, spectrum)
    process = _scaled_by_training_rows(problem, process, _trust(problem, statistics))
    process = process.for_method(setup.method)
    return _scaled_by_validation_rows(problem, process, validation) if validation else process


def unfitted(problem: Problem, features: Features, statistics: Statistics) -> GaussianProcess:
    """The posterior under fixed hyperparameters, for where there are no targets to fit them to."""
    layout, ridge = problem.setup.layout, problem.recipe.prior.classifier_ridge
    spectrum = Spectrum.of(statistics, layout.features[0])
    fixed = Hyperparameters.fixed(layout.variances, ridge)
    process = GaussianProcess.unscaled(features, fixed, statistics, spectrum)
    return process.for_method(problem.setup.method)


def fit_classifier(
    problem: Problem, features: Features, statistics: Statistics, loss: Loss
) -> GaussianProcess:
    """Without validation rows the probabilities are only ever softened, and by little."""
    recipe, family, rows = problem.recipe.scaling, problem.setup.family, problem.validation_rows
    process = unfitted(problem, features, statistics)
    if rows is None:
        softening = recipe.least_softening + recipe.softening * (1 - _trust(problem, statistics))
        alpha, beta = 1.0, softening / np.median(process.left_out(family, problem.training_rows)[0])
    else:
        rows = rows._replace(weight=tf.constant(rows.relative_weight()))
        alpha, beta = fit_temperature(recipe, rows, process.moments(family, rows).function, loss)
    factor, temperature = tf.constant([beta / PROBIT], tf.float64), tf.constant(alpha, tf.float64)
    scaling = process.scaling._replace(
        within_cap=factor, beyond_cap=factor, unknown=factor[0], temperature=temperature
    )
    return process._replace(scaling=scaling)


def temper(logits: tf.Tensor, variance: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """`logits / sqrt(α + βv)`, where `variance` already has `β` as its factor."""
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
