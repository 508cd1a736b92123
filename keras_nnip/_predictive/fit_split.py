"""Fits the `Split`, to the same rows as the scale."""

from functools import partial

import numpy as np
import tensorflow as tf

from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import SplitRecipe
from keras_nnip._core.rows import Rows, average
from keras_nnip._gp.problem import Problem
from keras_nnip._predictive.populations import ScaleFit
from keras_nnip._predictive.regression import LocationScale
from keras_nnip._predictive.scoring import with_draws
from keras_nnip._predictive.split import Split, Spread

# Shares of the mean variance. None is 0: the rows may have missed a rare error at a quiet row.
_FLOORS = (0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
_STEPS = 12
_TINY = 1e-300


def _matched(
    recipe: SplitRecipe, spread: Spread, squares: np.ndarray, weight: np.ndarray, tail: np.ndarray
) -> list[np.ndarray]:
    """The factor and the floor under which a Normal best foretells the centre's squared errors.

    The heavier the `tail`, the less a fit of its quantiles says of its variance.
    """
    near, far = np.asarray(spread.near), np.asarray(spread.far) + _TINY
    usual, found = average(near, weight), []
    prior = recipe.prior_rows * np.exp(-4 * tail**2)  # `exp(4t²)` is about how its kurtosis grows
    # Or a few large errors at quiet rows would multiply the variance of the loud ones too.
    most = recipe.most_ratio * (np.sum(weight * squares, 0) / (usual + _TINY) + prior)
    most /= weight.sum(0) + prior
    for floor in _FLOORS:
        scaled, factor = (1 - floor) * near + floor * usual, np.ones_like(usual)
        for _ in range(_STEPS):
            variance = factor * scaled + far
            share = weight * factor * scaled / variance
            wanted = factor * np.sum(share * squares / variance, 0) + prior
            factor = np.minimum(wanted / (share.sum(0) + prior), most)
        variance = factor * scaled + far
        cost = np.sum(weight * (np.log(variance) + squares / variance), 0)
        cost += prior * (np.log(factor) + 1 / factor)
        cost += recipe.floor_prior * (floor - recipe.usual_floor) ** 2
        found += [[cost, factor * (1 - floor), factor * floor * usual]]
    costs, factors, floors = np.array(found).swapaxes(0, 1)
    return [np.choose(costs.argmin(0), values) for values in (factors, floors)]


def centre_share(
    recipe: SplitRecipe, leverage: np.ndarray, network_weight: np.ndarray, apart: np.ndarray
) -> np.ndarray:
    """The share of the centre's squared error on new targets that is its own, and not noise.

    A fit of leverage `h` has learnt `h` times the noise. And the best blend of two means with
    independent errors keeps `β (1 - β)` of their squared difference, `apart` times the whole.
    """
    beta = np.clip(network_weight, recipe.least_weight, 1 - recipe.least_weight)
    return np.minimum(leverage / (1 + leverage) + beta * (1 - beta) * apart, recipe.most_share)


def fit_split(
    problem: Problem, fit: ScaleFit, block: LocationScale, rows: Rows | None, back: np.ndarray
) -> Split:
    """On validation `rows` if enough are ordinary, and else on the training rows, left out.

    `back` are the outputs whose centre is the network's.
    """
    recipe, noise, leverage = problem.recipe.predictive.split, problem.setup.noise, fit.leverage
    if rows := fit.populations(rows)[0]:
        answers, growth, doubt = fit.answers(block, rows), 1.0, 0.0
    else:
        # Left out, a known input is a new one.
        alone = block._replace(repeated=problem.setup.blank("predictive").repeated)
        rows, growth = fit.left_out[0], np.exp(2 * (fit.optimism + fit.network_growth(back)))
        answers, doubt = fit.answers(alone, *fit.left_out), 1 - float(fit.process.scaling.trust)
    rows = with_draws(rows, answers.predictive)
    spread, weight = answers.spread, rows.target_weight
    mean = partial(average, weight=weight)
    squares = growth * np.square(rows.target - rows.mean - spread.offset)
    factor, floor = _matched(recipe, spread, squares, weight, np.asarray(block.scale_model.tail))
    variance = factor * mean(spread.near) + floor + _TINY
    # A count moves by about twice its root times as much as that root does.
    slope = 2 * tf.abs(answers.shape["loc"]) if problem.setup.likelihood.counts else 1
    apart = mean(np.square(slope * block.target_sd * answers.terms.disagreement)) / variance
    share = centre_share(recipe, leverage, np.asarray(block.network_weight), apart)
    fixed = (1 - share) * variance
    # If `β` is too high, the network errs by more than its distance to the centre shows.
    beta = np.clip(block.network_weight, 0, 1)
    hidden = doubt * beta * (1 - beta) * apart * variance
    floor, variance = floor + hidden, variance + hidden
    share = 1 - fixed / variance
    if not isinstance(noise, str):
        fixed = np.full_like(variance, noise**2)
        share = np.clip(1 - fixed / variance, leverage / (1 + leverage), 1 - 1e-6)
    odds = share / (1 - share) / (mean(np.sqrt(answers.gp.usual_share)) + 1e-30)
    return cast(Split(factor, floor, odds, fixed), tf.float64)
