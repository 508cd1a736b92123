"""Real targets: `y = f(x) + ε`."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._likelihoods.protocol import Blocks, Findings, Problem, Setup
from keras_nnip._math import scaling
from keras_nnip._math.evidence import maximise_evidence
from keras_nnip._math.features import regression_features
from keras_nnip._math.kernels import diagonal
from keras_nnip._math.layout import Layout
from keras_nnip._math.linalg import Product, squared_norm
from keras_nnip._math.process import Features, GaussianProcess, Moments
from keras_nnip._math.rows import Query, Rows, weighted_mean
from keras_nnip._math.statistics import Spectrum, Statistics
from keras_nnip._math.warped import Warped

_Z95_SQUARED = 1.959964**2


def _least_ridge(problem: Problem, features: Features) -> float:
    """Units that explain little would get a huge s², as this evidence is blind to `k - Q`."""
    if problem.setup.layout.full:
        return 0.0
    family, inputs = problem.setup.family, problem.rows.inputs
    prior = diagonal(family.at(features.inducing.length), inputs)
    return float(tf.reduce_mean(prior - squared_norm(features.inducing.features(family, inputs))))


def _nll_and_coverage(rows: Rows, variance: tf.Tensor) -> tuple[float, float]:
    ratio = tf.square(rows.target - rows.mean) / variance
    nll = (tf.math.log(2 * np.pi * variance) + ratio) / 2
    return rows.average(nll), rows.average(ratio <= _Z95_SQUARED)


class Gaussian:
    name = "gaussian"
    classifies = False

    def check_width(self, width: int, outputs: int) -> None:
        if width != outputs:
            raise ValueError(
                f"The target has {width} values a row, but the head has {outputs} outputs. "
                f"Reshape y, or give the model a read-out that is {width} wide, as in "
                f"SparseGPHead({width})."
                + (width == 1)
                * ' For class numbers and logits, pass likelihood="categorical".'
            )

    def check_targets(self, setup: Setup, target: tf.Tensor) -> None:
        low, high = (tf.constant(bound, target.dtype) for bound in setup.bounds)
        outside = target[(target < low) | (target > high)]
        if len(outside):
            raise ValueError(
                f"Some targets, such as {float(outside[0]):g}, lie outside the head's `bounds`. "
                "Correct them, or widen the bounds, which are in the units of the network's output."
            )

    def choose_features(self, problem: Problem) -> Features:
        setup = problem.setup
        return regression_features(
            problem.recipe, setup.family, problem.network, problem.rows, setup.layout.points
        )

    def fit_process(
        self, problem: Problem, features: Features, statistics: Statistics
    ) -> GaussianProcess:
        setup, recipe = problem.setup, problem.recipe
        known = None
        if not isinstance(setup.noise, str):
            known = tf.square(setup.noise / features.target_scale)
        spectrum = Spectrum.of(statistics, setup.layout.features[0])
        hyperparameters, _ = maximise_evidence(
            recipe, spectrum, known, _least_ridge(problem, features)
        )
        process = GaussianProcess.unscaled(features, hyperparameters, statistics, spectrum)
        trust = scaling.trust_in_training_residuals(
            problem.network.parameters, float(statistics.rows)
        )
        process = scaling.fit_regression_scaling(
            recipe, process, setup.family, problem.rows, trust, setup.noise, setup.layout.full
        ).for_method(setup.method)
        if problem.held_out is None:
            return process
        return scaling.fit_validation_scale(
            recipe, process, setup.family, problem.held_out, known is not None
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
        scale, zeros = tf.sqrt(moments.epistemic + moments.noise), tf.zeros_like(rows.mean)
        low, high = (zeros + tf.constant(bound, zeros.dtype) for bound in setup.bounds)
        shape = {"tail": zeros, "skew": zeros}
        return {"loc": rows.mean, "scale": scale, **shape, "low": low, "high": high}

    def predictive(self, **parameters: tf.Tensor) -> Any:
        return Warped(**parameters)

    def probs(self, logits: tf.Tensor) -> tf.Tensor:
        raise ValueError(
            f"probs() is for classifiers, and this head's likelihood is {self.name!r}. Compile "
            "with a cross-entropy loss or pass `likelihood` to the head, and then calibrate."
        )

    def diagnose(self, problem: Problem, blocks: Blocks) -> Findings:
        rows = problem.held_out
        if rows is None:
            return Findings({})
        moments = blocks["process"].moments(problem.setup.family, rows)
        constant = weighted_mean(tf.square(rows.target - rows.mean), rows.weight) + 1e-100
        scores = (
            *_nll_and_coverage(rows, moments.epistemic + moments.noise),
            *_nll_and_coverage(rows, constant),
        )
        names = ("nll", "coverage", "baseline_nll", "baseline_coverage")
        return Findings(dict(zip(names, scores, strict=True)))
