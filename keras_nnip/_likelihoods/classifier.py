"""What the likelihoods of class labels share: `p = link(logits / sqrt(α + βv))`."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import Layout
from keras_nnip._core.linalg import Product
from keras_nnip._core.rows import Query, Rows, weighted_mean
from keras_nnip._gp import scaling
from keras_nnip._gp.features import classification_features
from keras_nnip._gp.posterior import Hyperparameters, Spectrum, Statistics
from keras_nnip._gp.process import Features, GaussianProcess, Moments
from keras_nnip._gp.scaling import temper
from keras_nnip._likelihoods.protocol import Blocks, Findings, Problem, Setup
from keras_nnip._predictive.classification import Logits, class_totals, fit_class_shares, fit_logits
from keras_nnip._predictive.smoother import point_count

# The report warns of a mean probability that is off by this factor, and by so many standard errors.
_RATE_FACTOR, _RATE_ERRORS = 1.5, 4.0


class Classifier:
    name: str
    exclusive: bool  # whether a row has just one class
    classifies = True

    def negative_log_likelihood(self, logits: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """`[N, 1]`."""
        raise NotImplementedError

    def probs(self, logits: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def require(self, target: tf.Tensor, valid: tf.Tensor, wanted: str) -> None:
        if not tf.reduce_all(valid):
            raise ValueError(
                f"The targets of a {self.name!r} likelihood must be {wanted}, and these, which run "
                f"from {np.min(target):g} to {np.max(target):g}, are not. Correct them, or pass "
                'likelihood="gaussian" for regression.'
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
            problem.recipe,
            setup.family,
            problem.network,
            problem.training_rows,
            setup.layout.points,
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
            problem.training_rows,
            problem.validation_rows,
            trust,
            self.negative_log_likelihood,
        )

    def entries(self, layout: Layout) -> Any:
        return Logits.entries(layout)

    def _tempered(self, setup: Setup, blocks: Blocks, rows: Rows) -> tf.Tensor:
        moments = blocks["process"].moments(setup.family, rows)
        return temper(rows.mean, moments.epistemic, moments.temperature)

    def fit_predictive(self, problem: Problem, blocks: Blocks) -> Any:
        """Only validation rows can tell how far the network's logits are to be trusted."""
        setup, recipe, rows, validation = (
            problem.setup,
            problem.recipe,
            problem.training_rows,
            problem.validation_rows,
        )
        if validation is None:
            return None
        features, labelled = blocks["process"].features, bool(rows.target.shape[1])
        shares, columns = self.entries(setup.layout).shares, []
        if shares is not None and labelled and rows.size >= recipe.least_rows:
            shares = fit_class_shares(recipe, features, rows, point_count(setup.layout))
            columns = [vote.numpy() for vote in shares(features, validation, self.exclusive)]
        elif shares is not None:
            shares = tf.nest.map_structure(lambda entry: tf.zeros(entry.shape, tf.float64), shares)
        tempered = self._tempered(setup, blocks, validation).numpy()
        totals = class_totals(rows if labelled else validation)
        found = fit_logits(recipe, validation, tempered, columns, totals, self.exclusive)
        return Logits(shares, *map(tf.constant, found))

    def update_predictive(self, setup: Setup, blocks: Blocks, rows: Rows) -> Any:
        """It follows through the tempered logits."""
        return None

    def parameters(
        self, setup: Setup, blocks: Blocks, rows: Query | Rows, moments: Moments, product: Product
    ) -> dict[str, tf.Tensor]:
        tempered = temper(rows.mean, moments.epistemic, moments.temperature)
        features = blocks["process"].features
        return {"logits": blocks["predictive"](features, rows, tempered, self.exclusive, product)}

    def _base_rate_warnings(
        self, rows: Rows, tempered: tf.Tensor, validated: bool
    ) -> tuple[str, ...]:
        rates, found = (
            class_totals(rows) / rows.size,
            weighted_mean(self.probs(tempered), rows.weight).numpy(),
        )
        # Both the class and its complement count, and chance must not explain the difference.
        larger, smaller = np.maximum(rates, found), np.minimum(rates, found)
        far = (larger > _RATE_FACTOR * smaller) | (1 - smaller > _RATE_FACTOR * (1 - larger))
        chance = (
            np.sqrt((found * (1 - found) + rates * (1 - rates)) / 2 / rows.size) + 1 / rows.size
        )
        surprise = far * (larger - smaller) / chance
        worst = int(surprise.argmax())
        remedy = "" if validated else "pass validation_data with the true mix of classes, and "
        return bool(surprise[worst] > _RATE_ERRORS) * (
            f"probs() gives {'class' if self.exclusive else 'output'} {worst} a mean of "
            f"{found[worst]:.1%}, but its rate in the {'validation' if validated else 'training'} "
            f"rows is {rates[worst]:.1%}. Was the network trained with class_weight or on "
            f"resampled rows? probs() keeps its arg-max; for probabilities at the true rate, "
            f"{remedy}use predictive().",
        )

    def diagnose(self, problem: Problem, blocks: Blocks) -> Findings:
        setup, validated = problem.setup, problem.validation_rows is not None
        rows = problem.training_rows if problem.validation_rows is None else problem.validation_rows
        if not problem.training.seen or not rows.target.shape[1]:
            return Findings({})
        moments = blocks["process"].moments(setup.family, rows)
        tempered = temper(rows.mean, moments.epistemic, moments.temperature)
        hints = self._base_rate_warnings(rows, tempered, validated)
        if not validated:
            return Findings({}, hints=hints)
        refined = self.parameters(setup, blocks, rows, moments, tf.matmul)["logits"]
        logits = {"nll": tempered, "baseline_nll": rows.mean, "predictive_nll": refined}
        figures = {
            name: rows.average(self.negative_log_likelihood(each, rows.target))
            for name, each in logits.items()
        }
        return Findings(figures, hints=hints)
