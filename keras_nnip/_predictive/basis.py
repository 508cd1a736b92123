"""Chooses the smoother's metric, points and ramps, from a sample of the rows.

The targets choose the metric: each column's relevance, and one weight on the first GP's metric.
"""

from functools import partial

import numpy as np
import tensorflow as tf
from scipy import optimize

from keras_nnip._core.blends import blends
from keras_nnip._core.distances import distances, farthest, squared_distance_matrix, usual_distances
from keras_nnip._core.linalg import add_diagonal, cast, whitener
from keras_nnip._core.recipe import RECIPE
from keras_nnip._gp.kernels import matern32
from keras_nnip._gp.metric import Metric
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features
from keras_nnip._predictive.smoother import Ramps, Smoother, point_count

_EVIDENCE_SIGNATURE = [tf.TensorSpec(rank * [None], tf.float64) for rank in (2, 1, 2)]


@partial(tf.function, autograph=False, input_signature=_EVIDENCE_SIGNATURE)
def _evidence(rows: tf.Tensor, noise: tf.Tensor, targets: tf.Tensor) -> list[tf.Tensor]:
    """Twice an exact GP's negative log evidence, and its gradients in the rows and the noise."""
    count, width = tf.unstack(tf.cast(tf.shape(targets), rows.dtype))
    with tf.GradientTape() as tape:
        tape.watch(rows)
        kernel = matern32(squared_distance_matrix(rows, rows, 0.5), 1.0)
    root = whitener(add_diagonal(kernel, noise))
    inverse = tf.matmul(root, root, transpose_b=True)
    solved = inverse @ targets
    fit = tf.reduce_sum(targets * solved, 0) + 1e-12
    log_determinant = -2 * tf.reduce_sum(tf.math.log(tf.linalg.diag_part(root)))
    # By hand, since the gradient through a Cholesky factor would take three times as long.
    by_entry = inverse - tf.matmul(solved * (count / fit / width), solved, transpose_b=True)
    value = count * tf.reduce_mean(tf.math.log(fit)) + log_determinant
    return [value, tape.gradient(kernel, rows, by_entry), tf.linalg.diag_part(by_entry)]


def learn_relevance(
    rows: np.ndarray, targets: np.ndarray, weight: np.ndarray, groups: np.ndarray, steps: int
) -> tuple[np.ndarray, float]:
    """A factor `[C]` for each column, and the noise over the signal, by an exact GP's evidence.

    Columns with the same number in `groups` share a factor, whose log has a Student's t prior.
    Each of the `targets` `[N, K]` has its own signal variance, which is maximised out.
    """
    count, targets, common = len(rows), targets - targets.mean(0), RECIPE.common

    def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
        scaled, noise = rows * np.exp(logs[groups]), np.exp(logs[-1]) / weight[:, 0]
        value, by_scaled, by_noise = map(np.asarray, _evidence(scaled, noise, targets))
        if not np.isfinite(value):
            return 1e6, np.zeros_like(logs)
        by_column = np.sum(by_scaled * scaled, 0)
        away = logs[:-1] ** 2 / common.degrees
        by_group = np.bincount(groups, by_column) + 2 * logs[:-1] / (1 + away)
        gradient = np.r_[by_group, by_noise @ noise]
        return (value + common.degrees * np.log1p(away).sum()) / count, gradient / count

    start = np.r_[np.zeros(groups.max() + 1), np.log(common.usual_ridge)]
    bounds = (len(start) - 1) * [RECIPE.smoother.log_relevance_range]
    bounds += [(np.log(common.ridges[0]), np.log(common.ridges[-1]))]
    options = {"maxfun": steps, "ftol": 1e-4}
    logs = optimize.minimize(cost, start, jac=True, bounds=bounds, options=options).x
    return np.exp(logs[groups]), float(np.exp(logs[-1]))


