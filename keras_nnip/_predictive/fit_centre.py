"""Fits the centre of a `LocationScale`: to all the training rows, then to validation rows."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import MAX_AXES
from keras_nnip._core.linalg import cast, with_columns
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows, average
from keras_nnip._core.types import Array
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features
from keras_nnip._gp.sparse import Sums
from keras_nnip._likelihoods.johnson_su import root_to_count
from keras_nnip._predictive.location_scale import LocationScale, Terms, latent
from keras_nnip._predictive.smoother import Smoother, ramp_count
from keras_nnip._predictive.smoothing import Agree, Means, RidgeSearch, Smoothing

_LEAST_ERROR = 1e-6

Searches = list[tuple[RidgeSearch, tf.Tensor | None]]  # each with its `cross`


def _network_weight(problem: Problem, own: np.ndarray, network: np.ndarray) -> np.ndarray:
    """A first β, from the training errors of `μ_y` (`own`) and of `f + μ_r` (`network`).

    The network has seen those rows. So the more parameters it has for each, the further its error
    is drawn towards the smoother's.
    """
    layout = problem.setup.layout
    size = problem.independent_rows * problem.training_rows.presence.mean(0)
    if not problem.network.raw_inputs or layout.coordinates > MAX_AXES or layout.ids:
        return np.ones_like(own)  # The network sees inputs that the smoother does not.
    discounted = own * (network / own) ** (1 / (1 + problem.network.parameters / size))
    guess = RECIPE.common.small_margin * np.maximum(network, discounted)
    return 1 / (1 + (guess / own) ** RECIPE.smoother.weight_sharpness)


def _huber_regression(columns: np.ndarray, errors: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The slopes of `errors` `[N, K]` on `columns` `[N, K, P]`. Made-up rows draw them to 0."""
    found, prior = np.zeros(columns.shape[1:]), RECIPE.rows.least * np.eye(columns.shape[2])
    for _ in range(RECIPE.common.reweighting_steps):
        sizes = np.abs(errors - np.sum(columns * found, 2))
        usual = average(sizes, weight) + _LEAST_ERROR
        pull = columns * (weight / (usual * np.maximum(sizes, usual)))[..., None]
        curvature = np.einsum("nkp,nkq->kpq", pull, columns) + prior
        found = np.linalg.solve(curvature, np.einsum("nkp,nk->kp", pull, errors)[..., None])[..., 0]
    return found


class Centre(NamedTuple):
    """The centre as the training rows give it, with what the scale's fit needs of that."""

    block: LocationScale  # with no scale yet
    gram: tf.Tensor  # [F, F]
    residual_weights: np.ndarray  # [F, K], of μ_r
    # The sample's rows, each left out. Their centre is μ_y, since the network has seen them all.
    without_row: Terms
    without_input: Terms
    means: Means  # μ_y
    seldom_known: list[tuple[np.ndarray, RidgeSearch]]  # such outputs, and the search of their rows

    def left_out(self, counts: bool) -> np.ndarray:
        """`μ_y` without each row's input, in the target's own units."""
        mean = self.block.target_mean + self.block.target_sd * self.without_input.centre
        return root_to_count(mean) if counts else mean


