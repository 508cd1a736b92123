"""Fits a whole `LocationScale`: its edges, scales, clusters, split and tails."""

from functools import partial

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import Blocks
from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import RECIPE, rows_to_fit
from keras_nnip._core.robust import robustly_weighted
from keras_nnip._core.rows import Rows, average
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.scaling import best_factor
from keras_nnip._predictive.clusters import find_clusters
from keras_nnip._predictive.edges import Edges
from keras_nnip._predictive.fit_centre import with_unmeasured
from keras_nnip._predictive.ids import hidden_error
from keras_nnip._predictive.location_scale import LocationScale
from keras_nnip._predictive.populations import ScaleFit
from keras_nnip._predictive.scoring import share_inside, with_draws
from keras_nnip._predictive.split import Split, Spread
from keras_nnip._predictive.tails import wild_totals
from keras_nnip._predictive.update import Absorber

# Shares of the mean variance. None is 0: the rows may have missed a rare error at a quiet row.
_FLOORS = (0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
_TINY = 1e-300
_EDGES_NOTED = 32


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
        rows, growth = fit.left_out[0], np.exp(2 * (fit.optimism + fit.growth))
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


def _narrowed(fit: ScaleFit, block: LocationScale, rows: Rows) -> LocationScale:
    """Narrows the scale back to its level on validation rows that the widening has reached."""
    level, model = RECIPE.scale.kept_level, block.scale_model
    change = np.zeros(len(block.target_sd))
    for step in 0.5 ** np.arange(2, 7):
        tried = fit.answers(block._replace(scale_model=model.wider(change - step)), rows).predictive
        drawn = with_draws(rows, tried)
        below, up_to = tried._scores(drawn.target)
        inside = share_inside(below, up_to, level)
        change -= step * (average(inside, drawn.target_weight) > level)
    return block._replace(scale_model=model.wider(change))


def fit_location_scale(problem: Problem, blocks: Blocks) -> dict[str, object]:
    """Fits the blocks "predictive" and "gram", and gives the report its "figures".

    At the end the centre learns from the validation rows too. The block from before that step,
    which those rows can still judge, is given as "unseen".
    """
    process, centre, setup = blocks["process"], blocks["smoothed"], problem.setup
    counts = setup.likelihood.counts
    validation = problem.validation_rows and robustly_weighted(problem.validation_rows)
    # Every count has a mass already.
    edges = Edges.of(problem, setup.support, setup.finds_edges and not counts)
    figures: dict[str, object] = {"edges": edges.described()[:_EDGES_NOTED]}
    centre = centre._replace(
        block=with_unmeasured(blocks["smoothing"], centre)._replace(edges=edges)
    )
    hidden = hidden_error(problem, process.features.categories, blocks["statistics"].categories)
    fit = ScaleFit(problem, process, centre, hidden, validation)
    block = fit.block()
    if clusters := find_clusters(blocks["smoothing"]):
        widening = clusters.widening(block.smoother.used, block.smoother.transform.numpy())
        block, figures["clusters"] = block._replace(widening=widening), clusters.figures()
        block = block if validation is None else _narrowed(fit, block, validation)
    tails = block.tails.plus(wild_totals(problem.wild.rows, counts), problem.wild.among)
    block = block._replace(split=fit_split(problem, fit, block), tails=tails)
    rows = problem.training_rows.last(rows_to_fit(setup.layout.outputs))
    absorber = Absorber(block, process.features, counts)
    block = absorber.with_evidence(rows, float(blocks["statistics"].rows))
    result = {"predictive": block, "unseen": block, "gram": centre.gram, "figures": figures}
    if validation is None:
        return result
    # Rows with new categories would blur the centre of the known ones.
    known = np.flatnonzero(~np.any(process.moments(setup.family, validation).unknown, 1))
    if not len(known):
        return result
    weight = fit.centre_weight * validation.weight * tf.reduce_mean(problem.training_rows.weight)
    rows = validation._replace(weight=weight).take(known)
    absorbed = absorber._replace(block=block).absorbed(
        centre.gram, rows, seldom=centre.seldom_known
    )
    return result | {"predictive": absorbed.block, "gram": absorbed.gram}
