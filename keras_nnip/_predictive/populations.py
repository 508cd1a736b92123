"""Gives each population of rows its scale: from training rows, then from its validation rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.linalg import cast
from keras_nnip._core.rounding import is_on
from keras_nnip._core.rows import Rows
from keras_nnip._gp.ids import with_new_ids
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import GaussianProcess, Moments
from keras_nnip._gp.scaling import populations
from keras_nnip._predictive.fit_centre import Centre, restacked, with_network_centre
from keras_nnip._predictive.fit_scale import Fitted, Targets, fit_scale, knots_for, rows_to_fit
from keras_nnip._predictive.johnson_su import Warped
from keras_nnip._predictive.regression import LocationScale, Terms, latent, normal_parameters

_FIELDS = ("scale_model", "repeated", "new_ids")  # in the order of `populations`


_MATCHING_STEPS, _NUDGE = 4, 1e-2

Distribution = Callable[[LocationScale, Rows], Warped]


def mean_and_error(values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    share = weight / weight.sum()
    mean = np.sum(share * values, 0)
    return mean, np.linalg.norm(share * (values - mean), axis=0)


class _Errors(NamedTuple):
    terms: Terms
    covariates: np.ndarray
    targets: Targets


class ScaleFit:
    """It fits the training rows once, and can then be given any validation rows."""

    def __init__(
        self,
        problem: Problem,
        process: GaussianProcess,
        centre: Centre,
        counts: bool,
        ends: np.ndarray,
        hidden: np.ndarray,
        distribution: Distribution,
    ) -> None:
        """`ends` `[2, K]` are the bounds or edges, and `hidden` is `ids.hidden_error`."""
        self._problem, self._process, self._counts, self._ends = problem, process, counts, ends
        self.distribution = distribution
        self._centre, self._block = centre, cast(centre.block, tf.float64)
        recipe = problem.recipe.predictive.scale
        layout = problem.setup.layout
        repeats = problem.repeats
        self._recipe, self.most_rows = recipe, rows_to_fit(recipe, layout.outputs)
        count = min(self.most_rows, recipe.most_training_rows)
        last = np.arange(problem.training_rows.size)[-count:]
        ordinary = self._left_out(centre.without_input, last, repeats.once[last])
        self._knots = knots_for(
            recipe,
            ordinary.terms.centre + centre.block.network_weight * ordinary.terms.disagreement,
        )
        # Small counts vary by little, but their `W` may lie anywhere in their intervals.
        self._unit = centre.block.usual_error + ordinary.targets.width
        optimism = (recipe.optimism_rows + layout.coordinates) / problem.independent_rows
        optimism = min(optimism, recipe.most_optimism) + self._hidden_share(ordinary, hidden)
        self._priors: list[Fitted | None] = [self._fit(ordinary, optimism), None, None]
        sample = problem.training_rows
        self._training: list[Rows | None] = [sample.last(self.most_rows), None, None]
        if len(again := last[repeats.repeated[last]]):
            self._training[1] = sample.take(np.flatnonzero(repeats.repeated)[-self.most_rows :])
            self._priors[1] = self._fit(self._left_out(centre.without_row, again, 1), optimism)
        if stand_ins := with_new_ids(problem, process.features.categories):
            errors = self._errors(self._block, stand_ins.last(self.most_rows))
            margin = np.log(problem.recipe.scaling.new_id_margin) / 2
            self._priors[2] = self._fit(errors, margin)
            usual = np.quantile(
                errors.terms.nearest, problem.recipe.predictive.smoother.radius_quantile
            )
            self._block = self._block._replace(
                new_id_radius=tf.nn.relu(usual - self._block.smoother.radius)
            )

    def _moments(self, rows: Rows) -> Moments:
        return self._process.moments(self._problem.setup.family, rows)

    def _embedded(self, rows: Rows) -> np.ndarray:
        return self._process.features.embed(rows.inputs).numpy()

    def _targets(self, rows: Rows) -> Targets:
        y, half = rows.target, 0.5 * self._counts
        low, middle, high = (
            self._block.standardise(latent(y + step, self._counts)).numpy()
            for step in (-half, 0, half)
        )
        width = np.mean(high - middle, 0)
        y, (least, most) = y.numpy(), self._ends
        low = np.where((y <= least) | is_on(y, least), -np.inf, low)
        high = np.where((y >= most) | is_on(y, most), np.inf, high)
        return Targets(low, middle, high, rows.relative_weight(), width)

    def _errors(self, block: LocationScale, rows: Rows, terms: Terms | None = None) -> _Errors:
        moments = self._moments(rows)
        mean, sd = normal_parameters(rows, moments, self._counts)
        terms = terms or Terms(*map(np.array, block.terms(self._embedded(rows), mean)))
        return _Errors(terms, block.covariates(terms, sd, moments).numpy(), self._targets(rows))

    def _left_out(self, terms: Terms, index: np.ndarray, weight: np.ndarray | int) -> _Errors:
        terms = Terms._make(term if term is None else term[index] for term in terms)
        found = self._errors(self._block, self._problem.training_rows.take(index), terms)
        # The Normal's sd and the disagreement depend on a training row's own target, so they are
        # left out here. Among rare counts, its neighbours' errors do too.
        found.covariates[..., [0, 2, 3] if self._counts else [0, 2]] = 0
        return found._replace(targets=found.targets._replace(weight=found.targets.weight * weight))

    def _hidden_share(self, errors: _Errors, hidden: np.ndarray) -> np.ndarray:
        """By how much the log scale must grow, for the error that ids have hidden."""
        rows = self._problem.training_rows
        squares = (errors.targets.middle - errors.terms.centre) ** 2
        own, f = np.square(rows.target - rows.mean).mean(0), errors.terms.network
        standardised = hidden / (own + 1e-300) * np.mean((errors.targets.middle - f) ** 2, 0)
        return np.log1p(standardised / (squares.mean(0) + 1e-300)) / 2

    def _fit(
        self, errors: _Errors, optimism: np.ndarray | float, prior: Fitted | None = None
    ) -> Fitted:
        centre, (_, covariates, targets) = errors.terms.centre, errors
        return fit_scale(
            self._recipe, centre, covariates, targets, self._knots, self._unit, optimism, prior
        )

    def block(
        self, validation: Rows | None, network_centre: np.ndarray | None = None
    ) -> LocationScale:
        """Outputs that are True in `network_centre` keep the network's prediction as that."""
        block, recipe = self._block, self._problem.recipe.predictive
        least = min(recipe.scale.least_population, validation.size if validation else 0)
        found = populations(validation, self._moments)
        enough = [rows if rows and rows.size >= least else None for rows in found]
        # The network may have memorised known inputs, and it knows nothing of new ids.
        if ordinary := enough[0]:
            centre = self._centre._replace(block=block)
            block = restacked(recipe, centre, self._embedded(ordinary), ordinary, self._counts)
        back = np.zeros(len(self._knots), bool) if network_centre is None else network_centre
        block = cast(with_network_centre(block, back), tf.float64)
        for field, fitted, rows, training in zip(
            _FIELDS, self._priors, enough, self._training, strict=True
        ):
            if fitted is None:
                continue
            if rows:
                optimism = self._recipe.validation_optimism_rows / rows.size
                optimism = min(optimism, self._recipe.most_optimism)
                fitted = self._fit(self._errors(block, rows), optimism, fitted)
            model = cast(fitted.scale_model, tf.float64)
            if training:
                # Alone in the block, since the training rows would all be taken for known inputs.
                alone = block._replace(scale_model=model, repeated=self._block.repeated)
                model = model.moved(self._unbiasing(alone, training, rows, back))
            block = block._replace(**{field: model})
        if ordinary:
            return block
        # The training rows showed the smoother's errors, and the network's may be larger.
        normal = block.scale_model.or_normal(back, np.asarray(block.target_sd))
        return block._replace(scale_model=normal)

    def _unbiasing(
        self, block: LocationScale, training: Rows, validation: Rows | None, back: np.ndarray
    ) -> np.ndarray:
        """`[K]`: the move under which the mean is right on all the rows together.

        The likelihood cares little for the mean, and has seen only some rows. Validation rows that
        plainly differ from the training rows decide alone.
        """
        # The GPs have averaged the targets of all the rows, not only of these.
        features = self._process.features
        if self._counts:
            # The centre is of their roots. A rare count's sd is many times its mean.
            averaged = training.mean + self._moments(training).offset
            unit = np.minimum(features.target_scale, features.target_centre)
        else:
            centre = block.terms(self._embedded(training), training.mean).centre
            averaged, unit = block.target_mean + block.target_sd * centre, features.target_scale
        parts = [training._replace(target=averaged), *filter(None, [validation])]
        dists = [self.distribution(block, rows) for rows in parts]

        def biases(offset: np.ndarray) -> np.ndarray:
            """`[parts, 2, K]`: each with its standard error."""
            found = []
            for dist, rows in zip(dists, parts, strict=True):
                scale = dist.scale * block.scale_model.stretch(offset)
                mean = dist.copy(loc=dist.loc + offset * dist.scale, scale=scale).mean().numpy()
                errors = mean - np.where(back, rows.mean, rows.target)
                found += [mean_and_error(errors, rows.weight.numpy())]
            return np.array(found)

        offset, problem = np.zeros(len(back)), self._problem
        found, errors = biases(offset), problem.recipe.predictive.net_errors
        shares = np.outer([problem.independent_rows, *(r.size for r in parts[1:])], offset + 1)
        shares[0] *= np.abs(found[0, 0] - found[-1, 0]) <= errors * found[-1, 1]
        bias = np.average(found[:, 0], 0, shares)
        limit = self._recipe.tolerated_bias * np.asarray(unit) * ~back
        goal = np.clip(bias, -limit, limit)
        for _ in range(_MATCHING_STEPS if np.any(goal != bias) else 0):
            now, nudged = (np.average(biases(offset + d)[:, 0], 0, shares) for d in (0, _NUDGE))
            offset += np.clip(_NUDGE * (goal - now) / np.maximum(nudged - now, 1e-100), -0.5, 0.5)
        return offset
