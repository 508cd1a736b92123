"""Fits the first GP, and brings its variance to the size of the errors.

Where there is a smoother, that variance only tells the scale's fit where errors are large, and how
they grow far from the data. Without one, it is the Normal's.
"""

import math
from functools import partial

import numpy as np
import tensorflow as tf

from keras_nnip._core.linalg import cast, squared_norm, with_columns
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.robust import robustly_weighted
from keras_nnip._core.rows import Rows, weighted_mean
from keras_nnip._core.types import Array
from keras_nnip._gp.known_inputs import KnownInputs
from keras_nnip._gp.noise import OtherColumns, fit_noise_shape
from keras_nnip._gp.posterior import (
    MIN_VARIANCE,
    Coordinates,
    Hyperparameters,
    condition,
    maximise_evidence,
    points_solver,
    unexplained,
)
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Features, GaussianProcess
from keras_nnip._gp.sparse import Solver, Sums, left_out


def _trust(problem: Problem, statistics: Sums) -> float:
    """`exp(-p/N)`: a network with `p` parameters can hide about `p/N` of the noise on `N` rows."""
    return math.exp(-problem.network.parameters / float(statistics.rows))


def _least_ridge(problem: Problem, features: Features) -> float:
    """The mean of `k - Q`. Under a smaller ridge, units that explain little would get a huge s²."""
    if problem.setup.layout.full:
        return 0.0
    gp, inputs = features.gp(problem.setup.family), problem.training_rows.inputs
    return float(tf.reduce_mean(gp.prior(inputs) - squared_norm(gp.design(inputs))))


def best_factor(
    squares: Array, scaled: Array, fixed: Array, weight: Array, prior_rows: np.ndarray | float
) -> np.ndarray:
    """The `s` `[K]` under which a Normal of variance `s scaled + fixed` best fits the `squares`.

    `prior_rows` made-up rows say that it is 1. It iterates on the likelihood's fixed point.
    """
    squares, scaled, fixed, weight = map(np.asarray, (squares, scaled, fixed, weight))
    factor = np.ones(squares.shape[1])
    for _ in range(RECIPE.common.reweighting_steps):
        variance = factor * scaled + fixed
        share = weight * factor * scaled / variance
        wanted = factor * np.sum(share * squares / variance, 0) + prior_rows
        factor = wanted / (share.sum(0) + prior_rows)
    return factor


def _keeps_to_noise(setup: Setup, smoothed: np.ndarray | None) -> bool:
    """Whether this GP takes the user's `noise`. If there is a smoother, the `Split` does instead.

    A known noise that is too low would give the GP a wild signal.
    """
    return smoothed is None and not isinstance(setup.noise, str)


def _with_varying_noise(
    problem: Problem, process: GaussianProcess, at: Coordinates, ratios: Array, weight: tf.Tensor
) -> GaussianProcess:
    """Fits how the noise varies, to the `ratios` of squared errors to their expected size."""
    rows = problem.training_rows
    if rows.others is not None:
        columns = OtherColumns.of(rows, ratios, weight)
        process, ratios = process._replace(other_columns=columns), ratios / tf.exp(columns(rows))
    units = process.features.units(rows.units)
    fit = partial(fit_noise_shape, at, process.posterior.rotation, units)
    shape = fit(ratios, weight)
    for outputs in problem.seldom_known:
        own = fit(tf.gather(ratios, outputs, axis=1), weight * rows.presence[:, outputs[:1]])
        shape = cast(with_columns(shape, own, outputs), tf.float64)
    return process._replace(noise_shape=shape)


