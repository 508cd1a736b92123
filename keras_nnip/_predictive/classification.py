"""A classifier's `predictive()`: `a · tempered logits + b · μ + c · log μ + bias`.

`μ` is the smoother's mean of the one-hot labels. The bias undoes `class_weight`.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize, special

from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import PredictiveRecipe
from keras_nnip._core.rows import Query, Rows
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features, GaussianProcess
from keras_nnip._gp.scaling import temper
from keras_nnip._gp.sparse import Sums
from keras_nnip._predictive.smoother import Smoother
from keras_nnip._predictive.smoothing import Agree, Smoothing

_LEAST_SHARE = 0.02
_LOGITS_AT_ONCE = 2**20


class ClassShares(NamedTuple):
    smoother: Smoother
    weights: tf.Tensor  # [M, K]
    rates: tf.Tensor  # [K], μ far from the data

    def __call__(self, features: Features, rows: Query | Rows, exclusive: bool) -> list[tf.Tensor]:
        """`μ` and its log (or log odds), each less its value far from the data."""

        def log(share: tf.Tensor) -> tf.Tensor:
            share = tf.clip_by_value(share, 0, 1)
            against = 0 if exclusive else tf.math.log(1 - share + _LEAST_SHARE)
            return tf.math.log(share + _LEAST_SHARE) - against

        means, nearest = self.smoother(features.embed(rows.inputs), self.weights)
        means /= 1 + tf.square(self.smoother.beyond(nearest))
        return [means, log(means + self.rates) - log(self.rates)]


class Logits(NamedTuple):
    """All zeros give `probs()`."""

    shares: ClassShares | None
    factors: tf.Tensor  # [3]: log a, b and c
    bias: tf.Tensor  # [K]

    def __call__(
        self, features: Features, rows: Query | Rows, tempered: tf.Tensor, exclusive: bool
    ) -> tf.Tensor:
        logits = tf.exp(self.factors[0]) * tempered + self.bias
        if self.shares is None:
            return logits
        share, log = self.shares(features, rows, exclusive)
        return logits + self.factors[1] * share + self.factors[2] * log


def one_hot(target: tf.Tensor, classes: int) -> tf.Tensor:
    """Class numbers as rows of probabilities; those stay as they are."""
    if target.shape[1] == classes:
        return target
    return tf.cast(target == tf.range(classes, dtype=target.dtype), target.dtype)


def class_totals(rows: Rows) -> np.ndarray:
    """`[K]`: the rows of each class, by their relative weights."""
    target, classes = rows.target.numpy(), rows.mean.shape[1]
    weight = rows.relative_weight()[:, 0]
    if target.shape[1] == classes:
        return weight @ target
    return np.bincount(target[:, 0].astype(int), weight, classes)


class ClassSmoothing(Smoothing):
    """Its means are of the one-hot labels, less their rates."""

    def __init__(self, problem: Problem, features: Features, agree: Agree) -> None:
        rows = problem.training_rows
        self._rates = class_totals(rows) / rows.size
        self._labels = self.targets(rows, None).numpy()
        super().__init__(problem, features, self._labels, 0, agree)

    @staticmethod
    def applies(problem: Problem) -> bool:
        return (
            problem.validation is not None
            and problem.setup.entries["predictive"].shares is not None
            and problem.training.rows.target.shape[1] > 0
            and problem.independent_rows >= problem.recipe.predictive.least_rows
        )

    def targets(self, rows: Rows, design: tf.Tensor | None) -> tf.Tensor:
        return one_hot(rows.target, len(self._rates)) - self._rates

    def fit(self, sums: Sums | None) -> ClassShares:
        search, cross = self.search(sums)
        weights = search.fit(self._labels, cross, power=2, shared=True).weights
        return cast(ClassShares(search.basis.smoother, weights, self._rates), tf.float64)


def _fit_factors(
    recipe: PredictiveRecipe,
    rows: Rows,
    tempered: np.ndarray,
    shares: list[np.ndarray],
    totals: np.ndarray,
    exclusive: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The factors and the bias of least NLL on validation rows.

    The biases are drawn towards a line in the log of the classes' `totals`, which is the bias that
    `class_weight` causes. Rare classes so pool their few rows.
    """
    classes, target = tempered.shape[1], rows.target
    weight, step = rows.relative_weight(), max(1, _LOGITS_AT_ONCE // classes)
    line = np.stack([np.ones(classes), np.log(totals + 1) - np.log(totals + 1).mean()], 1)
    precision = np.repeat(recipe.logit_priors, [1, 2, 2, classes])

    def cost(at: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient = precision @ at**2 / 2, precision * at
        for part in (slice(start, start + step) for start in range(0, rows.size, step)):
            columns = [np.exp(at[0]) * tempered[part], *(share[part] for share in shares)]
            logits = sum(map(np.multiply, [1, *at[1:3]], columns)) + line @ at[3:5] + at[5:]
            labels = one_hot(target[part], classes).numpy()
            norm = (
                special.logsumexp(logits, 1, keepdims=True)
                if exclusive
                else np.logaddexp(0, logits)
            )
            total += np.sum(weight[part] * norm) - np.sum(weight[part] * labels * logits)
            pull = weight[part] * (np.exp(logits - norm) - labels)
            gradient[: len(columns)] += [np.vdot(pull, column) for column in columns]
            gradient[3:] += np.r_[pull.sum(0) @ line, pull.sum(0)]
        return total, gradient

    bounds = [(-5, 5), (0, None), (0, None), *(classes + 2) * [(None, None)]]
    options = {"maxfun": 60, "ftol": 1e-6}
    best = optimize.minimize(cost, 0 * precision, jac=True, bounds=bounds, options=options).x
    return best[:3], line @ best[3:5] + best[5:]


def fit_logits(
    problem: Problem, process: GaussianProcess, exclusive: bool, shares: ClassShares | None
) -> Logits | None:
    """Only validation rows can tell how far the network's logits are to be trusted."""
    rows, validation = problem.training_rows, problem.validation_rows
    if validation is None:
        return None
    recipe, labelled = problem.recipe.predictive, bool(rows.target.shape[1])
    columns = (
        []
        if shares is None
        else [s.numpy() for s in shares(process.features, validation, exclusive)]
    )
    shares = shares or problem.setup.blank("predictive").shares
    moments = process.moments(problem.setup.family, validation)
    tempered = temper(validation.mean, moments.epistemic, moments.temperature).numpy()
    totals = class_totals(rows if labelled else validation)
    found = _fit_factors(recipe, validation, tempered, columns, totals, exclusive)
    return Logits(shares, *map(tf.constant, found))
