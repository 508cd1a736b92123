"""From a sample of rows to the `Features` of each method."""

import numpy as np
import tensorflow as tf

from keras_nnip._core.blends import blends
from keras_nnip._core.linalg import squared_norm
from keras_nnip._core.recipe import PriorRecipe
from keras_nnip._core.rows import Rows, weighted_mean
from keras_nnip._gp import inducing
from keras_nnip._gp.inducing import pivot_rows
from keras_nnip._gp.kernels import KernelFamily
from keras_nnip._gp.metric import Metric, fit_metric
from keras_nnip._gp.posterior import maximise_evidence
from keras_nnip._gp.problem import Network, Problem
from keras_nnip._gp.process import Features
from keras_nnip._gp.solver import Solver
from keras_nnip._gp.sparse import SparseGP, Sums


def _unscaled(problem: Problem, variables: inducing.Inducing) -> Features:
    nothing, ones = tf.zeros([0], tf.float64), tf.ones([1], tf.float64)
    weight_scale = problem.repeats.independent_share / tf.reduce_mean(problem.training_rows.weight)
    return Features(None, variables, nothing, 0 * ones, 0 * ones, ones, weight_scale)


def _target_moments(rows: Rows) -> tuple[tf.Tensor, tf.Tensor]:
    """The prior has zero mean and about unit scale, so the targets must too."""
    centre = weighted_mean(rows.target, rows.weight)
    spread = tf.sqrt(weighted_mean(tf.square(rows.target - centre), rows.weight))
    # A constant target has an sd of 0, so its size and the network's error give its scale.
    size = tf.sqrt(tf.square(centre) + weighted_mean(tf.square(rows.mean - centre), rows.weight))
    size = tf.where(size > 0, size, tf.ones_like(size))
    return centre, tf.where(spread > 1e-13 * tf.abs(centre), spread, size)


def _gradients(
    recipe: PriorRecipe, network: Network, rows: Rows, output_scale: tf.Tensor
) -> list[tf.Tensor]:
    """Each row's gradient of a random signed sum of the outputs, and of one of the units."""
    inputs, keys = rows.inputs[: recipe.gradient_rows], rows.key[: recipe.gradient_rows]
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        units, mean = network.run(inputs)

    def gradient(values: tf.Tensor, scale: tf.Tensor | float) -> tf.Tensor:
        shape = [recipe.gradient_rows, values.shape[1]]
        draws = tf.random.stateless_normal(shape, (0, 2), dtype=values.dtype)
        signs = tf.sign(tf.gather(draws, keys % recipe.gradient_rows)) * scale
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


def _metric(
    recipe: PriorRecipe, network: Network, rows: Rows, output_scale: tf.Tensor, isotropy: float
) -> Metric:
    """It skips the category ids, which have no distances, and an offset, which is not learnt."""
    inputs, of_outputs, of_units = (
        part[:, len(network.slots) :]
        for part in (rows.inputs, *_gradients(recipe, network, rows, output_scale))
    )
    influence = tf.sqrt(tf.reduce_mean(tf.square(of_units), 0)) if network.has_columns else None
    if network.offset_columns is None:
        return fit_metric(recipe, inputs, of_outputs, isotropy, influence)
    read = 1.0 - network.offset_columns[len(network.slots) :]
    metric = fit_metric(recipe, inputs * read, of_outputs * read, isotropy, influence)
    return metric._replace(scale=metric.scale * read)


def _points(problem: Problem, metric: Metric) -> tuple[np.ndarray, tf.Tensor]:
    """The inducing points, and the training rows, in the metric."""
    rows, setup = problem.training_rows, problem.setup
    embedded = metric(rows.inputs[:, setup.layout.ids :])
    first = problem.first_copies
    candidates = tf.gather(embedded, first)
    pivots = pivot_rows(problem.recipe.prior, setup.family, candidates, setup.layout.points)
    return blends(rows, embedded.numpy(), first[pivots], "points"), embedded


