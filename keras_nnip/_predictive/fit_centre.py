"""Fits a `LocationScale`: to leave-one-out errors of the training rows, then to validation rows."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import PredictiveRecipe
from keras_nnip._core.rows import Rows
from keras_nnip._gp.kernels import KernelFamily
from keras_nnip._gp.process import GaussianProcess
from keras_nnip._predictive.fit_scale import Targets, fit_scale, knots_for, rows_to_fit
from keras_nnip._predictive.johnson_su import count_to_root
from keras_nnip._predictive.regression import LocationScale, Terms, normal_parameters
from keras_nnip._predictive.smoother import RidgeSolver, absorb, choose_smoother

_LEAST_ERROR = 1e-6


def _mean(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.average(values, 0, weight[:, 0])


def prior_network_weight(
    recipe: PredictiveRecipe, own: np.ndarray, network: np.ndarray, parameters_per_row: float
) -> np.ndarray:
    """β from the training errors of `μ_y` (`own`) and of `f + μ_r` (`network`).

    The more parameters a network has for each row, the less its small training error counts.
    """
    guess = recipe.network_doubt * np.maximum(
        network, own * (network / own) ** (1 / (1 + parameters_per_row))
    )
    return 1 / (1 + (guess / own) ** 4)


def _stacked(
    recipe: PredictiveRecipe, columns: np.ndarray, errors: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Huber's regression of `errors` `[N, K]` on `columns` `[N, K, P]`, drawn towards 0."""
    found, prior = np.zeros(columns.shape[1:]), recipe.centre_prior * np.eye(columns.shape[2])
    for _ in range(recipe.stacking_steps):
        sizes = np.abs(errors - np.sum(columns * found, 2))
        usual = _mean(sizes, weight) + _LEAST_ERROR
        pull = columns * (weight / (usual * np.maximum(sizes, usual)))[..., None]
        curvature = np.einsum("nkp,nkq->kpq", pull, columns) + prior
        found = np.linalg.solve(curvature, np.einsum("nkp,nk->kp", pull, errors)[..., None])[..., 0]
    return found


