"""Fits the first GP, and brings its variance to the size of the errors.

Where there is a smoother, that variance only tells the scale's fit where errors are large, and how
they grow far from the data. Without one, it is the Normal's.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._core.linalg import cast, squared_norm, with_columns
from keras_nnip._core.pull import with_bounded_pull
from keras_nnip._core.rows import Rows, weighted_mean
from keras_nnip._gp.known_inputs import KnownInputs
from keras_nnip._gp.noise import fit_noise_shape
from keras_nnip._gp.other_columns import OtherColumns
from keras_nnip._gp.posterior import (
    MIN_VARIANCE,
    Hyperparameters,
    condition,
    maximise_evidence,
    points_solver,
    unexplained,
)
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Features, GaussianProcess
from keras_nnip._gp.solver import Solver, left_out
from keras_nnip._gp.sparse import Sums


def _trust(problem: Problem, statistics: Sums) -> float:
    """`exp(-p/N)`: a network with `p` parameters can hide about `p/N` of the noise on `N` rows."""
    return math.exp(-problem.network.parameters / float(statistics.rows))


def _least_ridge(problem: Problem, features: Features) -> float:
    """The mean of `k - Q`. The evidence ignores it, so units that explain little get a huge s²."""
    if problem.setup.layout.full:
        return 0.0
    gp, inputs = features.gp(problem.setup.family), problem.training_rows.inputs
    return float(tf.reduce_mean(gp.prior(inputs) - squared_norm(gp.design(inputs))))


def _best_factor(squares: Any, scaled: Any, fixed: Any, weight: Any, prior_rows: float) -> Any:
    """The `s` `[K]` of least NLL under `s scaled + fixed`, drawn towards 1."""
    squares, scaled, fixed, weight = map(np.asarray, (squares, scaled, fixed, weight))
    best = np.zeros(squares.shape[1])
    for reach in (12.0, 3.0, 0.75, 0.19, 0.05):
        costs, steps = [], np.linspace(-reach, reach, 7)
        for step in steps:
            variance = np.exp(best + step) * scaled + fixed
            data = np.sum(weight * (np.log(variance) + squares / variance), 0)
            costs.append(data + prior_rows * (best + step + np.exp(-best - step)))
        best += steps[np.argmin(costs, 0)]
    return tf.constant(np.exp(best))


def _keeps_to_noise(setup: Setup, smoothed: Any) -> bool:
    """A known noise that is too low gives the GP a wild signal, so a `Split` applies it instead."""
    return smoothed is None and not isinstance(setup.noise, str)


def _scaled(problem: Problem, process: GaussianProcess, smoothed: Any) -> GaussianProcess:
    """To the training rows' errors with their inputs left out: about `smoothed`, or its own."""
    recipe, rows, setup = problem.recipe.scaling, problem.training_rows, problem.setup
    features, posterior = process.features, process.posterior
    signal, ridge = process.hyperparameters
    weight, target = rows.weight * features.weight_scale, features.standardise(rows.target)
    at, units = process.locate(setup.family, features.embed(rows.inputs), rows.units)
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
    if not _keeps_to_noise(setup, smoothed):
        # The evidence counts k - Q as noise. It is in the variance too, so it is taken out here.
        unheld = weighted_mean(unexplained(at), weight)
        noise = signal * tf.maximum(ridge - unheld, recipe.least_noise_share * ridge)
        ratios = squares / (noise + variance)
        total = tf.reduce_sum(known * ratios, 0) + recipe.scale_prior_rows
        factor = total / (tf.reduce_sum(known, 0) + recipe.scale_prior_rows)
        noise *= factor
        if setup.noise == "auto" and rows.size >= recipe.noise.least_rows:
            if rows.others is not None:
                columns = OtherColumns.of(recipe.noise, rows, ratios, weight)
                process = process._replace(other_columns=columns)
                ratios /= tf.exp(columns(rows))
            fit = partial(fit_noise_shape, recipe.noise, at, posterior.rotation, units)
            shape = fit(ratios, weight)
            for outputs in problem.seldom_known:
                own = fit(tf.gather(ratios, outputs, axis=1), known[:, outputs[0], None])
                shape = cast(with_columns(shape, own, outputs), tf.float64)
            process = process._replace(noise_shape=shape)
    else:
        noise = tf.square(setup.noise / features.target_scale)
        factor = _best_factor(squares, variance, noise, known, recipe.validation_prior_rows)
    scaling = process.scaling._replace(
        noise=noise,
        within_cap=factor,
        beyond_cap=recipe.far_margin * tf.maximum(factor, 1),
        cap=tf.constant(np.quantile(variance, recipe.cap_quantile, axis=0)),
        unknown=tf.constant(recipe.far_margin, tf.float64),
        disagreement=tf.constant(float(setup.layout.full), tf.float64),
    )
    return process._replace(scaling=scaling)


def _validated(problem: Problem, process: GaussianProcess, rows: Rows) -> GaussianProcess:
    """With one more factor on the variance of ordinary rows. A known noise stays."""
    recipe, scaling = problem.recipe.scaling, process.scaling
    moments = process.moments(problem.setup.family, rows)
    fits_noise = isinstance(problem.setup.noise, str)
    scaled = tf.nn.relu(moments.function - moments.excess - moments.unknown)
    scaled += float(fits_noise) * moments.noise
    squares, fixed = tf.square(rows.target - rows.mean), tf.nn.relu(moments.variance - scaled)
    weight = with_bounded_pull(problem.recipe.wild, rows).target_weight
    factor = _best_factor(squares, scaled, fixed, weight, recipe.validation_prior_rows)
    scaling = scaling._replace(
        noise=scaling.noise * (factor if fits_noise else 1),
        within_cap=scaling.within_cap * factor,
        beyond_cap=tf.maximum(scaling.beyond_cap, recipe.far_margin * scaling.within_cap * factor),
    )
    return process._replace(scaling=scaling)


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
    problem: Problem, features: Features, statistics: Sums, smoothed: np.ndarray | None
) -> GaussianProcess:
    """`smoothed` are the smoother's means at the training rows, had it not seen their inputs."""
    setup, least = problem.setup, _least_ridge(problem, features)
    keeps = _keeps_to_noise(setup, smoothed)
    known = tf.square(setup.noise / features.target_scale) if keeps else None
    solver = points_solver(statistics, setup.layout.features[0])
    hyperparameters, _ = maximise_evidence(problem.recipe.prior, statistics, solver, known, least)
    process = _unscaled(setup, features, statistics, solver, hyperparameters)
    process = _scaled(problem, process, smoothed).for_method(setup.method)
    if smoothed is None:
        rows = problem.validation_rows
        return process if rows is None else _validated(problem, process, rows)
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
    fixed = Hyperparameters(one, problem.recipe.prior.classifier_ridge * one)
    return _unscaled(setup, features, statistics, solver, fixed).for_method(setup.method)