class CentreSmoothing(Smoothing[Centre]):
    """Fits three means: `μ_y` of the targets, `μ_r` of the residuals, and `μ_y`'s log error."""

    def __init__(
        self,
        problem: Problem,
        features: Features,
        counts: bool,
        agree: Agree,
        smoother: Smoother | None = None,
    ) -> None:
        rows, self.counts = problem.training_rows, counts
        self.target_mean = features.target_centre.numpy()
        self.target_sd = features.target_scale.numpy()
        if counts:
            y, weight = latent(rows.target, counts).numpy(), rows.relative_weight()
            self.target_mean = average(y, weight)
            self.target_sd = np.sqrt(average((y - self.target_mean) ** 2, weight) + 1 / rows.size)
        self.y = self._standardised(rows.target).numpy()
        ramps = ramp_count(problem.setup.layout)
        super().__init__(problem, features, self.y, ramps, agree, smoother)
        # By the absolute error, rare counts would be best foretold by interpolating their zeros.
        self._power = 1 + counts
        # μ_y from the sample alone. Its errors at all the rows show where errors are large.
        self.sample_means = self.on_sample.fit(self.y, power=self._power)
        if smoother is None:
            self._drop_ramps_that_mislead(agree)
        self._on_sample = [self.search(None, among) for among in (None, *self.subsets(rows))]
        self.sample_means = self._each(self._on_sample, self.y, 0, self.sample_means)
        usual, weight = np.abs(self.y - self.sample_means.without_row), rows.target_weight
        mean_error = average(usual, weight) + _LEAST_ERROR
        self._floor = RECIPE.common.floor * mean_error
        self._usual_log_error = average(np.log(usual + self._floor), weight)

    def subsets(self, rows: Rows) -> list[np.ndarray]:
        return [np.flatnonzero(~rows.missing[:, own].any(1)) for own in self.problem.seldom_known]

    def _each(
        self, searches: Searches, targets: np.ndarray, kind: int, shared: Means | None = None
    ) -> Means:
        """Means of one `kind` of `targets`. An output that is seldom known has its own search."""
        power, first = 2 if kind == 2 else self._power, kind * targets.shape[1]

        def fit(search: RidgeSearch, cross: tf.Tensor | None, outputs: np.ndarray) -> Means:
            cross = None if cross is None else tf.gather(cross, first + outputs, axis=1)
            own = targets if search.among is None else targets[search.among]
            return search.fit(own[:, outputs], cross, power)

        means = shared or fit(*searches[0], np.arange(targets.shape[1]))
        for (search, cross), outputs in zip(searches[1:], self.problem.seldom_known, strict=True):
            own = fit(search, cross, outputs)
            for name in ("without_row", "without_input"):
                at_all_rows = getattr(means, name)[:, outputs]
                at_all_rows[search.among] = getattr(own, name)
                own = own._replace(**{name: at_all_rows})
            means = with_columns(means, own, outputs)
        return means

    def _standardised(self, values: tf.Tensor) -> tf.Tensor:
        return (latent(values, self.counts) - self.target_mean) / self.target_sd

    def _drop_ramps_that_mislead(self, agree: Agree) -> None:
        """Drops the ramps if the kernel alone errs less, as on a smooth, quiet target."""
        both, basis = self.on_sample, self.on_sample.basis.without_ramps()
        if not (count := len(both.basis.places) - len(basis.places)):
            return
        design, gram = both.design[:, count:], both.solver.gram[count:, count:]
        search = RidgeSearch(self.problem, basis, design, both.weight, gram)
        means = search.fit(self.y, power=self._power)
        weight = self.problem.training_rows.target_weight * self.problem.repeats.once
        without, with_them = (
            average(np.abs(self.y - each.without_input), weight).sum()
            for each in (means, self.sample_means)
        )
        if agree(tf.constant(without / (with_them + _LEAST_ERROR))) < 1:
            self.on_sample, self.sample_means = search, means

    def _log_errors(self, errors: Array) -> tf.Tensor:
        return tf.math.log(tf.abs(errors) + self._floor) - self._usual_log_error

    def targets(self, rows: Rows, design: tf.Tensor) -> tf.Tensor:
        y, f = self._standardised(rows.target), self._standardised(rows.mean)
        errors = y - self.on_sample.basis.gp.means(design, self.sample_means.coefficients)
        return tf.concat([y, y - f, self._log_errors(errors)], 1)

    def _means(self, sums: list[Sums] | None) -> tuple[list[Means], Searches]:
        rows, searches = self.problem.training_rows, self._on_sample
        y, residual, logs = np.split(self.targets(rows, self.on_sample.design).numpy(), 3, 1)
        if sums is None:
            own = self.sample_means
            logs = self._log_errors(y - own.without_row).numpy()
        else:
            searches = list(map(self.search, sums, (None, *self.subsets(rows))))
            own = self._each(searches, y, 0)
        others = self._each(searches, residual, 1), self._each(searches, logs, 2)
        return [own, *others], searches

    def fit(self, sums: list[Sums] | None) -> Centre:
        """The centre `c = μ_y + β (f + μ_r - μ_y)`, with a first guess of β."""
        (own, residual, local), searches = self._means(sums)
        problem, y, search = self.problem, self.y, searches[0][0]
        rows = problem.training_rows
        f = self._standardised(rows.mean).numpy()
        weight = rows.relative_weight() * problem.repeats.once * rows.presence
        usual = average(np.abs(y - own.without_input), weight) + _LEAST_ERROR
        # A handful of errors may all be small by chance, so the targets' sd counts as a few more.
        lacking = 1 / (rows.presence.sum(0) + 1) - 1 / (RECIPE.rows.least + 1)
        usual += RECIPE.rows.handful * np.maximum(lacking, 0)
        beta = _network_weight(
            problem, usual, average(np.abs(y - f - residual.without_input), weight)
        )
        apart, blank = residual.weights - own.weights, np.zeros((len(own.weights), len(beta) + 1))
        block = problem.setup.blank("predictive")._replace(
            smoother=search.basis.smoother,
            target_mean=self.target_mean,
            target_sd=self.target_sd,
            usual_error=usual,
            network_weight=beta,
            weights=np.c_[own.weights + beta * apart, apart, local.weights, blank],
            far=np.array(RECIPE.scale.far_factors),
            ridge=own.ridge,
        )

        def terms(without: str) -> Terms:
            mu_y, mu_r, log_error = (getattr(means, without) for means in (own, residual, local))
            return Terms(f, mu_y, f + mu_r - mu_y, log_error, 0 * y, 0 * y[:, :1], 0 * y[:, :1])

        gram = search.basis.placed_gram(search.solver.gram)
        both = terms("without_row"), terms("without_input")
        seldom = list(zip(problem.seldom_known, (each for each, _ in searches[1:]), strict=True))
        return Centre(block, gram, residual.weights, *both, own, seldom)


