"""Class labels."""

import numpy as np

from keras_nnip._classes.fit import fit_logits, fit_process
from keras_nnip._classes.smoothing import ClassSmoothing
from keras_nnip._conformal.estimates import Estimates
from keras_nnip._core.layout import Blocks
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Query, Rows
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Features, GaussianProcess, Moments
from keras_nnip._likelihoods.classifier import Classifier
from keras_nnip._predictive.smoothing import Agree, Smoothing
from keras_nnip._tasks.protocol import Answered, Findings, Task


class Classification(Task):
    default_points = 512
    copies_held = 10

    def __init__(self, likelihood: Classifier) -> None:
        self._likelihood = likelihood

    def variances(self, outputs: int) -> int:
        """All the logits share one variance."""
        return 1

    def refusal(self, noise: str | float, bounds: object) -> str | None:
        if not isinstance(noise, str):
            return 'A classifier has no noise sd. Leave `noise` at "auto".'
        return "A classifier's targets have no bounds. Leave out `bounds`." if bounds else None

    def fit_process(self, problem: Problem, features: Features, blocks: Blocks) -> GaussianProcess:
        return fit_process(problem, features, blocks["statistics"])

    def smoothing(self, problem: Problem, features: Features, agree: Agree) -> Smoothing | None:
        if not ClassSmoothing.applies(problem):
            return None
        return ClassSmoothing(problem, self._likelihood, features, agree)

    def fit_predictive(self, problem: Problem, blocks: Blocks) -> Blocks:
        fitted = fit_logits(problem, self._likelihood, blocks["process"], blocks["smoothed"])
        found = {"predictive": fitted.block, "warnings": fitted.warnings, "hints": fitted.hints}
        if fitted.rates is None:
            return found | {"estimates": None}
        return found | {"estimates": Estimates.of(self._likelihood, fitted.rates, fitted.judged)}

    def answers(
        self, setup: Setup, blocks: Blocks, rows: Query | Rows, gp: Moments | None = None
    ) -> Answered:
        process = blocks["process"]
        gp = gp or process.moments(setup.family, rows)
        logits, normal = blocks["predictive"](process.features, rows, gp, self._likelihood)
        return Answered({"logits": logits}, normal)

    def _memorised_warnings(self, problem: Problem) -> tuple[str, ...]:
        """Rows left out of novelty's centres are still rows that the network was trained on."""
        validation, enough = problem.validation_rows, RECIPE.rows.enough
        could_memorise = problem.network.unchecked_parameters > problem.training.distinct > 0
        if (validation and validation.size >= enough) or not could_memorise:
            return ()
        probs = np.asarray(self._likelihood.probs(problem.training_rows.mean[: RECIPE.rows.judged]))
        sure = probs.max(1) if self._likelihood.exclusive else np.maximum(probs, 1 - probs)
        if sure.mean() < RECIPE.shares.ordinary:
            return ()
        return (
            "usual_novelty and p_value may flag too many ordinary rows: the network is so sure of "
            "its training rows that it may have memorised them, and new rows then look novel. Pass "
            f"at least {enough} other rows as validation_data.",
        )

    def diagnose(self, problem: Problem, blocks: Blocks, rows: Rows, moments: Moments) -> Findings:
        warnings = *blocks.get("warnings", ()), *self._memorised_warnings(problem)
        hints = tuple(blocks.get("hints", ()))
        if (validation := problem.validation_rows) is None:
            return Findings({}, warnings, hints)
        logits = self.answers(problem.setup, blocks, validation).parameters["logits"]
        nll, baseline = (
            validation.average(self._likelihood.negative_log_likelihood(each, validation.target))
            for each in (logits, validation.mean)
        )
        return Findings(
            {"nll": nll, "predictive_nll": nll, "baseline_nll": baseline}, warnings, hints
        )