class CentreFit(NamedTuple):
    """What stays the same through the fit."""

    process: GaussianProcess
    family: KernelFamily
    counts: bool
    bounds: np.ndarray  # [2, K]

    def _latent(self, values: tf.Tensor) -> tf.Tensor:
        return count_to_root(tf.nn.relu(values)) if self.counts else values

    def _embedded(self, rows: Rows) -> np.ndarray:
        return self.process.features.embed(rows.inputs).numpy()

    def _terms(self, block: LocationScale, rows: Rows, embedded: np.ndarray) -> Terms:
        mean = self._latent(rows.mean)
        return Terms(*map(np.array, cast(block, tf.float64).terms(embedded, mean)))

    def _covariates(self, block: LocationScale, terms: Terms, rows: Rows) -> np.ndarray:
        moments = self.process.moments(self.family, rows)
        return block.covariates(
            terms, normal_parameters(rows, moments, self.counts)[1], moments
        ).numpy()

    def _targets(self, block: LocationScale, rows: Rows) -> Targets:
        y, half = rows.target, 0.5 * self.counts
        low, middle, high = (
            block.standardise(self._latent(y + step)).numpy() for step in (-half, 0, half)
        )
        width = np.mean(high - middle, 0)
        # The targets were float32, perhaps, and the bounds are not.
        y, (least, most) = y.numpy().astype("f"), self.bounds.astype("f")
        low, high = np.where(y <= least, -np.inf, low), np.where(y >= most, np.inf, high)
        return Targets(low, middle, high, rows.relative_weight(), width)

    def fit(
        self,
        recipe: PredictiveRecipe,
        rows: Rows,
        validation: Rows | None,
        capacity: int,
        parameters_per_row: float | None,
    ) -> LocationScale:
        """`parameters_per_row` is None if the network sees inputs that the smoother does not."""
        features, weight, embedded = (
            self.process.features,
            rows.relative_weight(),
            self._embedded(rows),
        )
        y, f = (self._latent(v).numpy() for v in (rows.target, rows.mean))
        target_mean, target_sd = features.target_centre.numpy(), features.target_scale.numpy()
        if self.counts:
            target_mean = _mean(y, weight)
            target_sd = np.sqrt(_mean((y - target_mean) ** 2, weight) + 1 / rows.size)
        y, f = (y - target_mean) / target_sd, (f - target_mean) / target_sd
        assert features.metric is not None
        smoother = choose_smoother(recipe.smoother, features.metric, embedded, y, weight, capacity)
        solver = RidgeSolver(recipe.smoother, smoother, embedded, weight)
        # By the absolute error, rare counts would be best foretold by interpolating their zeros.
        own, residual = (solver.fit(each, power=1 + self.counts) for each in (y, y - f))
        errors = np.abs(y - own.left_out)
        usual = _mean(errors, weight) + _LEAST_ERROR
        logs = np.log(errors + usual / 10)
        local = solver.fit(logs - _mean(logs, weight), power=2)
        network_weight = np.ones_like(usual)
        if parameters_per_row is not None:
            network_weight = prior_network_weight(
                recipe, usual, _mean(np.abs(y - f - residual.left_out), weight), parameters_per_row
            )
        apart = residual.weights - own.weights
        block = LocationScale(
            smoother=smoother,
            target_mean=target_mean,
            target_sd=target_sd,
            usual_error=usual,
            network_weight=network_weight,
            weights=np.c_[
                own.weights + network_weight * apart, apart, local.weights, np.zeros(capacity)
            ],
            scale_model=None,  # type: ignore[arg-type]  # It is fitted to the other fields.
            far=np.array(recipe.far_factors),
            gram=np.pad(solver.gram, (0, capacity - len(solver.gram))),
            ridge=own.ridge,
        )
        optimism = (recipe.scale.optimism_rows + embedded.shape[1]) / rows.size
        most_rows = rows_to_fit(recipe.scale, len(target_sd))
        count = min(most_rows, recipe.scale.most_training_rows)
        rows = rows.last(count)
        means = f, own.left_out, f + residual.left_out - own.left_out, local.left_out
        terms = Terms._make([*(mean[-count:] for mean in means), None, None])
        knots = knots_for(recipe.scale, terms.centre + network_weight * terms.disagreement)
        # The Normal's sd and the disagreement depend on a training row's own target. Among rare
        # counts its neighbours' errors do too.
        covariates = self._covariates(block, terms, rows)
        covariates[..., [0, 2, 3] if self.counts else [0, 2]] = 0
        targets = self._targets(block, rows)
        # Small counts vary by little, but their `W` may fill their intervals.
        usual = usual + targets.width
        fitted = fit_scale(recipe.scale, terms.centre, covariates, targets, knots, usual, optimism)
        if validation is not None:
            rows = validation.part(0, most_rows)
            targets, optimism = (
                self._targets(block, rows),
                recipe.scale.validation_optimism_rows / rows.size,
            )
            block, terms = self._restacked(recipe, block, rows, targets, residual.weights)
            covariates = self._covariates(block, terms, rows)
            fitted = fit_scale(
                recipe.scale, terms.centre, covariates, targets, knots, usual, optimism, fitted
            )
        return cast(block._replace(scale_model=fitted.scale_model), tf.float64)

    def _restacked(
        self,
        recipe: PredictiveRecipe,
        block: LocationScale,
        rows: Rows,
        targets: Targets,
        residuals: np.ndarray,
    ) -> tuple[LocationScale, Terms]:
        """With the β and `b` that suit the validation rows, given the weights of `μ_r`."""
        embedded = self._embedded(rows)
        terms = self._terms(block, rows, embedded)
        residual, _ = cast(block.smoother, tf.float64)(embedded, residuals)
        columns = np.stack([terms.disagreement, residual], 2)
        found = _stacked(recipe, columns, targets.middle - terms.centre, targets.weight)
        centre, apart, local = np.split(block.weights, [len(found), 2 * len(found)], 1)
        weights = np.c_[centre + found[:, 0] * apart + found[:, 1] * residuals, apart, local]
        terms = terms._replace(centre=terms.centre + np.sum(columns * found, 2))
        return block._replace(
            network_weight=block.network_weight + found[:, 0], weights=weights
        ), terms

    def with_rows(self, block: LocationScale, rows: Rows, weight: np.ndarray) -> LocationScale:
        """With a centre that has also seen these rows. The scale and the shape stay."""
        embedded = self._embedded(rows)
        terms, smoother = self._terms(block, rows, embedded), block.smoother.extended(embedded)
        # Far rows also settle the two means' disagreement there, and mark the place as known.
        far, ridge = terms.distance > 0, block.ridge.numpy()
        errors = block.standardise(self._latent(rows.target)).numpy() - terms.centre
        errors = np.c_[errors, -terms.disagreement * far, 0 * errors, (1 - terms.revisited) * far]
        ridges = np.r_[np.tile(ridge, 3), ridge.max()]
        gram, step = absorb(smoother, block.gram, ridges, embedded, errors, weight)
        weights = block.weights + step
        return cast(block._replace(smoother=smoother, weights=weights, gram=gram), tf.float64)
