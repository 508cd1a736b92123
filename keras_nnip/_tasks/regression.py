"""Real targets and counts."""

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import Blocks
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Query, Rows, weighted_mean
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Features, GaussianProcess, Moments
from keras_nnip._gp.scaling import fit_regression
from keras_nnip._predictive.answers import Answers
from keras_nnip._predictive.fit_centre import CentreSmoothing
from keras_nnip._predictive.fit_regression import fit_location_scale
from keras_nnip._predictive.scoring import (
    Z95,
    mismatch_figures,
    resolution_figures,
    validation_figures,
    with_wild_coverage,
)
from keras_nnip._predictive.smoothing import Agree, Smoothing
from keras_nnip._tasks.protocol import Findings, Task


def _range_hints(problem: Problem) -> tuple[str, ...]:
    if problem.is_censored and problem.validation:
        return (
            "In the validation figures, a censored target counts as the model's own guess above "
            "its value. They cannot show how good those guesses are.",
        )
    known, least = 1.0 - problem.training_rows.missing, RECIPE.rows.fair
    return bool(not known.all() and known.shape[1] > 1 and np.min(known.T @ known) < least) * (
        f"Some outputs are known together in fewer than {least} rows, too few to show how their "
        "errors go together. So total() and multivariate() may be too narrow.",
    )


class Regression(Task):
    default_points = 64
    copies_held = 56

    def variances(self, outputs: int) -> int:
        return outputs

    def fit_process(self, problem: Problem, features: Features, blocks: Blocks) -> GaussianProcess:
        centre = blocks["smoothed"]
        left_out = centre and centre.left_out(problem.setup.likelihood.counts)
        return fit_regression(problem, features, blocks["statistics"], left_out)

    def smoothing(self, problem: Problem, features: Features, agree: Agree) -> Smoothing | None:
        enough = problem.independent_rows >= RECIPE.rows.least
        if not problem.setup.layout.full or not enough:
            return None
        return CentreSmoothing(problem, features, problem.setup.likelihood.counts, agree)

    def fit_predictive(self, problem: Problem, blocks: Blocks) -> Blocks:
        if blocks["smoothed"] is None:
            return {"predictive": None, "gram": None}
        return fit_location_scale(problem, blocks)

    def answers(
        self, setup: Setup, blocks: Blocks, rows: Query | Rows, gp: Moments | None = None
    ) -> Answers:
        block = blocks["predictive"] if setup.layout.full else None
        return Answers(setup, blocks["process"], block, rows, gp)

    def _hints(self, problem: Problem, blocks: Blocks) -> tuple[str, ...]:
        rows = problem.training_rows.last(RECIPE.rows.costly)
        lows = problem.setup.support[0]
        samples = filter(None, (problem.training_rows, problem.validation_rows))
        known = [each.closest(0) for each in samples]
        suspects = np.all(np.concatenate(known) >= 0, 0) & (lows < 0)
        if not problem.training.seen or not suspects.any() or problem.setup.layout.offsets:
            return ()
        low = self.answers(problem.setup, blocks, rows).predictive._at_score(-Z95).numpy()
        share = np.mean(low[:, suspects] < 0, 0).max()
        return bool(share > RECIPE.shares.minor) * (
            f"No target is negative, but {share:.0%} of the 95% intervals reach below 0. If "
            "targets cannot be negative, pass bounds=(0, None) to the head, or "
            'likelihood="poisson" for counts, and use interval() or predictive().',
        )

    def _validation_figures(
        self, problem: Problem, blocks: Blocks, rows: Rows
    ) -> dict[str, object]:
        unseen = {**blocks, "predictive": blocks.get("unseen", blocks["predictive"])}

        def figures(rows: Rows) -> dict[str, object]:
            found = self.answers(problem.setup, unseen, rows)
            return validation_figures(rows, found.normal.variance, found.predictive)

        return with_wild_coverage(figures, rows, problem.wild.validation)

    def diagnose(self, problem: Problem, blocks: Blocks, rows: Rows, moments: Moments) -> Findings:
        errors = tf.square((rows.target - rows.mean) / blocks["process"].features.target_scale)
        figures: dict[str, object] = {
            "noise_sd": tf.sqrt(tf.reduce_mean(moments.noise, 0)).numpy().tolist(),
            "misfit": float(tf.reduce_max(weighted_mean(errors, rows.target_weight))),
            "unchecked_parameters": problem.network.unchecked_parameters,
        }
        if problem.training.seen:
            figures |= {} if problem.is_censored else mismatch_figures(rows)
            figures |= resolution_figures(problem.training.rows)
        if problem.validation_rows is not None:
            figures |= self._validation_figures(problem, blocks, problem.validation_rows)
            figures["fewest_validation_targets"] = int(
                np.sum(~problem.validation_rows.missing, 0).min()
            )
        figures |= blocks.get("figures", {})
        return Findings(figures, hints=self._hints(problem, blocks) + _range_hints(problem))
