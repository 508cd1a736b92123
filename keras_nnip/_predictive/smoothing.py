"""The smoother's part in a calibration: a basis from the sample, and then sums over all rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
import tensorflow as tf

from keras_nnip._core.rows import Rows
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features
from keras_nnip._gp.sparse import Sums
from keras_nnip._predictive.basis import choose_smoother
from keras_nnip._predictive.ridge import RidgeSearch
from keras_nnip._predictive.smoother import Smoother

Fitted = TypeVar("Fitted")
Agree = Callable[[Any], Any]  # gives every worker the first one's version of some nested tensors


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
        """Fits the means, to the total of `sums` over all rows, or with None to the sample alone."""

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