def _scaled(
    problem: Problem, process: GaussianProcess, smoothed: np.ndarray | None
) -> GaussianProcess:
    """Scales the GP's variance to the training rows' leave-one-out errors.

    Those are the errors of the `smoothed` means if there are any, and else the GP's own.
    """
    rows, setup = problem.training_rows, problem.setup
    features, posterior = process.features, process.posterior
    signal, ridge = process.hyperparameters
    weight, target = rows.weight * features.weight_scale, features.standardise(rows.target)
    at, _ = process.locate(setup.family, features.embed(rows.inputs), rows.units)
    spread = tf.square(at.points) @ posterior.remaining[:, :-1]
    if smoothed is None:
        # Under "units" and "weights", the network is the GP's mean.
        own = posterior.mean(at, 0.0) if setup.layout.full else features.standardise(rows.mean)
        errors = left_out(target - own, weight * spread / ridge, problem.repeats.total)
    else:
        errors = target - features.standardise(smoothed)
    squares, weight = tf.square(errors) + MIN_VARIANCE, weight * problem.repeats.once
    variance = signal * (unexplained(at) + left_out(spread, weight * spread / ridge))
    variance += signal * squared_norm(at.units)
    known = weight * rows.presence
    if _keeps_to_noise(setup, smoothed):
        noise = tf.square(setup.noise / features.target_scale)
        factor = tf.constant(best_factor(squares, variance, noise, known, RECIPE.rows.least))
    else:
        # The evidence counts k - Q as noise. It is in the variance too, so it is taken out here.
        unheld = weighted_mean(unexplained(at), weight)
        noise = signal * tf.maximum(ridge - unheld, RECIPE.common.floor * ridge)
        ratios = squares / (noise + variance)
        # One made-up row, with a ratio of 1, keeps a handful of rows from claiming no error.
        factor = (tf.reduce_sum(known * ratios, 0) + 1) / (tf.reduce_sum(known, 0) + 1)
        noise *= factor
        if setup.noise == "auto" and rows.size >= RECIPE.rows.least:
            process = _with_varying_noise(problem, process, at, ratios, weight)
    far_margin = tf.constant(RECIPE.first_gp.far_margin, tf.float64)
    scaling = process.scaling._replace(
        noise=noise,
        within_cap=factor,
        beyond_cap=far_margin * tf.maximum(factor, 1),
        cap=tf.constant(np.quantile(variance, 1 - RECIPE.shares.small, axis=0)),
        unknown=far_margin,
        disagreement=tf.constant(float(setup.layout.full), tf.float64),
    )
    return process._replace(scaling=scaling)


def _validated(setup: Setup, process: GaussianProcess, rows: Rows) -> GaussianProcess:
    """Rescales the variance of ordinary rows to the validation `rows`. A known noise stays."""
    scaling, moments = process.scaling, process.moments(setup.family, rows)
    fits_noise = isinstance(setup.noise, str)
    scaled = tf.nn.relu(moments.function - moments.excess - moments.unknown)
    scaled += float(fits_noise) * moments.noise
    squares, fixed = tf.square(rows.target - rows.mean), tf.nn.relu(moments.variance - scaled)
    weight = robustly_weighted(rows).target_weight
    factor = best_factor(squares, scaled, fixed, weight, RECIPE.rows.least)
    within_cap = scaling.within_cap * factor
    scaling = scaling._replace(
        noise=scaling.noise * (factor if fits_noise else 1),
        within_cap=within_cap,
        beyond_cap=tf.maximum(scaling.beyond_cap, RECIPE.first_gp.far_margin * within_cap),
    )
    return process._replace(scaling=scaling)


def _unscaled(
    setup: Setup, features: Features, sums: Sums, solver: Solver, hyperparameters: Hyperparameters
) -> GaussianProcess:
    """The GP given its statistics, with its posterior variance as it is, and no noise."""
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
    problem: Problem, features: Features, statistics: Sums, smoothed: np.ndarray | None
) -> GaussianProcess:
    """A regression's first GP. `smoothed` are the smoother's leave-one-out means, if it has one."""
    setup, least = problem.setup, _least_ridge(problem, features)
    keeps = _keeps_to_noise(setup, smoothed)
    known = tf.square(setup.noise / features.target_scale) if keeps else None
    solver = points_solver(statistics, setup.layout.features[0])
    hyperparameters, _ = maximise_evidence(statistics, solver, known, least)
    process = _unscaled(setup, features, statistics, solver, hyperparameters)
    process = _scaled(problem, process, smoothed).for_method(setup.method)
    if smoothed is None:
        rows = problem.validation_rows
        return process if rows is None else _validated(setup, process, rows)
    trust = tf.constant(_trust(problem, statistics), tf.float64)
    process = process._replace(scaling=process.scaling._replace(trust=trust))
    if not problem.repeats.repeated.any():
        return process
    inputs = problem.training_rows.inputs.numpy()[problem.repeats.first]
    return process._replace(known_inputs=KnownInputs.of(inputs, setup.layout.variances))


def unfitted(problem: Problem, features: Features, statistics: Sums) -> GaussianProcess:
    """The posterior under fixed hyperparameters, for where there are no targets to fit them to."""
    setup, one = problem.setup, tf.ones([problem.setup.layout.variances], tf.float64)
    solver = points_solver(statistics, setup.layout.features[0])
    fixed = Hyperparameters(one, RECIPE.common.usual_ridge * one)
    return _unscaled(setup, features, statistics, solver, fixed).for_method(setup.method)
