"""Chooses the first GP's `Features` from a sample of rows: its metric, points and units."""

from functools import cache

import numpy as np
import tensorflow as tf

from keras_nnip._core.blends import blends
from keras_nnip._core.linalg import squared_norm
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows, weighted_mean
from keras_nnip._gp import inducing
from keras_nnip._gp.inducing import pivot_rows
from keras_nnip._gp.kernels import KernelFamily
from keras_nnip._gp.metric import Metric, fit_metric
from keras_nnip._gp.posterior import maximise_evidence
from keras_nnip._gp.problem import Network, Problem
from keras_nnip._gp.process import Features
from keras_nnip._gp.sparse import Solver, SparseGP, Sums


def _unscaled(problem: Problem, variables: inducing.Inducing) -> Features:
    nothing, ones = tf.zeros([0], tf.float64), tf.ones([1], tf.float64)
    weight_scale = problem.repeats.independent_share / tf.reduce_mean(problem.training_rows.weight)
    return Features(None, variables, nothing, 0 * ones, 0 * ones, ones, weight_scale)


def _target_moments(rows: Rows) -> tuple[tf.Tensor, tf.Tensor]:
    """The centre and the scale that standardise the targets, as the prior expects."""
    centre = weighted_mean(rows.target, rows.weight)
    spread = tf.sqrt(weighted_mean(tf.square(rows.target - centre), rows.weight))
    # A constant target has an sd of 0, so its size and the network's error give its scale.
    size = tf.sqrt(tf.square(centre) + weighted_mean(tf.square(rows.mean - centre), rows.weight))
    size = tf.where(size > 0, size, tf.ones_like(size))
    return centre, tf.where(spread > 1e-13 * tf.abs(centre), spread, size)


def _gradients(network: Network, rows: Rows, output_scale: tf.Tensor) -> list[tf.Tensor]:
    """Each row's gradient of a randomly signed sum of the outputs, and of one of the units."""
    most = RECIPE.rows.judged
    inputs, keys = rows.inputs[:most], rows.key[:most]
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        units, mean = network.run(inputs)

    def gradient(values: tf.Tensor, scale: tf.Tensor | float) -> tf.Tensor:
        draws = tf.random.stateless_normal([most, values.shape[1]], (0, 2), dtype=values.dtype)
        signs = tf.sign(tf.gather(draws, keys % most)) * scale
        try:
            found = tape.gradient(values, inputs, signs, unconnected_gradients="zero")
        except (LookupError, TypeError, ValueError, tf.errors.OpError):
            # Keras has no gradient for some quantised layers. Zeros leave the metric isotropic.
            return tf.zeros_like(inputs)
        return tf.where(tf.math.is_finite(found), found, tf.zeros_like(found))

    # Scaled to at most 1, since a network in float16 has little range.
    of_outputs = gradient(mean, tf.reduce_min(output_scale) / output_scale)
    # Where the kernel reads the units themselves, only the outputs can tell the columns apart.
    separate = network.has_columns and not np.array_equal(units, inputs[:, len(network.slots) :])
    return [of_outputs, gradient(units, 1.0) if separate else of_outputs]


def _metric(network: Network, rows: Rows, output_scale: tf.Tensor, isotropy: float) -> Metric:
    """The metric. It skips category ids, which have no distances, and an offset's columns."""
    inputs, of_outputs, of_units = (
        part[:, len(network.slots) :]
        for part in (rows.inputs, *_gradients(network, rows, output_scale))
    )
    influence = tf.sqrt(tf.reduce_mean(tf.square(of_units), 0)) if network.has_columns else None
    if network.offset_columns is None:
        return fit_metric(inputs, of_outputs, isotropy, influence)
    read = 1.0 - network.offset_columns[len(network.slots) :]
    metric = fit_metric(inputs * read, of_outputs * read, isotropy, influence)
    return metric._replace(scale=metric.scale * read)


def _points(problem: Problem, metric: Metric) -> tuple[np.ndarray, tf.Tensor]:
    """The inducing points and the training rows, both in the metric's coordinates."""
    rows, setup = problem.training_rows, problem.setup
    embedded = metric(rows.inputs[:, setup.layout.ids :])
    first = problem.first_copies
    candidates = tf.gather(embedded, first)
    pivots = pivot_rows(setup.family, candidates, setup.layout.points)
    return blends(rows, embedded.numpy(), first[pivots], "points"), embedded


