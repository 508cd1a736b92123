"""What a kind of target must provide, and what it is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from keras_nnip._core.layout import Layout
from keras_nnip._core.linalg import Product
from keras_nnip._core.recipe import Recipe
from keras_nnip._core.rows import Query, Rows, Sample
from keras_nnip._gp.features import Network
from keras_nnip._gp.kernels import KernelFamily
from keras_nnip._gp.posterior import Statistics
from keras_nnip._gp.process import Features, GaussianProcess, Moments

# A calibration: named tuples of tensors, by the names in `_inference/schema.py`.
Blocks = Mapping[str, Any]
# The least and the greatest target of each output, infinite where there is no bound.
Bounds = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class Setup:
    """All about a head that does not depend on data."""

    layout: Layout
    likelihood: "Likelihood"
    family: KernelFamily
    method: str
    noise: str | float
    bounds: Bounds


@dataclass(frozen=True)
class Problem:
    """What the steps of a calibration read."""

    setup: Setup
    recipe: Recipe
    network: Network
    training: Sample  # a classifier's may have no labels; with no data at all, `seen` is 0
    validation: Sample | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)  # figures for the report

    @cached_property
    def training_rows(self) -> Rows:
        return self.training.rows.in_float64()

    @cached_property
    def validation_rows(self) -> Rows | None:
        return None if self.validation is None else self.validation.rows.in_float64()


class Findings(NamedTuple):
    """A likelihood's part of the report."""

    figures: dict[str, Any]  # by the names of `Report`'s fields
    warnings: tuple[str, ...] = ()  # the error bars are useless: raised as well as reported
    hints: tuple[str, ...] = ()  # only reported


class Likelihood(Protocol):
    name: str
    # A classifier's GP reads no labels, and has one variance for all its logits.
    classifies: bool

    def __hash__(self) -> int: ...

    def check_width(self, width: int, outputs: int) -> None:
        """Raises unless targets that are `width` wide suit the head's outputs."""

    def check_targets(self, setup: Setup, target: tf.Tensor) -> None:
        """Raises unless the finite values `[N, width]` are of this kind."""

    def choose_features(self, problem: Problem) -> Features:
        """The metric and the inducing points of the method "full"."""

    def fit_process(
        self, problem: Problem, features: Features, statistics: Statistics
    ) -> GaussianProcess:
        """The posterior, and the factors that turn its variance into error bars."""

    def entries(self, layout: Layout) -> Any:
        """The block "predictive", with an `Entry` for each tensor. Zeros must mean the Normal."""

    def fit_predictive(self, problem: Problem, blocks: Blocks) -> Any:
        """The block "predictive", or None to leave it out."""

    def update_predictive(self, setup: Setup, blocks: Blocks, rows: Rows) -> Any:
        """That block after new rows, which `blocks["process"]` already has."""

    def parameters(
        self, setup: Setup, blocks: Blocks, rows: Query | Rows, moments: Moments, product: Product
    ) -> dict[str, tf.Tensor]:
        """The arguments of `predictive`, each `[N, K]` or `[N, 1]`."""

    def predictive(self, **parameters: tf.Tensor) -> Any:
        """The TFP distribution of the target, from parameters that all have one shape."""

    def probs(self, logits: tf.Tensor) -> tf.Tensor:
        """The inverse link of a classifier."""

    def diagnose(self, problem: Problem, blocks: Blocks) -> Findings:
        """Scores on the validation rows, and what is amiss."""
