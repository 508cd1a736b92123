"""What the likelihoods of class labels share: `p = link(logits / sqrt(α + βv))`."""

from abc import abstractmethod
from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._conformal.fit import HeldOut, HeldOutClasses, HeldOutLabels
from keras_nnip._core.layout import Blocks
from keras_nnip._core.recipe import AdviceRecipe
from keras_nnip._core.rows import Query, Rows, weighted_mean
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Features, GaussianProcess, Moments
from keras_nnip._gp.scaling import fit_classifier, temper
from keras_nnip._gp.sparse import Sums
from keras_nnip._likelihoods.protocol import Answered, Findings, Judgement, Likelihood
from keras_nnip._predictive.classification import ClassSmoothing, class_totals, fit_logits
from keras_nnip._predictive.smoothing import Agree, Smoothing


def _class_numbers(target: np.ndarray) -> np.ndarray:
    """From one-hot or sparse labels. A label that is not finite gives a number of no meaning."""
    if target.shape[1] > 1:
        return target.argmax(1)
    return np.where(np.isfinite(target), target, 0)[:, 0].round().astype(int)


class Classifier(Likelihood):
    exclusive: bool  # whether a row has just one class
    takes_logits = True
    needs_targets = False
    default_points = 512
    copies_held = 6
    regions = "sets"
    exported = ("mean", "stddev", "novelty", "probs")

    def variances(self, outputs: int) -> int:
        """All the logits share one."""
        return 1

    def refusal(self, noise: str | float, bounds: Any) -> str | None:
        if not isinstance(noise, str):
            return 'A classifier has no noise sd. Leave `noise` at "auto".'
        return bounds and "A classifier's targets have no bounds. Leave out `bounds`."

    @abstractmethod
    def negative_log_likelihood(self, logits: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """`[N, 1]`."""

    def require(self, target: tf.Tensor, valid: tf.Tensor, wanted: str) -> None:
        if not tf.reduce_all(valid):
            raise ValueError(
                f"The targets of a {self.name!r} likelihood must be {wanted}, and these, which run "
                f"from {np.min(target):g} to {np.max(target):g}, are not. Correct them, or pass "
                'likelihood="gaussian" for regression. To leave out the rows with some label, give '
                "them a `sample_weight` of 0, or compile with a Keras loss that has `ignore_class`."
            )

    def regressed(self, rows: Rows) -> Rows:
        """A classifier's variance depends on neither its labels nor its logits."""
        return rows.unlabelled()._replace(mean=rows.mean[:, :1])

    def class_count(self, outputs: int) -> int:
        return outputs

    def fit_process(
        self, problem: Problem, features: Features, statistics: Sums, smoothed: Any
    ) -> GaussianProcess:
        return fit_classifier(problem, features, statistics, self.negative_log_likelihood)

    def smoothing(self, problem: Problem, features: Features, agree: Agree) -> Smoothing | None:
        return ClassSmoothing(problem, features, agree) if ClassSmoothing.applies(problem) else None

    def fit_predictive(self, problem: Problem, blocks: Blocks) -> dict[str, Any]:
        shares = blocks["smoothed"]
        return {"predictive": fit_logits(problem, blocks["process"], self.exclusive, shares)}

    def answers(
        self, setup: Setup, blocks: Blocks, rows: Query | Rows, gp: Moments | None = None
    ) -> Answered:
        gp = gp or blocks["process"].moments(setup.family, rows)
        tempered = temper(rows.mean, gp.epistemic, gp.temperature)
        logits = blocks["predictive"](blocks["process"].features, rows, tempered, self.exclusive)
        return Answered({"logits": logits}, gp)

    def multi_label(self, outputs: int) -> bool:
        return not self.exclusive and outputs > 1

    def region(self, dist: Any, level: float, groups: Any) -> dict[str, tf.Tensor]:
        return {"set": dist.prediction_set(level, groups=groups)}

    def best_answer(self, predictive: Any, widely: bool) -> dict[str, tf.Tensor]:
        return {"predictive_probs": self.probs(predictive.logits_parameter())}

    def held_out(self, outputs: int) -> type[HeldOut]:
        return HeldOutLabels if self.multi_label(outputs) else HeldOutClasses

    def judge(
        self,
        setup: Setup,
        dist: Any,
        target: np.ndarray,
        row: np.ndarray,
        level: float,
        groups: Any,
    ) -> Judgement:
        known = np.isfinite(target).all(1)
        self.check_targets(setup, tf.constant(target[known]))
        target = np.where(known[:, None], target, 0)
        logits = tf.cast(dist.predictive().logits_parameter(), tf.float64)
        nll = self.negative_log_likelihood(logits, tf.cast(target, tf.float64))
        (tried, covered), sets = np.zeros((2, len(target))), np.zeros((len(target), 1))
        if not self.multi_label(setup.layout.outputs):
            labels = _class_numbers(target)
            sets = np.asarray(dist.prediction_set(level, groups=groups))
            tried, covered = tried + 1, sets[range(len(labels)), labels]
        elif dist._table("conformal").rows:
            true, sets = target > 0.5, np.asarray(dist.prediction_set(level, groups=groups))
            # Each row that has a label counts once, whatever its length.
            shares = true / np.maximum(np.bincount(row, true.sum(1)), 1)[row, None]
            shares *= len(row) / (row.max() + 1)
            tried, covered = shares.sum(1), np.sum(shares * sets, 1)
        return Judgement(
            tried,
            np.asarray(nll)[:, 0],
            sets.sum(1),
            sets.min(1),
            covered[:, None],
            np.full((len(target), 1), 0.5),
        )

    def promises(self, dist: Any, target: np.ndarray, groups: Any) -> tuple[Any, np.ndarray]:
        probs = np.asarray(self.probs(dist.predictive().logits_parameter()))
        if not self.exclusive:
            return probs, target
        return probs.max(1, keepdims=True), (probs.argmax(1) == _class_numbers(target))[:, None]

    def _memorised_warnings(self, problem: Problem) -> tuple[str, ...]:
        """Rows left out of novelty's centres are still rows that the network was trained on."""
        recipe, validation = problem.recipe, problem.validation_rows
        enough = recipe.novelty.enough_rows
        could_memorise = problem.network.unchecked_parameters > problem.training.distinct > 0
        if (validation and validation.size >= enough) or not could_memorise:
            return ()
        probs = np.asarray(self.probs(problem.training_rows.mean[: recipe.novelty.ordinary_rows]))
        sure = probs.max(1) if self.exclusive else np.maximum(probs, 1 - probs)
        if sure.mean() < recipe.advice.memorised:
            return ()
        return (
            "usual_novelty and p_value may flag too many ordinary rows: the network is so sure of "
            "its training rows that it may have memorised them, and new rows then look novel. Pass "
            f"at least {enough} other rows as validation_data.",
        )

    def _base_rate_warnings(
        self, recipe: AdviceRecipe, rows: Rows, tempered: tf.Tensor, validated: bool
    ) -> tuple[str, ...]:
        rates = class_totals(rows) / rows.size
        found = weighted_mean(self.probs(tempered), rows.weight).numpy()
        # Both the class and its complement count, and chance must not explain the difference.
        larger, smaller = np.maximum(rates, found), np.minimum(rates, found)
        factor = recipe.rate_factor
        far = (larger > factor * smaller) | (1 - smaller > factor * (1 - larger))
        chance = (
            np.sqrt((found * (1 - found) + rates * (1 - rates)) / 2 / rows.size) + 1 / rows.size
        )
        surprise = far * (larger - smaller) / chance
        worst = int(surprise.argmax())
        remedy = "" if validated else "pass validation_data with the true mix of classes, and "
        return bool(surprise[worst] > recipe.rate_errors) * (
            f"probs() gives {'class' if self.exclusive else 'output'} {worst} a mean of "
            f"{found[worst]:.1%}, but its rate in the {'validation' if validated else 'training'} "
            f"rows is {rates[worst]:.1%}. Was the network trained with class_weight or on "
            f"resampled rows? probs() keeps its arg-max; for probabilities at the true rate, "
            f"{remedy}use predictive().",
        )

    def diagnose(self, problem: Problem, blocks: Blocks, rows: Rows, moments: Moments) -> Findings:
        setup, validation = problem.setup, problem.validation_rows
        rows, warnings = validation or problem.training_rows, self._memorised_warnings(problem)
        if not problem.training.seen or not rows.target.shape[1]:
            return Findings({}, warnings)
        moments = blocks["process"].moments(setup.family, rows)
        tempered = temper(rows.mean, moments.epistemic, moments.temperature)
        hints = self._base_rate_warnings(
            problem.recipe.advice, rows, tempered, validation is not None
        )
        if validation is None:
            return Findings({}, warnings, hints)
        refined = self.answers(setup, blocks, rows, moments).parameters["logits"]
        logits = {"nll": tempered, "baseline_nll": rows.mean, "predictive_nll": refined}
        figures = {
            name: rows.average(self.negative_log_likelihood(each, rows.target))
            for name, each in logits.items()
        }
        return Findings(figures, warnings, hints)
