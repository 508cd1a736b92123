"""Fits the GP, and sizes its error bars by residuals: leave-one-out, then of validation rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import optimize

from keras_nnip._core.blends import with_far_rows
from keras_nnip._core.devices import on_cpu
from keras_nnip._core.distances import distances, usual_distances
from keras_nnip._core.linalg import cast, squared_norm
from keras_nnip._core.recipe import ScalingRecipe
from keras_nnip._core.rows import Rows, weighted_mean
from keras_nnip._gp.extrapolation import Extrapolation, filled, landmark_counts
from keras_nnip._gp.ids import hidden_error, with_new_ids
from keras_nnip._gp.known_inputs import KnownInputs
from keras_nnip._gp.noise import fit_noise_shape
from keras_nnip._gp.other_columns import OtherColumns
from keras_nnip._gp.posterior import (
    MIN_VARIANCE,
    Hyperparameters,
    condition,
    maximise_evidence,
    points_solver,
    shared_ridge,
    unexplained,
)
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Features, GaussianProcess, Moments
from keras_nnip._gp.solver import Solver, left_out
from keras_nnip._gp.sparse import Sums

# The probit approximation: a variance `V` of the logits divides them by `sqrt(1 + πV/8)`.
PROBIT = np.pi / 8
_LOGITS_AT_ONCE = 2**20
# Each row's negative log likelihood `[N, 1]`, from its logits and its target.
Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def _trust(problem: Problem, statistics: Sums) -> float:
    """`exp(-p/N)`: a network with `p` parameters can hide about `p/N` of the noise on `N` rows."""
    return math.exp(-problem.network.parameters / float(statistics.rows))


def _least_ridge(problem: Problem, features: Features) -> float:
    """The mean of `k - Q`. The evidence ignores it, so units that explain little get a huge s²."""
    if problem.setup.layout.full:
        return 0.0
    gp, inputs = features.gp(problem.setup.family), problem.training_rows.inputs
    return float(tf.reduce_mean(gp.prior(inputs) - squared_norm(gp.design(inputs))))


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
    problem: Problem, process: GaussianProcess, offsets: tf.Tensor, share: tf.Tensor
) -> Extrapolation:
    features, rows, blank = process.features, problem.training_rows, process.extrapolation
    assert blank is not None
    recipe, (own, count) = problem.recipe.scaling, landmark_counts(problem.setup.layout)
    points = features.inducing.points.numpy()[np.any(features.inducing.whitening, 1)]
    embedded = features.embed(rows.inputs).numpy()
    points = with_far_rows(points, rows, embedded, own - len(points), "landmarks")
    apart = distances(embedded[problem.first_copies], points)
    radius = np.quantile(usual_distances(apart), recipe.cap_quantile)
    usual = np.quantile(np.abs(offsets), recipe.cap_quantile, axis=0)
    values = radius, recipe.far_slope, usual, 1 - np.sqrt(share)
    return Extrapolation._make([filled(points, count), *cast(values, tf.float64), blank.widening])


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
    problem: Problem,
    process: GaussianProcess,
    trust: float,
    hidden: np.ndarray,
    finer: list[np.ndarray] | None,
) -> GaussianProcess:
    """Fits the noise and the variance's factor to leave-one-out residuals of the training rows.

    Those of the GP without the units are honest, but too large where the network beats that GP.
    Those with the units are too small where the network has overfitted. `trust` weighs the two.
    Both lack the error that is `hidden` in the vectors of ids. `finer` are the smoother's means
    without the row and without its input, which foretell the network's errors better.
    """
    recipe, rows, setup = problem.recipe.scaling, problem.training_rows, problem.setup
    noise, full = setup.noise, setup.layout.full
    posterior, (signal, ridge) = process.posterior, process.hyperparameters
    weight = rows.weight * process.features.weight_scale
    target = process.features.standardise(rows.target)
    at, units = process.locate(setup.family, process.features.embed(rows.inputs), rows.units)
    spread = tf.square(at.points) @ posterior.remaining[:, :-1]
    leverage = weight * spread / ridge
    leverage_with_units = leverage + weight * squared_norm(at.units) / shared_ridge(ridge)
    without, with_units = (target - posterior.mean(at, t) for t in (0.0, 1.0))
    errors = target - process.features.standardise(rows.mean)

    repeats = problem.repeats

    def squared_errors(total: Callable[[Any], Any]) -> tf.Tensor:
        if not full:
            # These methods have no term for the network's own distance from the GP.
            return tf.square(left_out(errors, leverage, total)) + MIN_VARIANCE
        squares = (1 - trust) * tf.square(left_out(without, leverage, total)) + MIN_VARIANCE
        return squares + trust * tf.square(left_out(with_units, leverage_with_units, total))

    squares, new_squares, share = squared_errors(np.asarray), squared_errors(repeats.total), 1.0
    if full:
        network = weighted_mean(tf.square(errors) + MIN_VARIANCE, weight)
        once = weight * repeats.once
        coarse = best = weighted_mean(new_squares, once)
        if finer is not None:
            # The errors of a few points are mostly their own, and hide where the network's are.
            fine = [tf.square(target - process.features.standardise(mean)) for mean in finer]
            best = tf.maximum(weighted_mean(fine[1], once), recipe.overfit_margin * network)
            best = tf.minimum(coarse, best)
            both = [each + tf.square(errors) + MIN_VARIANCE for each in fine]
            # Errors as large as the GP's are the network's misfit, which the disagreement covers.
            level = tf.minimum(network / coarse, 1)
            unit = (1 - level) * coarse / weighted_mean(both[1], once)
            squares = level * squares + unit * both[0]
            new_squares = level * new_squares + unit * both[1]
        share = _error_share(recipe, network, best, trust) * best / coarse
        offsets = errors - (1 - trust) * without - trust * with_units
        extrapolation = _fit_extrapolation(problem, process, offsets, share)
        process = process._replace(extrapolation=extrapolation)
    seen = tf.square(process.features.target_scale) * weighted_mean(share * squares, weight)
    inflation = 1 + hidden / seen
    squares, new_squares = (share * inflation * each for each in (squares, new_squares))

    variance = signal * (unexplained(at) + left_out(spread, leverage) + squared_norm(at.units))
    cap = tf.constant(np.quantile(variance, recipe.cap_quantile, axis=0))
    shape, told = process.noise_shape, 1.0
    if isinstance(noise, str):
        # The evidence counts k - Q as noise. It is in the variance too, so it is taken out here.
        unheld = weighted_mean(unexplained(at), weight)
        floor = signal * tf.maximum(ridge - unheld, recipe.least_noise_share * ridge)
        ratios = squares / (floor + variance)
        total = tf.reduce_sum(weight * ratios, 0) + recipe.scale_prior_rows
        factor = total / (tf.reduce_sum(weight) + recipe.scale_prior_rows)
        floor *= factor
        if noise == "auto" and rows.size >= recipe.noise.least_rows:
            if rows.others is not None:
                columns = OtherColumns.of(recipe.noise, rows, ratios, weight)
                process, told = process._replace(other_columns=columns), tf.exp(columns(rows))
            ratios /= told
            shape = fit_noise_shape(recipe.noise, at, posterior.rotation, units, ratios, weight)
    else:
        floor = tf.square(noise / process.features.target_scale)
        factor = tf.constant(_best_factor(recipe, squares, variance, floor, weight)[0])
    scaling = process.scaling._replace(
        noise=floor,
        within_cap=factor,
        beyond_cap=recipe.far_margin * tf.maximum(factor, 1),
        cap=cap,
        unknown=tf.constant(recipe.far_margin, tf.float64),
        trust=tf.constant(trust, tf.float64),
        disagreement=tf.constant(float(full), tf.float64),
    )
    process = process._replace(noise_shape=shape, scaling=scaling)
    if not repeats.repeated.any():
        return process
    # All that was fitted to rows as they came. New inputs are like those that were left out whole.
    usual = told * shape.factor(at, units) * (floor + factor * variance)
    ratio = weighted_mean(new_squares / usual, weight * repeats.once)
    if full:
        known = KnownInputs.of(rows.inputs.numpy()[repeats.first], len(signal))
        process = process._replace(known_inputs=known)
    return _rescaled(problem, process, ratio / weighted_mean(squares / usual, weight))


def _rescaled(problem: Problem, process: GaussianProcess, factor: Any) -> GaussianProcess:
    """With a `factor` on the variance, but for that of known inputs. The excess never shrinks."""
    scaling = process.scaling
    known = process.known_inputs
    margin = problem.recipe.scaling.far_margin
    scaling = scaling._replace(
        noise=scaling.noise * (factor if _fits_noise(problem) else 1),
        within_cap=scaling.within_cap * factor,
        beyond_cap=tf.maximum(scaling.beyond_cap, margin * scaling.within_cap * factor),
    )
    if known is not None and _fits_noise(problem):
        known = known._replace(log_factor=known.log_factor - np.log(factor))
    return process._replace(scaling=scaling, known_inputs=known)


def _fits_noise(problem: Problem) -> bool:
    return isinstance(problem.setup.noise, str)


def _scaled_by_ordinary_rows(
    problem: Problem, process: GaussianProcess, rows: Rows
) -> GaussianProcess:
    """Fits a factor and the disagreement's discount for each output."""
    recipe, extrapolation = problem.recipe.scaling, process.extrapolation
    moments = process.moments(problem.setup.family, rows)
    fixed = moments.excess + float(not _fits_noise(problem)) * moments.noise
    scaled = tf.nn.relu(moments.function + moments.noise - fixed)
    weight, squares = rows.relative_weight(), tf.square(rows.target - rows.mean)

    def fit(disagreement: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
        return _best_factor(recipe, squares, scaled, fixed + tf.square(disagreement), weight)

    if extrapolation is None:
        return _rescaled(problem, process, fit(moments.disagreement)[0])
    discounts, scale = np.array(recipe.discounts), process.features.target_scale
    tried = (extrapolation._replace(discount=d) for d in recipe.discounts)
    factors, costs = zip(*(fit(e.discounted(moments.offset, scale)) for e in tried), strict=True)
    # Where the rows are too few to tell, the penalty leaves the disagreement undiscounted.
    best = np.argmin(costs - recipe.discount_penalty * np.log1p(-discounts[:, None]), 0)
    extrapolation = extrapolation._replace(discount=tf.constant(discounts[best]))
    return _rescaled(
        problem, process._replace(extrapolation=extrapolation), np.choose(best, factors)
    )


def _scaled_at_known_inputs(
    problem: Problem, process: GaussianProcess, rows: Rows
) -> GaussianProcess:
    known, moments = process.known_inputs, process.moments(problem.setup.family, rows)
    if known is None or not _fits_noise(problem):
        return process
    scaled = moments.function - moments.excess + moments.noise
    squares, fixed = tf.square(rows.target - rows.mean), tf.nn.relu(moments.variance - scaled)
    factor, _ = _best_factor(problem.recipe.scaling, squares, scaled, fixed, rows.relative_weight())
    return process._replace(
        known_inputs=known._replace(log_factor=known.log_factor + np.log(factor))
    )


def _scaled_at_new_ids(
    problem: Problem, process: GaussianProcess, rows: Rows, margin: float = 1
) -> GaussianProcess:
    """One factor serves all outputs."""
    moments, outputs = process.moments(problem.setup.family, rows), rows.mean.shape[1]
    squares, fixed = margin * tf.square(rows.target - rows.mean), moments.variance - moments.unknown
    parts = (
        squares,
        moments.unknown,
        tf.nn.relu(fixed),
        np.tile(rows.relative_weight() / outputs, outputs),
    )
    factor, _ = _best_factor(problem.recipe.scaling, *(np.reshape(part, (-1, 1)) for part in parts))
    return process._replace(
        scaling=process.scaling._replace(unknown=process.scaling.unknown * factor[0])
    )


def populations(rows: Rows | None, moments: Callable[[Rows], Moments]) -> list[Rows | None]:
    """The ordinary rows, those with known inputs and those with new ids. None is no rows."""
    if rows is None:
        return [None, None, None]
    found = moments(rows)
    kind = np.where(np.any(found.unknown, 1), 2, np.ravel(found.repeated))
    return [rows.take(np.flatnonzero(kind == i)) if np.any(kind == i) else None for i in range(3)]


def _unscaled(
    setup: Setup, features: Features, sums: Sums, solver: Solver, hyperparameters: Hyperparameters
) -> GaussianProcess:
    """With the posterior variance as it is, and no noise."""
    blank, one = setup.blank("process"), tf.ones([], tf.float64)
    ones = tf.ones_like(hyperparameters.ridge)
    return blank._replace(
        features=features,
        hyperparameters=hyperparameters,
        posterior=condition(features.inducing.whitening, sums, solver, hyperparameters.ridge),
        scaling=blank.scaling._replace(
            within_cap=ones, beyond_cap=ones, unknown=one, temperature=one
        ),
    )


def fit_regression(
    problem: Problem, features: Features, statistics: Sums, finer: list[np.ndarray] | None
) -> GaussianProcess:
    setup, least = problem.setup, _least_ridge(problem, features)
    known = None if isinstance(setup.noise, str) else tf.square(setup.noise / features.target_scale)
    solver = points_solver(statistics, setup.layout.features[0])
    hyperparameters, _ = maximise_evidence(problem.recipe.prior, statistics, solver, known, least)
    process = _unscaled(setup, features, statistics, solver, hyperparameters)
    hidden = hidden_error(problem, features.categories, statistics.categories)
    process = _scaled_by_training_rows(problem, process, _trust(problem, statistics), hidden, finer)
    process = process.for_method(setup.method)
    ordinary, repeated, new_ids = populations(
        problem.validation_rows, partial(process.moments, setup.family)
    )
    if ordinary:
        process = _scaled_by_ordinary_rows(problem, process, ordinary)
    if repeated:
        process = _scaled_at_known_inputs(problem, process, repeated)
    if stand_ins := with_new_ids(problem, features.categories):
        process = _scaled_at_new_ids(
            problem, process, stand_ins, problem.recipe.scaling.new_id_margin
        )
    return _scaled_at_new_ids(problem, process, new_ids) if new_ids else process


def unfitted(problem: Problem, features: Features, statistics: Sums) -> GaussianProcess:
    """The posterior under fixed hyperparameters, for where there are no targets to fit them to."""
    setup, one = problem.setup, tf.ones([problem.setup.layout.variances], tf.float64)
    solver = points_solver(statistics, setup.layout.features[0])
    fixed = Hyperparameters(one, problem.recipe.prior.classifier_ridge * one)
    return _unscaled(setup, features, statistics, solver, fixed).for_method(setup.method)


def fit_classifier(
    problem: Problem, features: Features, statistics: Sums, loss: Loss
) -> GaussianProcess:
    """Without validation rows the probabilities are only ever softened, and by little."""
    recipe, family, rows = problem.recipe.scaling, problem.setup.family, problem.validation_rows
    process = unfitted(problem, features, statistics)
    if rows is None:
        softening = recipe.least_softening + recipe.softening * (1 - _trust(problem, statistics))
        alpha, beta = 1.0, softening / np.median(process.left_out(family, problem.distinct_rows)[0])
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
