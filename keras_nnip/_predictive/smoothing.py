"""Fits the smoother: a basis from the sample, sums over all the rows, and a ridge for each mean."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from keras_nnip._core.recipe import RECIPE, rows_to_fit
from keras_nnip._core.rows import Rows
from keras_nnip._core.types import Array
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features
from keras_nnip._gp.sparse import Solver, Sums, left_out
from keras_nnip._predictive.basis import choose_smoother
from keras_nnip._predictive.smoother import Basis, Smoother

Fitted = TypeVar("Fitted")
Agree = Callable[[Any], Any]  # gives every worker the first one's version of some nested tensors


def ridge_candidates() -> np.ndarray:
    """None is huge. The ridge never falls again, so `update` could then teach the mean nothing."""
    return np.array([r for r in RECIPE.common.ridges if r * RECIPE.common.usual_ridge < 1.001])


class Means(NamedTuple):
    coefficients: tf.Tensor  # of the whitened features that are in use
    weights: np.ndarray  # [F, T], of the smoother's basis
    ridge: np.ndarray  # [T]
    leverage: np.ndarray  # [T], its mean over the rows
    without_row: np.ndarray  # [N, T], the mean at each of the sample's rows, had it not been seen
    without_input: np.ndarray  # the same, had no row with its input been seen


class RidgeSearch:
    """Ridge regressions on one Gram matrix. The sample's left-out errors choose each ridge."""

    def __init__(
        self,
        problem: Problem,
        basis: Basis,
        design: tf.Tensor,
        weight: Array,
        gram: tf.Tensor | None = None,
        among: np.ndarray | None = None,
        whole: bool = True,
    ) -> None:
        """`design` and `weight` are the sample's, of which only the rows `among` count, if given.

        Unless the sample is `whole`, the `gram` matrix is a sum over more rows than it has.
        """
        repeats = problem.repeats
        if among is not None:
            design, weight = tf.gather(design, among), tf.gather(weight, among)
            repeats = repeats._replace(group=repeats.group[among], held=repeats.held[among])
        if gram is None:
            gram = basis.gp.finished(Sums.of(design, design[:, :0], weight)).gram
        self.basis, self.design, self.weight = basis, design, np.asarray(weight)
        self.repeats = repeats._replace(held=np.ones_like(repeats.held)) if whole else repeats
        self.among = among
        self.solver = Solver(gram)
        self.rotated = basis.gp.means(design, self.solver.spectrum[1])
        self._squares, self._rounding = tf.square(self.rotated), basis.usual_rounding()

    def sds(self, design: tf.Tensor, means: Means, outputs: np.ndarray) -> list[np.ndarray]:
        """The means' posterior sds at the sample's rows, and at those `among`, each left out.

        The prior's variance is the coefficients' sum of squares over their degrees of freedom.
        """
        (values, vectors), ridge = self.solver.spectrum, means.ridge[outputs]
        shrinkage = 1 / (values + ridge)
        spread = np.asarray(tf.square(self.basis.gp.means(design, vectors)) @ shrinkage)
        prior = np.square(means.coefficients).sum(0)[outputs] / np.sum(values * shrinkage, 0)
        own = left_out(spread[self.among], self.weight * spread[self.among])
        return [np.sqrt(prior * ridge * each) for each in (spread, own)]

    def _costs(self, targets: np.ndarray, cross: tf.Tensor, power: int) -> np.ndarray:
        """`[R, T]`, for each ridge: the error at inputs left out, and what float32 would add."""
        ridges, count = ridge_candidates(), targets.shape[1]
        values, vectors = self.solver.spectrum
        rows = slice(-rows_to_fit(count), None)
        shrinkage = 1 / (values + ridges)  # [F, R]
        coefficients = tf.reshape(shrinkage[..., None] * cross[:, None], [len(values), -1])
        fitted = np.asarray(self.rotated[rows] @ coefficients).reshape(-1, len(ridges), count)
        # The rows of an input act as one heavier row, with their mean target.
        totals = self.repeats.total(self.weight)
        averages = (self.repeats.total(self.weight * targets) / totals)[rows, None]
        leverage = totals[rows] * np.asarray(self._squares[rows] @ shrinkage)
        errors = targets[rows, None] - averages + left_out(averages - fitted, leverage[..., None])
        weight = (self.weight * self.repeats.once)[rows, 0]
        rounding = self._rounding * self.basis.gp.weights(vectors @ coefficients)
        noise = tf.norm(rounding, axis=0).numpy().reshape(-1, count)
        return np.average(np.abs(errors) ** power, 0, weight) ** (1 / power) + noise

    def fit(
        self,
        targets: np.ndarray,
        cross: tf.Tensor | None = None,
        power: int = 1,
        shared: bool = False,
    ) -> Means:
        """Each target, or all if `shared`, gets the ridge whose errors to the `power` are least.

        `targets` are the sample's, and `cross` is the sum over all the rows.
        """
        if cross is None:
            cross = tf.matmul(self.rotated, self.weight * targets, transpose_a=True)
        else:
            cross = self.solver.rotated(cross)
        costs, (values, vectors) = self._costs(targets, cross, power), self.solver.spectrum
        costs = costs.sum(1, keepdims=True) if shared else costs
        ridge = ridge_candidates()[costs.argmin(0)]
        shrinkage = 1 / (values + ridge)
        residual = targets - np.asarray(self.rotated @ (shrinkage * cross))
        leverage = self.weight * np.asarray(self._squares @ shrinkage)
        coefficients = vectors @ (shrinkage * cross)
        return Means(
            coefficients,
            self.basis.weights(coefficients).numpy(),
            ridge,
            np.mean(leverage, 0),
            without_row=targets - left_out(residual, leverage),
            without_input=targets - left_out(residual, leverage, self.repeats.total),
        )


