"""The smoother's part in a calibration: a basis from the sample, and then sums over all rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._core.rows import Rows
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features
from keras_nnip._gp.sparse import Sums
from keras_nnip._predictive.basis import choose_smoother
from keras_nnip._predictive.ridge import RidgeSearch

Agree = Callable[[Any], Any]  # gives every worker the same version of some tensors


class Smoothing(ABC):
    def __init__(
        self, problem: Problem, features: Features, chosen_for: np.ndarray, ramps: int, agree: Agree
    ) -> None:
        self.problem, self.features = problem, features
        smoother = agree(choose_smoother(problem, features, chosen_for, ramps))
        rows, basis = problem.training_rows, smoother.in_use(not problem.training.is_whole)
        design, weight = (
            basis.design(features.embed(rows.inputs)),
            rows.weight * features.weight_scale,
        )
        gram = basis.gp.finished(Sums.of(design, design[:, :0], weight)).gram
        self.on_sample = RidgeSearch(problem, basis, design, weight, gram, whole=True)

    @abstractmethod
    def targets(self, rows: Rows, design: tf.Tensor) -> tf.Tensor:
        """`[N, T]`: what the means are of."""

    @abstractmethod
    def fit(self, sums: Sums | None) -> Any:
        """From the total of `sums` over all the rows, or from a sample that is whole."""

    def sums(self, rows: Rows) -> Sums:
        rows = rows.in_float64()
        design = self.on_sample.basis.design(self.features.embed(rows.inputs))
        return Sums.of(design, self.targets(rows, design), rows.weight * self.features.weight_scale)

    def search(self, sums: Sums | None) -> tuple[RidgeSearch, tf.Tensor | None]:
        """That of all the rows, and their `cross`. A sample that is whole needs no sums."""
        if sums is None:
            return self.on_sample, None
        basis, design, weight = self.on_sample.basis, self.on_sample.design, self.on_sample.weight
        gram, cross = basis.gp.finished(sums)[:2]
        return RidgeSearch(self.problem, basis, design, weight, gram, whole=False), cross
