"""A second GP, of which only means are used. It gives `predictive()` its own centre.

A mean costs one product with a vector, so it affords more points than the variance does. Its
kernel is a Matérn-3/2, under a metric that the targets choose: each column's relevance, and one
weight on the first GP's metric.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import linalg, optimize
from scipy.linalg import lapack

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.distances import distances, farthest, squared_distance_matrix, usual_distance
from keras_nnip._core.layout import Entry, Layout
from keras_nnip._core.linalg import add_diagonal, squared_norm, whitener
from keras_nnip._core.recipe import SmootherRecipe
from keras_nnip._gp.metric import Metric
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features

_JITTER = 1e-8
_FLOAT32_STEP = 1.2e-7
# The squared distance to a place that holds no point.
_VACANT = 1e12
_MOST_POINTS, _MOST_WEIGHTS = 768, 2**18
ROOT_THREE = 3**0.5


def point_count(layout: Layout) -> int:
    """Three times the first GP's points, or fewer where many outputs make the weights large."""
    wanted = max(layout.points, min(3 * layout.points, _MOST_POINTS))
    return min(wanted, max(_MOST_WEIGHTS // layout.outputs, 8))


def _scaled_distances(rows: tf.Tensor, points: tf.Tensor, added: Any = 0) -> tf.Tensor:
    """`√3 r`. The floor keeps the gradient finite on top of a point."""
    return tf.sqrt(tf.maximum(squared_distance_matrix(rows, points, 3, added), 1e-30))


def _matern(scaled: tf.Tensor) -> tf.Tensor:
    """Matérn-3/2: `(1 + √3 r) exp(-√3 r)`."""
    return (1 + scaled) * tf.exp(-scaled)


@lru_cache(maxsize=2)
def _whitening(points: bytes, count: int) -> tf.Tensor:
    """`L⁻ᵀ`, for `K_zz = L Lᵀ`. It is remembered, since an `update` seldom brings a new point."""
    rows = tf.constant(np.frombuffer(points).reshape(count, -1))
    return whitener(add_diagonal(_matern(_scaled_distances(rows, rows)), _JITTER))


class Smoother(NamedTuple):
    transform: tf.Tensor  # [E, E], from the first GP's coordinates
    points: tf.Tensor  # [M, E]
    vacant: tf.Tensor  # [M], 1 at the last places, which are kept for later rows
    radius: tf.Tensor  # [], how far ordinary rows lie from their nearest point
    inverse_norm: tf.Tensor  # [], one over the rows' root mean square norm

    @classmethod
    def entries(cls, layout: Layout) -> "Smoother":
        m, e = point_count(layout), layout.coordinates
        return cls(
            transform=Entry("smoother.transform", e, e),
            points=Entry("smoother.points", m, e),
            vacant=Entry("smoother.vacant", m),
            radius=Entry("smoother.radius"),
            inverse_norm=Entry("smoother.unit"),
        )

    def __call__(self, embedded: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The means `[N, T]`, and how far `[N, 1]` each row lies beyond the ordinary ones."""
        rows = matmul(embedded, self.transform)
        scaled = _scaled_distances(rows, self.points, _VACANT * self.vacant[:, None])
        nearest = tf.reduce_min(scaled, 1, keepdims=True) / ROOT_THREE
        beyond = tf.nn.relu(nearest - self.radius) * self.inverse_norm
        return matmul(_matern(scaled), weights), beyond

    def rounding(self, weights: tf.Tensor) -> tf.Tensor:
        """`[T]`: about the most that float32 does to each mean."""
        terms = _FLOAT32_STEP * (1 + squared_norm(self.points)) * weights
        return tf.sqrt(tf.reduce_sum(tf.square(terms), 0))

    @property
    def used(self) -> np.ndarray:
        return np.asarray(self.points)[np.asarray(self.vacant) == 0]

    def holding(self, points: np.ndarray) -> "Smoother":
        capacity = len(self.vacant)
        vacant = (np.arange(capacity) >= len(points)).astype(float)
        return self._replace(points=padded(points, capacity), vacant=vacant)

    def extended(self, embedded: np.ndarray) -> "Smoother":
        """With points on the rows that lie beyond the ordinary ones, in half the vacant places."""
        free = int(np.sum(self.vacant))
        rows = embedded @ np.asarray(self.transform)
        return self.holding(farthest(rows, self.used, (free + 1) // 2, float(self.radius)))

    def features(self, embedded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`φ = k_z L⁻ᵀ`, and `L⁻ᵀ`. Points that are added later leave the first columns alone."""
        points, rows = self.used, tf.matmul(embedded, self.transform)
        whitening = _whitening(points.tobytes(), len(points))
        basis = _matern(_scaled_distances(rows, tf.constant(points)))
        return (basis @ whitening).numpy(), np.asarray(whitening)


def padded(matrix: np.ndarray, rows: int) -> np.ndarray:
    return np.pad(matrix, [(0, rows - len(matrix)), (0, 0)])


def _transform(
    recipe: SmootherRecipe,
    metric: Metric,
    embedded: np.ndarray,
    targets: np.ndarray,
    weight: np.ndarray,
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
    both = recipe.smoother_start * np.c_[columns, np.eye(width)]
    some = targets[:, :: -(-targets.shape[1] // recipe.relevance_targets)]
    groups = np.minimum(np.arange(2 * width), width)
    factors, _ = learn_relevance(recipe, embedded @ both, some, weight, groups)
    return np.transpose(np.linalg.qr((both * factors).T, "r"))


def _choose_smoother(
    problem: Problem, metric: Metric, embedded: np.ndarray, targets: np.ndarray
) -> Smoother:
    """Half the points are random rows, and half are the rows farthest from those."""
    recipe, capacity = problem.recipe.predictive.smoother, point_count(problem.setup.layout)
    few = slice(min(recipe.relevance_rows, 2 * capacity))
    weight = problem.training_rows.relative_weight()
    transform = _transform(recipe, metric, embedded[few], targets[few], weight[few])
    rows, count = embedded @ transform, capacity - int(recipe.vacant_share * capacity)
    first = np.unique(rows[: (count + 1) // 2], axis=0)
    points = farthest(rows, first, count - len(first), 0.0)
    size = np.sqrt(np.mean(np.sum(rows**2, 1)))
    radius = usual_distance(distances(rows, points), size, recipe.radius_quantile)
    inverse_norm = 1 / size if size > 1e-9 else 0.0
    return Smoother(transform, points, np.zeros(capacity), radius, inverse_norm).holding(points)


class Means(NamedTuple):
    weights: np.ndarray  # [M, T]
    left_out: np.ndarray  # [N, T], each row's mean, had it not been seen
    ridge: np.ndarray  # [T]


class RidgeSolver:
    """Chooses a smoother for `targets`, and fits its means to any targets of the training rows."""

    def __init__(self, problem: Problem, first_gp: Features, targets: np.ndarray) -> None:
        assert first_gp.metric is not None
        rows, self._recipe = problem.training_rows, problem.recipe.predictive.smoother
        embedded, self._root = first_gp.embed(rows.inputs).numpy(), np.sqrt(rows.relative_weight())
        self.smoother = smoother = _choose_smoother(problem, first_gp.metric, embedded, targets)
        features, whitening = smoother.features(embedded)
        features *= self._root
        self.gram = features.T @ features
        values, vectors = linalg.eigh(self.gram, driver="evd")
        self._values, self._rotated = np.maximum(values, 0)[:, None], features @ vectors
        self._squares = self._rotated**2
        self._to_weights = whitening @ vectors
        self._rounding = _FLOAT32_STEP * (1 + np.sum(smoother.used**2, 1, keepdims=True))

    def _errors(
        self, targets: np.ndarray, cross: np.ndarray, ridge: np.ndarray | float, rows: slice
    ) -> np.ndarray:
        """Leave-one-out: the residual over one less the leverage."""
        shrinkage = 1 / (self._values + ridge)
        fitted = self._rotated[rows] @ (shrinkage * cross) / self._root[rows]
        return (targets[rows] - fitted) / np.maximum(1 - self._squares[rows] @ shrinkage, 1e-9)

    def fit(self, targets: np.ndarray, power: int = 1, shared: bool = False) -> Means:
        """Each target, or all if `shared`, gets the ridge of least leave-one-out error.

        The error is raised to `power`, and counts what float32's rounding would add.
        """
        cross = self._rotated.T @ (self._root * targets)
        recipe = self._recipe
        rows = slice(-max(recipe.ridge_targets // targets.shape[1], recipe.least_ridge_rows), None)
        weight, costs = self._root[rows, 0] ** 2, []
        for ridge in recipe.ridges:
            errors = np.abs(self._errors(targets, cross, ridge, rows))
            weights = self._to_weights @ (cross / (self._values + ridge))
            rounding = np.linalg.norm(self._rounding * weights, axis=0)
            costs.append(np.average(errors**power, 0, weight) ** (1 / power) + rounding)
        totals = np.sum(costs, 1, keepdims=True) if shared else costs
        best = np.take(recipe.ridges, np.argmin(totals, 0))
        weights = padded(
            self._to_weights @ (cross / (self._values + best)), len(self.smoother.vacant)
        )
        return Means(weights, targets - self._errors(targets, cross, best, slice(None)), best)


def absorb(
    smoother: Smoother,
    gram: np.ndarray,
    ridge: np.ndarray,
    embedded: np.ndarray,
    errors: np.ndarray,
    weight: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Recursive least squares: the Gram matrix with new rows, and the step in the weights."""
    features, whitening = smoother.features(embedded)
    features *= np.sqrt(weight)
    used, gram = len(whitening), np.array(gram)
    gram[:used, :used] += np.dot(features.T, features)
    cross, step = features.T @ (np.sqrt(weight) * errors), np.zeros((used, len(ridge)))
    for value in np.unique(ridge):
        # It is symmetric, and LAPACK takes the transpose without a copy.
        shifted = gram[:used, :used].copy().T
        shifted[np.diag_indices(used)] += value + 1e-14 * np.trace(gram)
        factor = linalg.cho_factor(shifted, lower=True, overwrite_a=True, check_finite=False)
        step[:, ridge == value] = linalg.cho_solve(
            factor, cross[:, ridge == value], check_finite=False
        )
    return gram, padded(whitening @ step, len(gram))


def learn_relevance(
    recipe: SmootherRecipe,
    rows: np.ndarray,
    targets: np.ndarray,
    weight: np.ndarray,
    groups: np.ndarray,
) -> tuple[np.ndarray, float]:
    """A factor `[C]` for each column, and the noise over the signal, by an exact GP's evidence.

    Columns with the same number in `groups` share a factor, whose log has a Student's t prior.
    Each of the `targets` `[N, K]` has its own signal variance, which is maximised out.
    """
    count, targets = len(rows), targets - targets.mean(0)

    def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
        scaled, noise = rows * np.exp(logs[groups]), np.exp(logs[-1]) / weight[:, 0]
        exponent = -ROOT_THREE * distances(scaled, scaled)
        decay = np.exp(exponent)
        factor, failed = lapack.dpotrf((1 - exponent) * decay + np.diag(noise), lower=True)
        if failed:
            return 1e6, np.zeros_like(logs)
        inverse = lapack.dpotri(factor, lower=True)[0]
        inverse += np.tril(inverse, -1).T
        solved = inverse @ targets
        fit = np.sum(targets * solved, 0) + 1e-12
        value = count * np.log(fit).mean() + 2 * np.log(np.diag(factor)).sum()
        by_entry = inverse - solved * (count / fit / len(fit)) @ solved.T  # d value / d K
        pull = by_entry * decay
        by_column = 6 * (np.sum(scaled * (pull @ scaled), 0) - pull.sum(1) @ scaled**2)
        away = logs[:-1] ** 2 / recipe.relevance_degrees
        by_group = np.bincount(groups, by_column) + 2 * logs[:-1] / (1 + away)
        gradient = np.r_[by_group, np.diag(by_entry) @ noise]
        return (value + recipe.relevance_degrees * np.log1p(away).sum()) / count, gradient / count

    logs = np.r_[np.zeros(groups.max() + 1), recipe.log_ridge_start]
    if recipe.relevance_steps:
        bounds = [*(len(logs) - 1) * [recipe.log_relevance_range], recipe.log_ridge_range]
        options = {"maxfun": recipe.relevance_steps, "ftol": 1e-4}
        logs = optimize.minimize(cost, logs, jac=True, bounds=bounds, options=options).x
    return np.exp(logs[groups]), float(np.exp(logs[-1]))