def with_unmeasured(smoothing: CentreSmoothing, centre: Centre) -> LocationScale:
    """Adds the centre's doubt in places where an output is always missing or censored.

    The inputs there are familiar, so no distance shows it. One more mean of the smoother learns
    how far the posterior's sd, given the exact targets, exceeds its usual size.
    """
    problem, everywhere, parts = smoothing.problem, smoothing.on_sample, centre.seldom_known
    rows, found, level = problem.training_rows, 0 * smoothing.y, RECIPE.shares.ordinary
    if not rows.exact.all() and problem.is_censored:
        given = problem, everywhere.basis, everywhere.design, rows.relative_weight()
        parts = [(np.arange(1), RidgeSearch(*given, among=np.flatnonzero(rows.exact)))]
        everywhere = RidgeSearch(*given)
    for outputs, search in parts:
        sd, left_out_sd = search.sds(everywhere.design, centre.means, outputs)
        beyond = np.mean(sd[~rows.exact[:, outputs[0]]] > np.quantile(left_out_sd, level, 0))
        # The more plainly the rows are parted, the more of the exact ones lie against the border.
        usual = np.quantile(left_out_sd, level - RECIPE.scale.border_share * beyond**2, 0)
        if beyond > RECIPE.common.gap * (1 - level):
            found[:, outputs] = RECIPE.common.margin * (sd - usual)
    weights = np.array(centre.block.weights)
    if found.any():
        weights[:, -1 - found.shape[1] : -1] = everywhere.fit(found, power=2).weights
    return centre.block._replace(weights=weights)


def restacked(
    centre: Centre,
    embedded: np.ndarray,
    rows: Rows,
    counts: bool,
    outputs: np.ndarray | bool = True,
) -> LocationScale:
    """Refits β and `b` in `c = μ_y + β (f + μ_r - μ_y) + b μ_r`, for the chosen `outputs`."""
    block = cast(centre.block, tf.float64)
    terms = block.terms(embedded, latent(rows.mean, counts))
    residual, _ = block.smoother(embedded, centre.residual_weights)
    errors = (block.standardise(latent(rows.target, counts)) - terms.centre).numpy()
    columns = np.stack([terms.disagreement, residual], 2)
    found = _huber_regression(columns, errors, rows.target_weight) * np.c_[outputs]
    own, apart, rest = np.split(block.weights, [len(found), 2 * len(found)], 1)
    weights = np.c_[own + found[:, 0] * apart + found[:, 1] * centre.residual_weights, apart, rest]
    return block._replace(network_weight=block.network_weight + found[:, 0], weights=weights)