def _best_length(
    family: KernelFamily, points: np.ndarray, embedded: tf.Tensor, rows: Rows
) -> float:
    """The length of greatest evidence, found by stepping from the usual one to its neighbours."""
    rows, embedded = rows.part(0, RECIPE.rows.fitted), embedded[: RECIPE.rows.fitted]

    @cache
    def cost(index: int) -> float:
        variables = inducing.at_points(family, family.lengths[index], points[: RECIPE.rows.costly])
        sums = Sums.of(SparseGP(family, variables).design(embedded), rows.target, rows.weight)
        return np.sum(maximise_evidence(sums, Solver(sums.gram))[1])

    best = family.lengths.index(family.usual_length)
    for step in (1, -1):
        while 0 <= best + step < len(family.lengths) and cost(best + step) < cost(best):
            best += step
    return family.lengths[best]


def _with_units(features: Features, rows: Rows) -> Features:
    """Centres the units, and scales them to their share of the base kernel's mean variance, 2."""
    centre = tf.reduce_mean(rows.units, 0)
    spread = tf.sqrt(tf.reduce_mean(squared_norm(rows.units - centre)))
    varies = spread > 1e-6 * tf.norm(centre)
    scale = tf.where(
        varies, (2 * RECIPE.first_gp.unit_share) ** 0.5 / spread, tf.zeros_like(centre)
    )
    return features._replace(unit_centre=centre, unit_scale=tf.pad(scale, [(0, 1)]))


def full_features(problem: Problem) -> Features:
    """The hidden units, and inducing points for what those cannot express.

    A classifier's features need no labels, and put more weight on what the network ignores.
    """
    recipe, setup, ones = RECIPE.first_gp, problem.setup, tf.ones([1], tf.float64)
    family, classes = setup.family, setup.likelihood.takes_logits
    rows = problem.distinct_rows if classes else problem.training_rows
    centre, scale = (0 * ones, ones) if classes else _target_moments(rows)
    isotropy = recipe.classifier_isotropy if classes else recipe.regression_isotropy
    metric = _metric(problem.network, rows, scale, isotropy)
    points, embedded = _points(problem, metric)
    if classes:
        length = min(family.lengths, key=lambda length: abs(length - recipe.classifier_length))
    else:
        weight = tf.constant(problem.repeats.independent_share * rows.relative_weight())
        standard = rows._replace(target=(rows.target - centre) / scale, weight=weight)
        length = _best_length(family, points, embedded, standard)
    variables = inducing.at_points(family, length, points).padded(setup.layout.points)
    features = _unscaled(problem, variables)
    features = features._replace(metric=metric, target_centre=centre, target_scale=scale)
    return _with_units(features, rows)


def unit_features(problem: Problem) -> Features:
    """The units alone, as in the paper: by the spectral route, or else on nodes."""
    network, setup = problem.network, problem.setup
    family, rows = setup.family, setup.likelihood.regressed(problem.training_rows)
    length, count = family.usual_length, setup.layout.points
    if network.relu is not None and setup.layout.route == "spectral":
        variables = inducing.spectral_units(family, length, *network.relu)
    else:
        # Nodes on the data alone would say nothing of the units between and around it.
        noise = tf.random.stateless_normal(rows.inputs.shape, (0, 3), dtype=tf.float64)
        noise *= tf.math.reduce_std(rows.inputs, 0) / 2
        moves = tf.reshape(tf.stack([0 * noise, noise], 1), [2 * rows.size, -1]).numpy()
        pivots = pivot_rows(family, tf.repeat(rows.inputs, 2, 0) + moves, count)
        points = blends(rows, rows.inputs.numpy(), pivots // 2, "nodes") + moves[pivots]
        nodes = inducing.at_points(family, length, points).padded(count)
        variables = inducing.node_units(nodes, network.run(nodes.points)[0])
    features = _unscaled(problem, variables)
    if not rows.target.shape[1]:
        return features
    centre, scale = _target_moments(rows)
    return features._replace(target_centre=centre, target_scale=scale)