def _transform(
    metric: Metric, embedded: np.ndarray, targets: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """`[E, E]`: the smoother's metric, from the first GP's and each column's learnt relevance."""
    axes, stretch = np.asarray(metric.axes), np.asarray(metric.stretch)
    width = len(stretch)
    columns = np.eye(width)
    if axes.shape == (width, width):
        # Back to the user's columns, each scaled by the network's slope along it.
        slopes = axes**2 @ stretch**2
        columns = axes.T / stretch[:, None] * np.sqrt(slopes)
        columns /= max(np.sqrt((embedded @ columns).var(0).sum()), 0.1)
    both = RECIPE.smoother.first_relevance * np.c_[columns, np.eye(width)]
    some = targets[:, :: -(-targets.shape[1] // RECIPE.common.most_columns)]
    groups = np.minimum(np.arange(2 * width), width)
    factors, _ = learn_relevance(
        embedded @ both, some, weight, groups, RECIPE.smoother.relevance_steps
    )
    return np.transpose(np.linalg.qr((both * factors).T, "r"))


def _choose_ramps(metric: Metric, inputs: np.ndarray, count: int) -> Ramps:
    """At most `count` ramps, between each column's quantiles. Tied quantiles need none."""
    recipe = RECIPE.smoother
    columns = np.sort((inputs - metric.centre.numpy()) * metric.scale.numpy(), 0).T
    for most in range(recipe.ramps_per_column, 0, -1):
        ranks = np.linspace(0, len(inputs) - 1, most + 1).round().astype(int)
        knots = columns[:, ranks]
        column, place = np.nonzero(np.diff(knots) > recipe.least_ramp)
        if len(column) <= count:
            break
    column, place = column[:count], place[:count]
    low, high = knots[column, place], knots[column, place + 1]
    to_columns = metric.axes.numpy().T / metric.stretch.numpy()[:, None]
    slopes, offsets = np.zeros((len(to_columns), count)), np.zeros(count)
    slopes[:, : len(column)] = to_columns[:, column] / (high - low)
    offsets[: len(column)] = (low + high) / 2 / (low - high)
    return Ramps(slopes, offsets, recipe.ramp_height)


def choose_smoother(
    problem: Problem, features: Features, targets: np.ndarray, ramps: int = 0
) -> Smoother:
    """Half the points are blends of random rows, and half of the rows farthest from those."""
    assert features.metric is not None
    recipe, layout = RECIPE.smoother, problem.setup.layout
    sample, repeats, capacity = problem.training_rows, problem.repeats, point_count(layout)
    embedded, weight = features.embed(sample.inputs).numpy(), sample.relative_weight()
    # An exact GP would take copies for proof that there is no noise, so it gets each input once.
    first = repeats.first
    fullest = first[np.argsort(np.sum(~sample.exact[first], 1), kind="stable")]
    few, totals = fullest[: min(RECIPE.rows.costly, 2 * capacity)], repeats.total(weight)
    means = (repeats.total(weight * targets) / totals)[few]
    transform = _transform(
        features.metric, embedded[few], means, (totals / totals[first].mean())[few]
    )
    rows, count = embedded @ transform, capacity - int(recipe.vacant_share * capacity)
    random = first[: (count + 1) // 2]
    random = random[np.unique(rows[random], return_index=True, axis=0)[1]]
    far = farthest(rows, rows[random], count - len(random), 0.0)
    chosen = np.r_[random, far]
    # Only at the rows themselves would one point for each give the exact GP.
    again = np.resize(chosen, min(count, recipe.blends_per_row * len(chosen)))
    points = np.unique(blends(sample, rows, again, "smoother", mirrored=True), axis=0)
    size = np.sqrt(np.mean(np.sum(rows[first] ** 2, 1)))
    nearest = usual_distances(distances(rows[first], rows[chosen]))
    radius = np.quantile(nearest, RECIPE.shares.ordinary)
    smoother = Smoother(
        transform, points, np.zeros(capacity), radius, 1 / size if size > 1e-9 else 0.0
    )
    if ramps:
        inputs = sample.inputs.numpy()[:, layout.ids :]
        smoother = smoother._replace(ramps=_choose_ramps(features.metric, inputs, ramps))
    return cast(smoother.holding(points), tf.float64)
