"""Fits the smoother's means by ridge regression, from sums that add across batches and workers."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import linalg

from keras_nnip._core.recipe import SmootherRecipe
from keras_nnip._core.repeats import Repeats
from keras_nnip._predictive.smoother import Smoother, padded

# A few new rows wait beside the Gram matrix, which then needs no new factor.
RECENT_ROWS = 16


class Sums(NamedTuple):
    gram: np.ndarray  # [F, F], Σ w φφᵀ
    cross: np.ndarray  # [F, T], Σ w φy

    @classmethod
    def of(cls, features: np.ndarray, targets: np.ndarray, weight: np.ndarray) -> "Sums":
        root = np.sqrt(weight)
        features = features * root
        return cls(features.T @ features, features.T @ (root * targets))


class Means(NamedTuple):
    coefficients: np.ndarray  # of the smoother's features
    weights: np.ndarray  # [F, T], of its basis
    ridge: np.ndarray  # [T]
    # Each [N, T]: at the sample's rows, had the fit not seen
    without_row: np.ndarray  # that one copy,
    without_input: np.ndarray  # or any row with its input


class RidgeSolver:
    """For one Gram matrix, of the sample or of all the rows. The sample's rows choose the ridge."""

    def __init__(
        self,
        recipe: SmootherRecipe,
        smoother: Smoother,
        features: np.ndarray,
        weight: np.ndarray,
        repeats: Repeats,
        gram: np.ndarray | None = None,
    ) -> None:
        """`features` and `weight` are the sample's. With no `gram`, its rows are all there are."""
        self._recipe, self._smoother, self.weight, self.repeats = recipe, smoother, weight, repeats
        if gram is None:
            gram = Sums.of(features, features[:, :0], weight).gram
            self.repeats = repeats._replace(held=np.ones_like(repeats.held))
        self.gram = gram
        values, self._vectors = linalg.eigh(gram, driver="evd")
        self.values, self.rotated = np.maximum(values, 0)[:, None], features @ self._vectors
        self._squares, self._totals = self.rotated**2, self.repeats.total(weight)

    def _fitted(self, cross: np.ndarray, ridge: np.ndarray, rows: slice) -> list[np.ndarray]:
        """The means, and the leverage for a weight of 1."""
        shrinkage = 1 / (self.values + ridge)
        return [self.rotated[rows] @ (shrinkage * cross), self._squares[rows] @ shrinkage]

    def fit(
        self,
        targets: np.ndarray,
        cross: np.ndarray | None = None,
        power: int = 1,
        shared: bool = False,
    ) -> Means:
        """Each target, or all if `shared`, gets the ridge of least error at inputs left out.

        The error is raised to `power`, and counts what float32's rounding would add. `targets` are
        the sample's, and `cross` is the sum over all the rows.
        """
        recipe, totals = self._recipe, self._totals
        cross = (
            self.rotated.T @ (self.weight * targets) if cross is None else self._vectors.T @ cross
        )
        averages = self.repeats.total(self.weight * targets) / totals
        rows = slice(-max(recipe.ridge_targets // targets.shape[1], recipe.least_ridge_rows), None)
        weight = (self.weight * self.repeats.once)[rows, 0]
        rounding = self._smoother.rounding()
        costs = []
        for ridge in recipe.ridges:
            fitted, leverage = self._fitted(cross, np.array(ridge), rows)
            errors = targets[rows] - _left_out(fitted, averages[rows], totals[rows] * leverage)
            noise = np.linalg.norm(rounding * self._weights(cross, np.array(ridge)), axis=0)
            costs.append(np.average(np.abs(errors) ** power, 0, weight) ** (1 / power) + noise)
        best = np.take(
            recipe.ridges, np.argmin(np.sum(costs, 1, keepdims=True) if shared else costs, 0)
        )
        fitted, leverage = self._fitted(cross, best, slice(None))
        return Means(
            self._vectors @ (cross / (self.values + best)),
            self._weights(cross, best),
            best,
            without_row=_left_out(fitted, targets, self.weight * leverage),
            without_input=_left_out(fitted, averages, totals * leverage),
        )

    def _weights(self, cross: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        return self._smoother.weights(self._vectors @ (cross / (self.values + ridge)))


def _left_out(fitted: np.ndarray, own: np.ndarray, leverage: np.ndarray) -> np.ndarray:
    """The mean without the rows whose mean target is `own`."""
    return own - (own - fitted) / np.maximum(1 - leverage, 1e-9)


@dataclass(frozen=True)
class _Gram:
    """Rows only ever add to the diagonal, so that tells one from another."""

    diagonal: bytes
    matrix: np.ndarray = field(compare=False)


@lru_cache(maxsize=4)
def _factor(gram: _Gram, ridge: float) -> tuple[np.ndarray, bool]:
    # It is symmetric, and LAPACK takes the transpose without a copy.
    shifted = gram.matrix.copy().T
    shifted[np.diag_indices_from(shifted)] += ridge + 1e-14 * np.trace(shifted)
    return linalg.cho_factor(shifted, lower=True, overwrite_a=True, check_finite=False)


def ridge_solve(
    gram: np.ndarray, recent: np.ndarray, cross: np.ndarray, ridge: np.ndarray
) -> np.ndarray:
    """`(gram + recentᵀ recent + ridge I)⁻¹ cross` by Woodbury, with a ridge for each column."""
    known, found = _Gram(np.diag(gram).tobytes(), gram), np.zeros((len(gram), len(ridge)))
    for value in np.unique(ridge):
        both = np.c_[recent.T, padded(cross[:, ridge == value], len(gram))]
        solved = linalg.cho_solve(_factor(known, float(value)), both, check_finite=False)
        left, step = np.split(solved, [len(recent)], 1)
        inner = np.eye(len(recent)) + recent @ left
        found[:, ridge == value] = step - left @ np.linalg.solve(inner, recent @ step)
    return found[: len(cross)]