class Smoothing(ABC, Generic[Fitted]):
    def __init__(
        self,
        problem: Problem,
        features: Features,
        chosen_for: np.ndarray,
        ramps: int,
        agree: Agree,
        smoother: Smoother | None = None,
    ) -> None:
        """It chooses the points and ramps, unless it is given a `smoother` that has them."""
        self.problem, self.features = problem, features
        smoother = smoother or agree(choose_smoother(problem, features, chosen_for, ramps))
        rows, basis = problem.training_rows, smoother.in_use(not problem.training.is_whole)
        design = basis.design(features.embed(rows.inputs))
        self.on_sample = RidgeSearch(
            problem, basis, design, rows.sum_weight * features.weight_scale
        )

    @abstractmethod
    def targets(self, rows: Rows, design: tf.Tensor) -> tf.Tensor:
        """The values `[N, T]` that the smoother's means are fitted to."""

    @abstractmethod
    def fit(self, sums: list[Sums] | None) -> Fitted:
        """Fits the means to the total of `sums` over all the rows, or else to the sample."""

    def subsets(self, rows: Rows) -> list[np.ndarray]:
        """For each fit that takes only some of the rows, the places of those."""
        return []

    def sums(self, rows: Rows) -> list[Sums]:
        """The sums over all these rows, and then over each of their `subsets`."""
        rows = rows.in_float64()
        design = self.on_sample.basis.design(self.features.embed(rows.inputs))
        given = design, self.targets(rows, design), rows.sum_weight * self.features.weight_scale
        parts = ([tf.gather(each, places) for each in given] for places in self.subsets(rows))
        return [Sums.of(*given), *(Sums.of(*part) for part in parts)]

    def search(
        self, sums: Sums | None, among: np.ndarray | None = None
    ) -> tuple[RidgeSearch, tf.Tensor | None]:
        """The search on these sums' Gram matrix, and their `cross`. None means the sample's own."""
        own, whole = self.on_sample, sums is None
        if whole and among is None:
            return own, None
        gram, cross = (None, None) if sums is None else own.basis.gp.finished(sums)[:2]
        return RidgeSearch(
            self.problem, own.basis, own.design, own.weight, gram, among, whole
        ), cross
