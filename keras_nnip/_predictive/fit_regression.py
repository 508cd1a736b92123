"""Fits a whole `LocationScale`: edges, scales, safety net, clusters, split, validation rows."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import Blocks
from keras_nnip._core.pull import with_bounded_pull
from keras_nnip._core.rows import Rows, average
from keras_nnip._gp.ids import hidden_error
from keras_nnip._gp.problem import Problem
from keras_nnip._predictive import safety_net
from keras_nnip._predictive.absorb import Absorber
from keras_nnip._predictive.clusters import find_clusters
from keras_nnip._predictive.edges import Edges
from keras_nnip._predictive.fit_centre import with_unmeasured
from keras_nnip._predictive.fit_split import fit_split
from keras_nnip._predictive.populations import ScaleFit
from keras_nnip._predictive.regression import LocationScale
from keras_nnip._predictive.scoring import share_inside, with_draws
from keras_nnip._predictive.tails import wild_totals

_EDGES_NOTED = 32


def _checked(
    problem: Problem, fit: ScaleFit, rows: Rows | None
) -> tuple[LocationScale, np.ndarray, dict[str, Any]]:
    """The block, the outputs that the safety net gave the network's centre, and its figures."""
    recipe = problem.recipe.predictive
    worse = biased = np.zeros(problem.setup.layout.outputs, bool)
    # The stand-ins for censored targets would favour whichever fit they came from.
    if rows and rows.size >= recipe.net_rows and not problem.is_censored:
        worse, biased = safety_net.failures(recipe, rows, fit)
    back = worse | biased
    figures = {"network_centre": {"outputs": int(back.sum()), "worse": bool(worse.any())}}
    return fit.block(rows, back), back, figures if back.any() else {}


def _narrowed(problem: Problem, fit: ScaleFit, block: LocationScale, rows: Rows) -> LocationScale:
    """Back to the level on the validation rows, some of which the widening has reached."""
    level, model = problem.recipe.predictive.scale.kept_level[0], block.scale_model
    change = np.zeros(len(block.target_sd))
    for step in 0.5 ** np.arange(2, 7):
        tried = fit.answers(block._replace(scale_model=model.wider(change - step)), rows).predictive
        drawn = with_draws(rows, tried)
        below, up_to = tried._scores(drawn.target)
        inside = share_inside(below, up_to, level)
        change -= step * (average(inside, drawn.target_weight) > level)
    return block._replace(scale_model=model.wider(change))


def fit_location_scale(problem: Problem, blocks: Blocks) -> dict[str, Any]:
    """The blocks, the report's figures, and as "unseen", the block before its last step."""
    process, centre, validation = blocks["process"], blocks["smoothed"], problem.validation_rows
    setup, counts = problem.setup, problem.setup.likelihood.counts
    # Every count has a mass already.
    edges = Edges.of(problem, setup.support, setup.finds_edges and not counts)
    block = with_unmeasured(blocks["smoothing"], centre)._replace(edges=edges)
    centre = centre._replace(block=block)
    hidden = hidden_error(problem, process.features.categories, blocks["statistics"].categories)
    fit = ScaleFit(problem, process, centre, hidden)
    validation = validation and with_bounded_pull(problem.recipe.wild, validation)
    judged = validation and validation.part(0, fit.most_rows)
    block, back, figures = _checked(problem, fit, judged)
    figures["edges"] = edges.described()[:_EDGES_NOTED]
    if clusters := find_clusters(blocks["smoothing"]):
        widening = clusters.widening(block.smoother.used, block.smoother.transform.numpy())
        block, figures["clusters"] = block._replace(widening=widening), clusters.figures()
        block = block if validation is None else _narrowed(problem, fit, block, validation)
    block = block._replace(split=fit_split(problem, fit, block, judged, back))
    totals = wild_totals(problem.wild.rows, counts)
    tails = block.tails.plus(problem.recipe, totals, problem.wild.among)
    block = block._replace(tails=tails)
    total = float(blocks["statistics"].rows)
    absorber, gram = Absorber(block, process.features, counts), centre.gram
    block = absorber.with_evidence(problem.training_rows.last(fit.most_rows), total)
    result = {"predictive": block, "unseen": block, "gram": gram, "figures": figures}
    if validation is None:
        return result
    # Rows with new categories would blur the centre of the known ones.
    known = np.flatnonzero(~np.any(process.moments(setup.family, validation).unknown, 1))
    if not problem.recipe.predictive.learn_from_validation or not len(known):
        return result
    weight = validation.weight * tf.reduce_mean(problem.training_rows.weight)
    rows = validation._replace(weight=weight).take(known)
    absorber = absorber._replace(block=block)
    block, gram, _ = absorber.absorbed(gram, rows, outputs=~back, seldom=centre.seldom_known)
    return result | {"predictive": block, "gram": gram}
