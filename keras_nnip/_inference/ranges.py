"""Targets that are known only to lie above a floor: missing ones, and censored ones.

The scale and the shape are fitted to those ranges themselves. But the GPs' sums need a value and a
weight, which come from a guess of the target's distribution: a Normal around the network, and then
around each fit in turn. They make a Newton step on the range's likelihood: a floor at the normal
score `z`, where the hazard is `λ`, is worth `λ (λ - z)` targets at the score `1 / (λ - z)`. So a
missing target is worth nothing. Its stand-in is a random draw, for the sums that outputs share.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import tensorflow as tf
from scipy import stats

from keras_nnip._core.layout import Blocks
from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows
from keras_nnip._core.types import Array
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Features
from keras_nnip._likelihoods.johnson_su import Warped
from keras_nnip._predictive.fit_centre import CentreSmoothing, restacked
from keras_nnip._predictive.location_scale import latent
from keras_nnip._predictive.scoring import drawn
from keras_nnip._predictive.smoothing import Agree
from keras_nnip._tasks.regression import Regression

Guess = Callable[[Rows], Warped]  # at rows in float64
_MOST_SCALES = 1.3  # above the floor or the median, which is as far as a Normal's stand-in lies


def _linearised(dist: Warped, floor: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The stand-ins for targets that lie above these floors, and what each is worth."""
    z = np.clip(dist._scores(floor)[1], -RECIPE.common.outlying_sds, RECIPE.common.outlying_sds)
    hazard = np.exp(stats.norm.logpdf(z) - stats.norm.logsf(z))
    most = np.maximum(floor, dist._at_score(0.0)) + _MOST_SCALES * dist.scale
    values = np.clip(dist._at_score(tf.constant(1 / (hazard - z))), floor, most)
    return values, hazard * (hazard - z)


def filled(rows: Rows, guess: Guess) -> Rows:
    """The rows, with stand-ins for the targets that are not exact."""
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
    samples = problem.training, problem.validation
    training, validation = (s and s._replace(rows=filled(s.rows, guess)) for s in samples)
    return replace(problem, training=training, validation=validation)  # type: ignore[arg-type]


def _normal_around(
    setup: Setup, centre: Callable[[Rows], tf.Tensor], rows: Rows, at: Array
) -> Guess:
    """A Normal around `centre`, whose bias and sd are fitted to `rows`, where that is `at`."""
    found = []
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
    """A first guess, around the network's prediction. It is fitted only if some row needs it."""

    def centre(rows: Rows) -> tf.Tensor:
        return latent(rows.mean, problem.setup.likelihood.counts)

    own = problem.training_rows
    fitted = cache(lambda: _normal_around(problem.setup, centre, own, centre(own)))
    return lambda rows: fitted()(rows)


def around_smoother(problem: Problem, smoothing: CentreSmoothing) -> Guess:
    """A guess around the smoother's centre, with the errors of validation or left-out rows."""
    fitted, embed = smoothing.fit(None), smoothing.features.embed
    block, rows = fitted.block, smoothing.problem.validation_rows
    if rows and (validated := rows.exact.sum() >= 2 * RECIPE.rows.fair):
        block = restacked(fitted, embed(rows.inputs), rows, counts=False)

    def centre(rows: Rows) -> tf.Tensor:
        terms = cast(block, tf.float64).terms(embed(rows.inputs), rows.mean)
        return block.target_mean + block.target_sd * terms.centre

    if (rows := problem.validation_rows) and validated:
        return _normal_around(problem.setup, centre, rows, centre(rows))
    return _normal_around(problem.setup, centre, problem.training_rows, fitted.left_out(False))


def refined(
    problem: Problem, features: Features, smoothing: CentreSmoothing, agree: Agree
) -> tuple[Guess, CentreSmoothing]:
    """Takes Newton steps on censored targets. The last smoothing's problem has their stand-ins."""
    smoother = smoothing.on_sample.basis.smoother
    for _ in range(RECIPE.common.rounds):
        guess = around_smoother(problem, smoothing)
        smoothing = CentreSmoothing(
            with_stand_ins(problem, guess), features, False, agree, smoother
        )
    return guess, smoothing


def from_fit(setup: Setup, blocks: Blocks) -> Guess:
    """The guess of a calibrated head, which is its own `predictive()`."""
    return lambda rows: Regression().answers(setup, blocks, rows).predictive
