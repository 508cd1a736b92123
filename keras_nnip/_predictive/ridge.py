"""Gives each of the smoother's means the ridge of least error on rows that are left out."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.recipe import RECIPE, rows_to_fit
from keras_nnip._core.types import Array
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.solver import Solver, left_out
from keras_nnip._gp.sparse import Sums
from keras_nnip._predictive.smoother import Basis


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
        ridges, (values, vectors), count = (
            RECIPE.common.ridges,
            self.solver.spectrum,
            targets.shape[1],
        )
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
        ridge = np.take(RECIPE.common.ridges, costs.argmin(0))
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
