"""The smoother of a classifier: a regression on the one-hot labels, and a GP classifier.

The regression needs only sums, so it takes in all the rows. The classifier has the labels' own
likelihood, which follows sharp boundaries better, and is fitted to the sample.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize

from keras_nnip._classes.logits import ClassMeans, log_ratio
from keras_nnip._classes.mix import Mix, varied
from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows, average, one_hot
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features
from keras_nnip._gp.sparse import Sums
from keras_nnip._likelihoods.classifier import Classifier
from keras_nnip._predictive.smoothing import Agree, RidgeSearch, Smoothing

# Under a smaller ridge, the weights grow until float32 cannot hold their sums.
_LEAST_RIDGE = 3e-3


class Laplace(NamedTuple):
    """A GP classifier's posterior, taken as diagonal along the axes of the Gram matrix."""

    squares: np.ndarray  # [N, F], of the sample's features along those axes
    weight: np.ndarray  # [N, 1], or one for each label
    ridge: float

    def precisions(self, probs: np.ndarray) -> np.ndarray:
        """The posterior's precisions `[F, K]`, if the sample's rows have these probabilities."""
        return self.squares.T @ (self.weight * probs * (1 - probs)) + self.ridge

    def variances(self, probs: np.ndarray) -> np.ndarray:
        """The posterior variances `[N, K]` of the rows' logits."""
        return self.squares @ (1 / self.precisions(probs))


class Smoothed(NamedTuple):
    means: ClassMeans
    left_out: list[np.ndarray]  # what they would give at each training row, had they not seen it
    posterior: Laplace


class ClassSmoothing(Smoothing[Smoothed]):
    def __init__(
        self, problem: Problem, likelihood: Classifier, features: Features, agree: Agree
    ) -> None:
        self._likelihood, self._rates = likelihood, Mix.of(problem.training).rates
        self._known = average(problem.training_rows.presence, problem.training_rows.weight)
        self._labels = self.targets(problem.training_rows, None).numpy()
        super().__init__(problem, features, self._labels, 0, agree)

    @staticmethod
    def applies(problem: Problem) -> bool:
        return (
            problem.setup.entries["predictive"].means is not None
            and varied(problem.training.rows)
            and problem.independent_rows >= RECIPE.rows.least
        )

    def targets(self, rows: Rows, design: tf.Tensor | None) -> tf.Tensor:
        """The one-hot labels less their rates. Known labels are scaled up for the missing ones."""
        centred = one_hot(rows.target, len(self._rates)) - self._rates
        return tf.where(tf.math.is_nan(centred), tf.zeros_like(centred), centred / self._known)

    def _classifier(self, search: RidgeSearch, posterior: Laplace) -> tuple[tf.Tensor, np.ndarray]:
        """The weights of `g` at the posterior's mode, and `g` at the rows, each left out."""
        likelihood, shift = self._likelihood, self.problem.training_rows.shift
        design, labels = np.asarray(search.rotated), self._labels * self._known + self._rates
        prior = likelihood.link(self._rates) + (0 if shift is None else shift - np.mean(shift, 0))
        # In these units the problem is well conditioned.
        unit = posterior.precisions(self._rates + 0 * labels) ** -0.5

        def cost(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            coefficients = unit * scaled.reshape(unit.shape)
            logits = np.asarray(prior) + design @ coefficients
            loss, pull = likelihood.loss_and_gradient(logits, labels, posterior.weight)
            gradient = design.T @ pull + posterior.ridge * coefficients
            return loss + posterior.ridge * np.sum(coefficients**2) / 2, (unit * gradient).ravel()

        options = {"maxfun": RECIPE.common.search_steps, "ftol": 1e-5}
        mode = optimize.minimize(
            cost, np.zeros(unit.size), jac=True, method="L-BFGS-B", options=options
        )
        coefficients = unit * mode.x.reshape(unit.shape)
        probs = np.asarray(likelihood.probs(prior + (latent := design @ coefficients)))
        # One Newton step takes a row out.
        reach = posterior.weight * posterior.variances(probs)
        latent -= reach * (labels - probs) / np.maximum(1 - reach * probs * (1 - probs), 0.05)
        return search.basis.weights(search.solver.spectrum[1] @ coefficients), latent

    def fit(self, sums: list[Sums] | None) -> Smoothed:
        search, cross = self.search(sums[0] if sums else None)
        share = search.fit(self._labels, cross, power=2, shared=True)
        ridge = RECIPE.classes.curvature * share.ridge[0] / np.mean(1 / self._known)
        weight = search.weight * self.problem.training_rows.presence
        posterior = Laplace(np.square(search.rotated), weight, max(ridge, _LEAST_RIDGE))
        weights, latent = None, np.zeros_like(self._labels)
        if self.problem.setup.entries["predictive"].means.latent is not None:
            weights, latent = self._classifier(search, posterior)
        means = cast(
            ClassMeans(search.basis.smoother, share.weights, self._rates, weights), tf.float64
        )
        log = log_ratio(share.without_input, means.rates, self._likelihood.exclusive)
        return Smoothed(means, [share.without_input, log.numpy(), latent], posterior)
