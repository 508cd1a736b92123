"""What the likelihoods of class labels share: `p = link(logits / sqrt(α + βv))`."""

from typing import Any

import tensorflow as tf

from keras_nnip._likelihoods.protocol import Blocks, Findings, Problem, Setup
from keras_nnip._math import scaling
from keras_nnip._math.evidence import Hyperparameters
from keras_nnip._math.features import classification_features
from keras_nnip._math.layout import Layout
from keras_nnip._math.linalg import Product
from keras_nnip._math.process import Features, GaussianProcess, Moments
from keras_nnip._math.rows import Query, Rows
from keras_nnip._math.statistics import Spectrum, Statistics
from keras_nnip._math.temperature import temper


class Classifier:
    name: str
    classifies = True

    def negative_log_likelihood(self, logits: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """`[N, 1]`."""
        raise NotImplementedError

    def require(self, valid: tf.Tensor, wanted: str) -> None:
        if not tf.reduce_all(valid):
            raise ValueError(
                f"The targets of a {self.name!r} likelihood must be {wanted}, and these are not. "
                'Correct them, or pass likelihood="gaussian" for regression.'
            )

    def check_width(self, width: int, outputs: int) -> None:
        if width != outputs:
            raise ValueError(
                f"The target has {width} values a row, but the head has {outputs} outputs. "
                f"Reshape y, or give the model a read-out that is {width} wide."
            )

    def choose_features(self, problem: Problem) -> Features:
        setup = problem.setup
        return classification_features(
            problem.recipe, setup.family, problem.network, problem.rows, setup.layout.points
        )

    def fit_process(
        self, problem: Problem, features: Features, statistics: Statistics
    ) -> GaussianProcess:
        setup, recipe = problem.setup, problem.recipe
        spectrum = Spectrum.of(statistics, setup.layout.features[0])
        hyperparameters = Hyperparameters.fixed(1, recipe.classifier_ridge)
        process = GaussianProcess.unscaled(features, hyperparameters, statistics, spectrum)
        trust = scaling.trust_in_training_residuals(
            problem.network.parameters, float(statistics.rows)
        )
        return scaling.fit_classifier_scaling(
            recipe,
            process.for_method(setup.method),
            setup.family,
            problem.rows,
            problem.held_out,
            trust,
            self.negative_log_likelihood,
        )

    def entries(self, layout: Layout) -> Any:
        return None

    def fit_predictive(self, problem: Problem, blocks: Blocks) -> Any:
        return None

    def update_predictive(self, setup: Setup, blocks: Blocks, rows: Rows) -> Any:
        return None

    def parameters(
        self, setup: Setup, blocks: Blocks, rows: Query | Rows, moments: Moments, product: Product
    ) -> dict[str, tf.Tensor]:
        return {"logits": temper(rows.mean, moments.epistemic, moments.temperature)}

    def diagnose(self, problem: Problem, blocks: Blocks) -> Findings:
        rows = problem.held_out
        if rows is None:
            return Findings({})
        moments = blocks["process"].moments(problem.setup.family, rows)
        tempered = temper(rows.mean, moments.epistemic, moments.temperature)
        return Findings(
            {
                name: rows.average(self.negative_log_likelihood(logits, rows.target))
                for name, logits in (("nll", tempered), ("baseline_nll", rows.mean))
            }
        )
