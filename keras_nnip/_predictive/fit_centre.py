"""Fits a `LocationScale`: to leave-one-out errors of the training rows, then to validation rows."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import MAX_AXES
from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import PredictiveRecipe
from keras_nnip._core.rows import Rows
from keras_nnip._gp.kernels import KernelFamily
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import GaussianProcess
from keras_nnip._predictive.fit_scale import Targets, fit_scale, knots_for, rows_to_fit
from keras_nnip._predictive.johnson_su import count_to_root
from keras_nnip._predictive.regression import LocationScale, Terms, normal_parameters
from keras_nnip._predictive.smoother import RidgeSolver, absorb

_LEAST_ERROR = 1e-6


def _mean(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.average(values, 0, weight[:, 0])


def _network_weight(problem: Problem, own: np.ndarray, network: np.ndarray) -> np.ndarray:
    """β from the training errors of `μ_y` (`own`) and of `f + μ_r` (`network`).

    The more parameters a network has for each row, the less its small training error counts.
    """
    layout, size = problem.setup.layout, problem.training_rows.size
    if not problem.network.raw_inputs or layout.coordinates > MAX_AXES or layout.ids:
        return np.ones_like(own)  # The network sees inputs that the smoother does not.
    discounted = own * (network / own) ** (1 / (1 + problem.network.parameters / size))
    recipe = problem.recipe.predictive
    guess = recipe.network_doubt * np.maximum(network, discounted)
    return 1 / (1 + (guess / own) ** recipe.weight_sharpness)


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
    """Fits and updates the block, for one GP and one kind of target."""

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
        _, sd = normal_parameters(rows, moments, self.counts)
        return block.covariates(terms, sd, moments).numpy()

    def _targets(self, block: LocationScale, rows: Rows) -> Targets:
        y, half = rows.target, 0.5 * self.counts
        low, middle, high = (
            block.standardise(self._latent(y + step)).numpy() for step in (-half, 0, half)
        )
        width = np.mean(high - middle, 0)
        # A float32 target on a bound equals that bound only once both are float32.
        y, (least, most) = y.numpy().astype("f"), self.bounds.astype("f")
        low, high = np.where(y <= least, -np.inf, low), np.where(y >= most, np.inf, high)
        return Targets(low, middle, high, rows.relative_weight(), width)

    def _fit_centre(self, problem: Problem) -> tuple[LocationScale, Terms, np.ndarray]:
        """The block but for its scale, the rows' leave-one-out terms, and the weights of `μ_r`."""
        recipe, rows = problem.recipe.predictive, problem.training_rows
        features, weight = self.process.features, rows.relative_weight()
        y, f = (self._latent(v).numpy() for v in (rows.target, rows.mean))
        target_mean, target_sd = features.target_centre.numpy(), features.target_scale.numpy()
        if self.counts:
            target_mean = _mean(y, weight)
            target_sd = np.sqrt(_mean((y - target_mean) ** 2, weight) + 1 / rows.size)
        y, f = (y - target_mean) / target_sd, (f - target_mean) / target_sd
        solver = RidgeSolver(problem, features, y)
        smoother, capacity = solver.smoother, len(solver.smoother.vacant)
        # By the absolute error, rare counts would be best foretold by interpolating their zeros.
        own, residual = (solver.fit(each, power=1 + self.counts) for each in (y, y - f))
        errors = np.abs(y - own.left_out)
        usual = _mean(errors, weight) + _LEAST_ERROR
        logs = np.log(errors + recipe.error_floor * usual)
        local = solver.fit(logs - _mean(logs, weight), power=2)
        beta = _network_weight(problem, usual, _mean(np.abs(y - f - residual.left_out), weight))
        apart = residual.weights - own.weights
        block = LocationScale(
            smoother=smoother,
            target_mean=target_mean,
            target_sd=target_sd,
            usual_error=usual,
            network_weight=beta,
            weights=np.c_[own.weights + beta * apart, apart, local.weights, np.zeros(capacity)],
            scale_model=None,  # type: ignore[arg-type]  # It is fitted to the other fields.
            far=np.array(recipe.far_factors),
            gram=np.pad(solver.gram, (0, capacity - len(solver.gram))),
            ridge=own.ridge,
        )
        left_out = own.left_out, f + residual.left_out - own.left_out, local.left_out
        return block, Terms(f, *left_out, distance=None, revisited=None), residual.weights

    def fit(self, problem: Problem) -> LocationScale:
        recipe, layout = problem.recipe.predictive.scale, problem.setup.layout
        block, terms, residual = self._fit_centre(problem)
        most_rows = rows_to_fit(recipe, layout.outputs)
        rows = problem.training_rows.last(min(most_rows, recipe.most_training_rows))
        terms = Terms._make(term if term is None else term[-rows.size :] for term in terms)
        knots = knots_for(recipe, terms.centre + block.network_weight * terms.disagreement)
        # The Normal's sd and the disagreement depend on a training row's own target, so they are
        # left out here. Among rare counts, its neighbours' errors do too.
        covariates, targets = self._covariates(block, terms, rows), self._targets(block, rows)
        covariates[..., [0, 2, 3] if self.counts else [0, 2]] = 0
        # Small counts vary by little, but their `W` may lie anywhere in their intervals.
        usual = block.usual_error + targets.width
        optimism = (recipe.optimism_rows + layout.coordinates) / problem.training_rows.size
        fitted = fit_scale(recipe, terms.centre, covariates, targets, knots, usual, optimism)
        if problem.validation_rows is not None:
            rows = problem.validation_rows.part(0, most_rows)
            targets = self._targets(block, rows)
            optimism = recipe.validation_optimism_rows / rows.size
            block, terms = self._restacked(problem, block, rows, targets, residual)
            covariates = self._covariates(block, terms, rows)
            fitted = fit_scale(
                recipe, terms.centre, covariates, targets, knots, usual, optimism, fitted
            )
        return cast(block._replace(scale_model=fitted.scale_model), tf.float64)

    def _restacked(
        self, problem: Problem, block: LocationScale, rows: Rows, targets: Targets, residuals: Any
    ) -> tuple[LocationScale, Terms]:
        """With the β and `b` that suit the validation rows, given the weights of `μ_r`."""
        embedded = self._embedded(rows)
        terms = self._terms(block, rows, embedded)
        residual, _ = cast(block.smoother, tf.float64)(embedded, residuals)
        columns = np.stack([terms.disagreement, residual], 2)
        errors = targets.middle - terms.centre
        found = _stacked(problem.recipe.predictive, columns, errors, targets.weight)
        centre, apart, local = np.split(block.weights, [len(found), 2 * len(found)], 1)
        weights = np.c_[centre + found[:, 0] * apart + found[:, 1] * residuals, apart, local]
        terms = terms._replace(centre=terms.centre + np.sum(columns * found, 2))
        beta = block.network_weight + found[:, 0]
        return block._replace(network_weight=beta, weights=weights), terms

    def with_rows(self, block: LocationScale, rows: Rows, weight: np.ndarray) -> LocationScale:
        """With a centre that has also seen these rows. The scale and the shape stay."""
        embedded = self._embedded(rows)
        terms, smoother = self._terms(block, rows, embedded), block.smoother.extended(embedded)
        # At far rows, the two means' disagreement is fitted to 0, and `revisited` to 1.
        far, ridge = terms.distance > 0, block.ridge.numpy()
        errors = block.standardise(self._latent(rows.target)).numpy() - terms.centre
        errors = np.c_[errors, -terms.disagreement * far, 0 * errors, (1 - terms.revisited) * far]
        ridges = np.r_[np.tile(ridge, 3), ridge.max()]
        gram, step = absorb(smoother, block.gram, ridges, embedded, errors, weight)
        weights = block.weights + step
        return cast(block._replace(smoother=smoother, weights=weights, gram=gram), tf.float64)
