"""Fits the `Split`, to the same rows as the scale."""

from functools import partial

import numpy as np
import tensorflow as tf

from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import average
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.scaling import best_factor
from keras_nnip._predictive.populations import ScaleFit
from keras_nnip._predictive.regression import LocationScale
from keras_nnip._predictive.scoring import with_draws
from keras_nnip._predictive.split import Split, Spread

# Shares of the mean variance. None is 0: the rows may have missed a rare error at a quiet row.
_FLOORS = (0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
_TINY = 1e-300


def _factor_and_floor(
    spread: Spread, squares: np.ndarray, weight: np.ndarray, tail: np.ndarray
) -> list[np.ndarray]:
    """Those under which a Normal of variance `factor near + floor + far` best fits the `squares`.

    The heavier the `tail`, the less a fit of its quantiles says of its variance.
    """
    near, far = np.asarray(spread.near), np.asarray(spread.far) + _TINY
    usual, found = average(near, weight), []
    prior_rows = RECIPE.rows.enough * np.exp(-4 * tail**2)  # the kurtosis grows as about `exp(4t²)`
    # Without a limit, a few large errors at quiet rows would multiply the loud ones' variance too.
    most = RECIPE.common.margin * (np.sum(weight * squares, 0) / (usual + _TINY) + prior_rows)
    most /= weight.sum(0) + prior_rows
    for floor in _FLOORS:
        scaled = (1 - floor) * near + floor * usual
        factor = np.minimum(best_factor(squares, scaled, far, weight, prior_rows), most)
        variance = factor * scaled + far
        cost = np.sum(weight * (np.log(variance) + squares / variance), 0)
        cost += prior_rows * (np.log(factor) + 1 / factor)
        cost += RECIPE.rows.few * (floor - RECIPE.common.floor) ** 2
        found += [[cost, factor * (1 - floor), factor * floor * usual]]
    costs, factors, floors = np.array(found).swapaxes(0, 1)
    return [np.choose(costs.argmin(0), values) for values in (factors, floors)]


def fit_split(problem: Problem, fit: ScaleFit, block: LocationScale) -> Split:
    """Fits the Normal's variance to left-out errors, and divides it into noise and own error.

    A fit of leverage `h` has learnt `h` times the noise. And the best blend of two means with
    independent errors keeps `β (1 - β)` of their squared difference `D²`. So the centre's own
    error is the share `h / (1 + h) + β (1 - β) D² / variance` of its error on new targets.
    """
    if rows := fit.validation.get("scale_model"):
        answers, growth, memorised = fit.answers(block, rows), 1.0, 0.0
    else:
        # Left out, a known input is a new one.
        alone = block._replace(repeated=problem.setup.blank("predictive").repeated)
        rows, growth = fit.left_out[0], np.exp(2 * (fit.optimism + fit.unjudged_growth))
        answers, memorised = fit.answers(alone, *fit.left_out), 1 - float(fit.process.scaling.trust)
    rows = with_draws(rows, answers.predictive)
    spread, weight = answers.spread, rows.target_weight
    mean = partial(average, weight=weight)
    squares = growth * np.square(rows.target - rows.mean - spread.offset)
    factor, floor = _factor_and_floor(spread, squares, weight, np.asarray(block.scale_model.tail))
    variance = factor * mean(spread.near) + floor + _TINY

    # A count moves by about twice its root times as much as that root does.
    slope = 2 * tf.abs(answers.shape["loc"]) if problem.setup.likelihood.counts else 1
    beta, learnt = np.clip(block.network_weight, 0, 1), fit.leverage / (1 + fit.leverage)
    blend_error = (
        beta * (1 - beta) * mean(np.square(slope * block.target_sd * answers.terms.disagreement))
    )
    noise = variance * (1 - np.minimum(learnt + blend_error / variance, RECIPE.shares.bulk))
    # If the network has memorised rows, β is too high, and its error is more than `c - f` shows.
    floor, variance = floor + memorised * blend_error, variance + memorised * blend_error
    share = 1 - noise / variance
    if not isinstance(problem.setup.noise, str):
        noise = np.full_like(variance, problem.setup.noise**2)
        share = np.clip(1 - noise / variance, learnt, 1 - 1e-6)
    odds = share / (1 - share) / (mean(np.sqrt(answers.gp.usual_share)) + 1e-30)
    return cast(Split(factor, floor, odds, noise), tf.float64)