def _best_length(
    recipe: PriorRecipe, family: KernelFamily, points: np.ndarray, embedded: tf.Tensor, rows: Rows
) -> float:
    """The length of greatest evidence, found by stepping from the usual one to its neighbours."""
    rows, embedded = rows.part(0, recipe.length_rows), embedded[: recipe.length_rows]
    costs: dict[int, float] = {}

    def cost(index: int) -> float:
        if index not in costs:
            variables = inducing.at_points(
                family, family.lengths[index], points[: recipe.length_points]
            )
            sums = Sums.of(SparseGP(family, variables).design(embedded), rows.target, rows.weight)
            costs[index] = np.sum(maximise_evidence(recipe, sums, Solver(sums.gram))[1])
        return costs[index]

    best = family.lengths.index(family.usual_length)
    for step in (1, -1):
        while 0 <= best + step < len(family.lengths) and cost(best + step) < cost(best):
            best += step
    return family.lengths[best]


def _with_units(recipe: PriorRecipe, features: Features, rows: Rows) -> Features:
    """Scales the units and a constant beside them to a share of the base kernel's mean, 2."""
    centre = tf.reduce_mean(rows.units, 0)
    spread = tf.sqrt(tf.reduce_mean(squared_norm(rows.units - centre)))
    varies = spread > 1e-6 * tf.norm(centre)
    each = tf.where(varies, 1 / spread, tf.zeros_like(centre))
    constant = 2 * recipe.constant_share
    scale = tf.concat([(2 - constant) ** 0.5 * each, [constant**0.5]], 0) * recipe.unit_share**0.5
    return features._replace(unit_centre=centre, unit_scale=scale)


def full_features(problem: Problem) -> Features:
    """The hidden units, and inducing points for what those cannot express.

    A classifier needs no labels, and puts more weight on what the network ignores.
    """
    recipe, network, setup = problem.recipe.prior, problem.network, problem.setup
    family, count, classes = setup.family, setup.layout.points, setup.likelihood.takes_logits
    rows = problem.distinct_rows if classes else problem.training_rows
    ones = tf.ones([1], tf.float64)
    centre, scale = (0 * ones, ones) if classes else _target_moments(rows)
    isotropy = recipe.classifier_isotropy if classes else recipe.regression_isotropy
    metric = _metric(recipe, network, rows, scale, isotropy)
    points, embedded = _points(problem, metric)
    if classes:
        length = min(family.lengths, key=lambda length: abs(length - recipe.classifier_length))
    else:
        weight = tf.constant(problem.repeats.independent_share * rows.relative_weight())
        standard = rows._replace(target=(rows.target - centre) / scale, weight=weight)
        length = _best_length(recipe, family, points, embedded, standard)
    features = _unscaled(problem, inducing.at_points(family, length, points).padded(count))
    features = features._replace(metric=metric, target_centre=centre, target_scale=scale)
    return _with_units(recipe, features, rows)


def unit_features(problem: Problem) -> Features:
    """The units alone, as in the paper: by the spectral route, or else on nodes."""
    recipe, network, setup = problem.recipe.prior, problem.network, problem.setup
    family, rows = setup.family, setup.likelihood.regressed(problem.training_rows)
    length, count = family.usual_length, setup.layout.points
    if network.relu is not None and setup.layout.route == "spectral":
        variables = inducing.spectral_units(family, length, *network.relu)
    else:
        # Nodes on the data alone would say nothing of the units between and around it.
        noise = tf.random.stateless_normal(rows.inputs.shape, (0, 3), dtype=tf.float64)
        noise *= tf.math.reduce_std(rows.inputs, 0) / 2
        moves = tf.reshape(tf.stack([0 * noise, noise], 1), [2 * rows.size, -1]).numpy()
        pivots = pivot_rows(recipe, family, tf.repeat(rows.inputs, 2, 0) + moves, count)
        points = blends(rows, rows.inputs.numpy(), pivots // 2, "nodes") + moves[pivots]
        nodes = inducing.at_points(family, length, points).padded(count)
        variables = inducing.node_units(nodes, network.run(nodes.points)[0])
    features = _unscaled(problem, variables)
    if not rows.target.shape[1]:
        return features
    centre, scale = _target_moments(rows)
    return features._replace(target_centre=centre, target_scale=scale)
