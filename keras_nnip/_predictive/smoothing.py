"""The smoother's part in a calibration: a basis from the sample, and then sums over all rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_nnip._core.rows import Rows
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features
from keras_nnip._predictive.basis import choose_smoother
from keras_nnip._predictive.ridge import RidgeSolver, Sums
from keras_nnip._predictive.smoother import Smoother

Agree = Callable[[Any], Any]  # gives every worker the same version of some tensors


class Smoothing(ABC):
    def __init__(
        self, problem: Problem, features: Features, chosen_for: np.ndarray, ramps: int, agree: Agree
    ) -> None:
        self.problem, self.features = problem, features
        self.smoother = agree(choose_smoother(problem, features, chosen_for, ramps))
        self.basis = self._basis(problem.training_rows)
        self.sample_solver = self._solver(self.smoother, self.basis)  # as if its rows were all

    @abstractmethod
    def targets(self, rows: Rows, basis: np.ndarray) -> np.ndarray:
        """`[N, T]`: what the means are of. `basis` is the rows' features."""

    @abstractmethod
    def fit(self, sums: Sums | None) -> Any:
        """From the total of `sums` over all the rows, or from a sample that is whole."""

    def _basis(self, rows: Rows) -> np.ndarray:
        return self.smoother.features(self.features.embed(rows.inputs).numpy())

    def _weight(self, rows: Rows) -> np.ndarray:
        return (rows.weight * self.features.weight_scale).numpy()

    def sums(self, rows: Rows) -> Sums:
        rows = rows.in_float64()
        basis = self._basis(rows)
        return Sums.of(basis, self.targets(rows, basis), self._weight(rows))

    def _solver(self, smoother: Smoother, basis: np.ndarray, gram: Any = None) -> RidgeSolver:
        recipe = self.problem.recipe.predictive.smoother
        weight = self._weight(self.problem.training_rows)
        return RidgeSolver(recipe, smoother, basis, weight, self.problem.repeats, gram)

    def solver(self, sums: Sums | None) -> RidgeSolver:
        """A sample that is whole needs no sums."""
        if sums is None:
            return self.sample_solver
        return self._solver(self.smoother, self.basis, np.asarray(sums.gram))
