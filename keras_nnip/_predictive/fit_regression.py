"""Fits a whole `LocationScale`, in order: edges, scales, safety net, clusters, validation rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import Blocks
from keras_nnip._core.rows import Rows
from keras_nnip._gp.ids import hidden_error
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import GaussianProcess
from keras_nnip._predictive import safety_net
from keras_nnip._predictive.absorb import Absorber
from keras_nnip._predictive.clusters import Clusters, find_clusters
from keras_nnip._predictive.edges import Edges
from keras_nnip._predictive.johnson_su import Warped
from keras_nnip._predictive.populations import Distribution, ScaleFit
from keras_nnip._predictive.regression import LocationScale
from keras_nnip._predictive.scoring import share_inside

_EDGES_NOTED = 32


Predictive = Callable[[GaussianProcess, LocationScale, Rows], Warped]


def _checked(
    problem: Problem, process: GaussianProcess, fit: ScaleFit
) -> tuple[LocationScale, np.ndarray, dict[str, Any]]:
    """The block, the outputs that the safety net gave the network's centre, and its figures."""
    recipe, rows = problem.recipe.predictive, problem.validation_rows
    rows = rows and rows.part(0, fit.most_rows)
    worse = biased = np.zeros(problem.setup.layout.outputs, bool)
    if rows and rows.size >= recipe.net_rows:
        sd = np.sqrt(process.moments(problem.setup.family, rows).variance)
        worse, biased = safety_net.failures(recipe, rows, sd, fit.block, fit.distribution)
    back = worse | biased
    figures = {"network_centre": {"outputs": int(back.sum()), "worse": bool(worse.any())}}
    return fit.block(rows, back), back, figures if back.any() else {}


def _widened(
    clusters: Clusters, process: GaussianProcess, block: LocationScale, counts: bool
) -> tuple[GaussianProcess, LocationScale]:
    far, smoother = process.extrapolation, block.smoother
    assert far is not None
    normal = clusters.widening(far.used, np.eye(len(smoother.transform)))
    # A count moves by about twice its root times as much as that root does.
    units = (
        block.target_sd * (2 * block.target_mean if counts else 1) / process.features.target_scale
    )
    far = far._replace(widening=normal._replace(rises=normal.rises * units))
    own = clusters.widening(smoother.used, smoother.transform.numpy())
    return process._replace(extrapolation=far), block._replace(widening=own)


def _narrowed(problem: Problem, block: LocationScale, distribution: Distribution) -> LocationScale:
    """Back to the level on the validation rows, some of which the widening has reached."""
    rows, level = problem.validation_rows, problem.recipe.predictive.scale.kept_level[0]
    assert rows is not None
    model, change = block.scale_model, np.zeros((len(block.target_sd), 1))
    for step in 0.5 ** np.arange(2, 7):
        tried = block._replace(
            scale_model=model._replace(log_scales=model.log_scales + change - step)
        )
        inside = share_inside(*distribution(tried, rows)._scores(rows.target), level)
        change -= step * (np.average(inside, 0, np.ravel(rows.weight)) > level)[:, None]
    return block._replace(scale_model=model._replace(log_scales=model.log_scales + change))


def fit_location_scale(
    problem: Problem, blocks: Blocks, counts: bool, bounds: np.ndarray, predictive: Predictive
) -> dict[str, Any]:
    """The blocks, the report's figures, and as "unseen", the block before its last step."""
    process, centre, validation = blocks["process"], blocks["smoothed"], problem.validation_rows
    # Every count has a mass already.
    edges = Edges.of(problem, bounds, problem.setup.finds_edges and not counts)
    centre = centre._replace(block=centre.block._replace(edges=edges))
    hidden = hidden_error(problem, process.features.categories, blocks["statistics"].categories)
    fit = ScaleFit(
        problem, process, centre, counts, edges.within(bounds), hidden, partial(predictive, process)
    )
    block, back, figures = _checked(problem, process, fit)
    figures["edges"] = edges.described()[:_EDGES_NOTED]
    if clusters := find_clusters(blocks["smoothing"]):
        process, block = _widened(clusters, process, block, counts)
        if validation is not None:
            block = _narrowed(problem, block, partial(predictive, process))
        figures["clusters"] = clusters.figures()
    result = {"predictive": block, "unseen": block, "gram": centre.gram}
    result |= {"process": process, "figures": figures}
    if validation is None:
        return result
    # Rows with new ids would blur the centre of the known ones.
    known = np.flatnonzero(~np.any(process.moments(problem.setup.family, validation).unknown, 1))
    if not problem.recipe.predictive.learn_from_validation or not len(known):
        return result
    weight = validation.relative_weight() * tf.reduce_mean(problem.training_rows.weight)
    rows = validation._replace(weight=weight).take(known)
    block, gram = Absorber(block, process.features, counts).absorbed(
        centre.gram, rows, outputs=~back
    )
    return result | {"predictive": block, "gram": gram}
