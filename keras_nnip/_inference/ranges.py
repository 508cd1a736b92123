"""Targets that are known only to lie above a floor: missing ones, and censored ones.

The scale and the shape are fitted to those ranges themselves. But the GPs' sums need a value and a
weight, which come from a guess of the target's distribution: first a Normal around the network, and
then each fit in turn. They are those of a Newton step on the likelihood of the range. A floor at the
normal score `z`, where the hazard is `λ`, tells as much as `λ (λ - z)` targets at `1 / (λ - z)`. So
a missing target has no weight. Its stand-in is a random draw, for the sums that outputs share.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import stats

from keras_nnip._core.layout import Blocks
from keras_nnip._core.linalg import cast
from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import Sample
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._likelihoods.johnson_su import Warped
from keras_nnip._predictive.fit_centre import CentreSmoothing, restacked
from keras_nnip._predictive.regression import latent
from keras_nnip._predictive.scoring import drawn
from keras_nnip._tasks import task_of

Guess = Callable[[Rows], Warped]  # at rows in float64
_FURTHEST, _MOST_SCALES = 6.0, 1.3


def _linearised(dist: Warped, floor: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The stand-ins and their worth."""
    z = np.clip(dist._scores(floor)[1], -_FURTHEST, _FURTHEST)
    hazard = np.exp(stats.norm.logpdf(z) - stats.norm.logsf(z))
    # A heavy tail must not carry a stand-in off, and with it the next fit.
    most = np.maximum(floor, dist._at_score(0.0)) + _MOST_SCALES * dist.scale
    values = np.clip(dist._at_score(tf.constant(1 / (hazard - z))), floor, most)
    return values, hazard * (hazard - z)


def filled(rows: Rows, guess: Guess) -> Rows:
    """With stand-ins for the targets that are not exact."""
    if rows.floor is None:
        return rows
    target, worth = np.array(rows.target), np.ones(rows.weight.shape)
    if len(places := np.flatnonzero(~rows.exact.all(1))):
        some = rows.take(places).in_float64()
        if some.censored.any():
            target[places], worth[places] = _linearised(guess(some), some.floor)
        else:
            found = drawn(guess(some), some.floor, some.key)
            target[places] = np.where(some.exact, target[places], found)
    return rows._replace(target=tf.constant(target), worth=tf.constant(worth, rows.weight.dtype))


def with_stand_ins(problem: Problem, guess: Guess) -> Problem:
    def sample(given: Sample | None) -> Any:
        return given and given._replace(rows=filled(given.rows, guess))

    return replace(
        problem, training=sample(problem.training), validation=sample(problem.validation)
    )


def _normal_around(problem: Problem, centre: Callable[[Rows], Any], rows: Rows, at: Any) -> Guess:
    """With the bias and the sd of greatest likelihood on some rows, where the centre is `at`."""
    setup, found = problem.setup, []
    errors = np.asarray(latent(rows.target, setup.likelihood.counts) - at)
    for own, censored, missing in zip(errors.T, rows.censored.T, rows.missing.T, strict=True):
        unit = np.std(own[~missing & ~censored]) + 1e-3 * np.std(own[~missing]) + 1e-12
        known = stats.CensoredData.right_censored(own[~missing] / unit, censored[~missing])
        found.append(unit * np.array(stats.norm.fit(known)))
    bias, sd = np.transpose(found)
    # The Tobit loss sets a network no limit where every target is censored.
    most = np.nanmax(errors + at, 0) + 2 * sd

    def guess(rows: Rows) -> Warped:
        loc, zeros = tf.minimum(centre(rows) + bias, most), tf.zeros_like(rows.mean)
        shape = {"loc": loc, "scale": zeros + sd + 1e-12, "tail": zeros, "skew": zeros}
        low, high = (zeros + end for end in setup.support)
        return setup.likelihood.predictive(**shape, low=low, high=high)

    return guess


def around_network(problem: Problem) -> Guess:
    """It is fitted only if some row needs it."""

    def centre(rows: Rows) -> tf.Tensor:
        return latent(rows.mean, problem.setup.likelihood.counts)

    own = problem.training_rows
    fitted = cache(lambda: _normal_around(problem, centre, own, centre(own)))
    return lambda rows: fitted()(rows)


def around_smoother(problem: Problem, smoothing: CentreSmoothing) -> Guess:
    """Around the centre of `predictive()`, from the sample. The `problem` has no stand-ins."""
    fitted, embed, validation = (
        smoothing.fit(None),
        smoothing.features.embed,
        smoothing.problem.validation_rows,
    )
    block = cast(fitted.block, tf.float64)

    def centre(rows: Rows) -> tf.Tensor:
        return (
            block.target_mean + block.target_sd * block.terms(embed(rows.inputs), rows.mean).centre
        )

    if validation is None or validation.exact.sum() < problem.recipe.predictive.net_rows:
        return _normal_around(problem, centre, problem.training_rows, fitted.left_out(False))
    block = cast(
        restacked(problem.recipe.predictive, fitted, embed(validation.inputs), validation, False),
        tf.float64,
    )
    return _normal_around(problem, centre, problem.validation_rows, centre(validation))


def from_fit(setup: Setup, blocks: Blocks) -> Guess:
    return lambda rows: task_of(setup.likelihood).answers(setup, blocks, rows).predictive
