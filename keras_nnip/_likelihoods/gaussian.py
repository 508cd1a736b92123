"""Real targets: `y = f(x) + ε`."""

from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._conformal.fit import HeldOut, HeldOutTargets
from keras_nnip._core.layout import Blocks
from keras_nnip._core.rounding import outer_bounds
from keras_nnip._core.rows import Query, Rows, weighted_mean
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Features, GaussianProcess, Moments
from keras_nnip._gp.scaling import fit_regression
from keras_nnip._gp.sparse import Sums
from keras_nnip._likelihoods.protocol import Findings, Judgement, Likelihood
from keras_nnip._predictive.answers import Answers
from keras_nnip._predictive.fit_centre import CentreSmoothing
from keras_nnip._predictive.fit_regression import fit_location_scale
from keras_nnip._predictive.johnson_su import Warped
from keras_nnip._predictive.scoring import (
    EVEN_IN_Z,
    Z95,
    crps,
    mismatch_figures,
    resolution_figures,
    scores,
    validation_figures,
    with_wild_coverage,
)
from keras_nnip._predictive.smoothing import Agree, Smoothing


class Gaussian(Likelihood):
    name = "gaussian"
    takes_logits = False
    needs_targets = True
    default_points = 64
    copies_held = 56
    regions = "intervals"
    exported = ("mean", "stddev", "novelty")

    def variances(self, outputs: int) -> int:
        return outputs

    def check_width(self, width: int, outputs: int, advice: str = "") -> None:
        advice = f", as in SparseGPHead({width})." + (width < outputs) * (
            " If the outputs are quantiles, or a mean and a variance, name the median's or "
            "the mean's column, as in attach(network, columns=0)."
        )
        advice += (width == 1) * ' For class numbers and logits, pass likelihood="categorical".'
        super().check_width(width, outputs, advice)

    def check_targets(self, setup: Setup, target: tf.Tensor) -> None:
        values = np.asarray(target)
        low, high = outer_bounds(np.array(setup.bounds), tf.float64).astype(values.dtype)
        outside = values[(values < low) | (values > high)]
        if len(outside):
            raise ValueError(
                f"Some targets, such as {outside[0]!s}, lie outside the head's `bounds`. "
                "Correct them, or widen the bounds, which are in the units of the network's output."
            )

    def regressed(self, rows: Rows) -> Rows:
        return rows

    def fit_process(
        self, problem: Problem, features: Features, statistics: Sums, smoothed: Any
    ) -> GaussianProcess:
        return fit_regression(
            problem, features, statistics, smoothed and smoothed.left_out(self.counts)
        )

    def smoothing(self, problem: Problem, features: Features, agree: Agree) -> Smoothing | None:
        enough = problem.independent_rows >= problem.recipe.predictive.least_rows
        if not problem.setup.layout.full or not enough:
            return None
        return CentreSmoothing(problem, features, self.counts, agree)

    def fit_predictive(self, problem: Problem, blocks: Blocks) -> dict[str, Any]:
        if blocks["smoothed"] is None:
            return {"predictive": None, "gram": None}
        return fit_location_scale(problem, blocks)

    def answers(
        self, setup: Setup, blocks: Blocks, rows: Query | Rows, gp: Moments | None = None
    ) -> Answers:
        block = blocks["predictive"] if setup.layout.full else None
        return Answers(setup, blocks["process"], block, rows, gp)

    def predictive(self, **parameters: tf.Tensor) -> Any:
        return Warped(**parameters)

    def probs(self, logits: tf.Tensor) -> tf.Tensor:
        raise ValueError(
            f"probs() is for classifiers, and this head's likelihood is {self.name!r}. Compile "
            "with a cross-entropy loss or pass `likelihood` to the head, and then calibrate."
        )

    def region(self, dist: Any, level: float, groups: Any) -> dict[str, tf.Tensor]:
        return dict(zip(("lower", "upper"), dist.interval(level, groups=groups), strict=True))

    def best_answer(self, predictive: Any, widely: bool) -> dict[str, tf.Tensor]:
        return {"predictive_mean": predictive.mean() if widely else predictive._mean_in_own_dtype()}

    def held_out(self, outputs: int) -> type[HeldOut]:
        return HeldOutTargets

    def judge(
        self,
        setup: Setup,
        dist: Any,
        target: np.ndarray,
        row: np.ndarray,
        level: float,
        groups: Any,
    ) -> Judgement:
        predictive, target = dist.predictive(), np.where(np.isfinite(target), target, 0)
        low, high = map(np.asarray, dist.interval(level, groups=groups))
        least, most = dist._table("bounds")
        unlimited = np.mean((low <= least) & (most <= high), 1)
        covered, score = (low <= target) & (target <= high), crps(predictive, target, EVEN_IN_Z)
        # The mid-rank is `(P(Y < y) + P(Y ≤ y)) / 2`.
        rank = np.mean(special.ndtr(np.asarray(predictive._scores(target), float)), 0)
        return Judgement(
            np.ones(len(target)), score.mean(1), np.mean(high - low, 1), unlimited, covered, rank
        )

    def promises(self, dist: Any, target: np.ndarray, groups: Any) -> tuple[Any, np.ndarray]:
        levels = np.arange(1, 10) / 10
        ends = (map(np.asarray, dist.interval(level, groups=groups)) for level in levels)
        inside = [np.mean((low <= target) & (target <= high), 1) for low, high in ends]
        return np.tile(levels, (len(target), 1)), np.stack(inside, 1)

    def _hints(self, problem: Problem, blocks: Blocks) -> tuple[str, ...]:
        rows = problem.training_rows.last(problem.recipe.advice.negative_rows)
        lows = self.bounds(problem.setup)[0]
        known = [each.target for each in (problem.training_rows, problem.validation_rows) if each]
        suspects = np.all(np.concatenate(known) >= 0, 0) & (lows < 0)
        if not problem.training.seen or not suspects.any() or problem.setup.layout.offsets:
            return ()
        low = self.answers(problem.setup, blocks, rows).predictive._at_score(-Z95).numpy()
        share = np.mean(low[:, suspects] < 0, 0).max()
        return bool(share > problem.recipe.advice.negative_share) * (
            f"No target is negative, but {share:.0%} of the 95% intervals reach below 0. If "
            "targets cannot be negative, pass bounds=(0, None) to the head, or "
            'likelihood="poisson" for counts, and use interval() or predictive().',
        )

    def _validation_figures(self, problem: Problem, blocks: Blocks, rows: Rows) -> dict[str, float]:
        unseen = {**blocks, "predictive": blocks.get("unseen", blocks["predictive"])}

        def figures(rows: Rows) -> dict[str, float]:
            found = self.answers(problem.setup, unseen, rows)
            return validation_figures(rows, found.normal.variance, scores(found.predictive, rows))

        return with_wild_coverage(figures, rows, problem.wild.validation)

    def diagnose(self, problem: Problem, blocks: Blocks, rows: Rows, moments: Moments) -> Findings:
        errors = tf.square((rows.target - rows.mean) / blocks["process"].features.target_scale)
        figures = {
            "noise_sd": tf.sqrt(tf.reduce_mean(moments.noise, 0)).numpy().tolist(),
            "misfit": float(tf.reduce_max(weighted_mean(errors, rows.weight))),
            "unchecked_parameters": problem.network.unchecked_parameters,
        }
        if problem.training.seen:
            figures |= mismatch_figures(problem.recipe.advice, rows)
            figures |= resolution_figures(problem.recipe.advice, problem.training.rows)
        if problem.validation_rows is not None:
            figures |= self._validation_figures(problem, blocks, problem.validation_rows)
        figures |= blocks.get("figures", {})
        return Findings(figures, hints=self._hints(problem, blocks))
