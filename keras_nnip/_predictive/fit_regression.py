"""Fits a whole `LocationScale`: its edges, scales, clusters, split and tails."""

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import Blocks
from keras_nnip._core.pull import robustly_weighted
from keras_nnip._core.recipe import RECIPE, rows_to_fit
from keras_nnip._core.rows import Rows, average
from keras_nnip._gp.ids import hidden_error
from keras_nnip._gp.problem import Problem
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
    weight = validation.weight * tf.reduce_mean(problem.training_rows.weight)
    rows = validation._replace(weight=weight).take(known)
    absorbed = absorber._replace(block=block).absorbed(
        centre.gram, rows, seldom=centre.seldom_known
    )
    return result | {"predictive": absorbed.block, "gram": absorbed.gram}
