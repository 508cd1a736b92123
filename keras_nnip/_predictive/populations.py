"""Gives each population of rows its scale: from training rows, then from its validation rows."""

import numpy as np
import tensorflow as tf

from keras_nnip._core.linalg import cast
from keras_nnip._core.pull import pull
from keras_nnip._core.rows import Rows, average
from keras_nnip._gp.ids import category_sizes, with_new_categories
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import GaussianProcess, Moments
from keras_nnip._predictive.answers import Answers
from keras_nnip._predictive.fit_centre import Centre, restacked, with_network_centre
from keras_nnip._predictive.fit_scale import Errors, fit_scale, flat_model, knots_for, rows_to_fit
from keras_nnip._predictive.regression import LocationScale, Terms, latent
from keras_nnip._predictive.scale_model import ScaleModel
from keras_nnip._predictive.table import POPULATIONS, errors_of, population_of

_MATCHING_STEPS, _NUDGE = 4, 1e-2


def mean_and_error(values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    share = weight / weight.sum(0)
    mean = np.sum(share * values, 0)
    return mean, np.linalg.norm(share * (values - mean), axis=0)


class ScaleFit:
    """It fits the training rows once, and can then be given any validation rows."""

    def __init__(
        self, problem: Problem, process: GaussianProcess, centre: Centre, hidden: np.ndarray
    ) -> None:
        """`hidden` is `ids.hidden_error`."""
        self._problem, self.process = problem, process
        self._counts, self.leverage = problem.setup.likelihood.counts, centre.means.leverage
        self._centre, self._block = centre, cast(centre.block, tf.float64)
        recipe, layout = problem.recipe.predictive.scale, problem.setup.layout
        sample, repeats = problem.training_rows, problem.repeats
        self._recipe, self.most_rows = recipe, rows_to_fit(recipe, layout.outputs)
        known = sample.presence.mean(0)
        count = min(self.most_rows, round(recipe.most_training_rows / known.min()))
        last = np.arange(sample.size)[-count:]
        self.left_out = rows, terms = self._left_out(centre.without_input, last, repeats.once[last])
        ordinary = self._training_errors(rows, terms)
        knots = knots_for(recipe, terms.centre + centre.block.network_weight * terms.disagreement)
        # Small counts vary by little, but their `W` may lie anywhere in their intervals.
        self._flat = flat_model(knots, centre.block.usual_error + ordinary.targets.width)
        # A new input's error depends on how many inputs were seen, and a known one's on the rows.
        inputs = min(problem.independent_rows, problem.training.seen * repeats.once.mean())
        self.optimism, known_optimism = (
            np.minimum(
                (recipe.optimism_rows + layout.coordinates) / (count * known), recipe.most_optimism
            )
            + self._hidden_share(hidden)
            for count in (inputs, problem.independent_rows)
        )
        first = self._first_fit(ordinary, self.optimism)
        self._priors: list[ScaleModel | None] = [first, None, None]
        self._training: list[Rows | None] = [sample.last(self.most_rows), None, None]
        if len(again := last[repeats.repeated[last]]):
            self._training[1] = sample.take(np.flatnonzero(repeats.repeated)[-self.most_rows :])
            errors = self._training_errors(*self._left_out(centre.without_row, again, 1))
            self._priors[1] = self._first_fit(errors, known_optimism)
        if stand_ins := with_new_categories(problem, process.features):
            stand_ins = stand_ins.last(self.most_rows)
            stand_ins = stand_ins._replace(weight=tf.constant(stand_ins.relative_weight()))
            terms, margin = self._terms(self._block, stand_ins), np.log(recipe.new_id_margin) / 2
            self._priors[2] = self._first_fit(self._errors(self._block, stand_ins, terms), margin)
            usual = np.quantile(terms.nearest, problem.recipe.predictive.smoother.radius_quantile)
            radius = tf.nn.relu(usual - self._block.smoother.radius)
            self._block = self._block._replace(new_id_radius=radius)

    def answers(self, block: LocationScale, rows: Rows, terms: Terms | None = None) -> Answers:
        return Answers(self._problem.setup, self.process, block, rows, terms=terms)

    def _moments(self, rows: Rows) -> Moments:
        return self.process.moments(self._problem.setup.family, rows)

    def _embedded(self, rows: Rows) -> np.ndarray:
        return self.process.features.embed(rows.inputs).numpy()

    def _terms(self, block: LocationScale, rows: Rows) -> Terms:
        rows = block.believed(rows, self._moments(rows), self._counts)
        return block.terms(self._embedded(rows), latent(rows.mean, self._counts))

    def _errors(self, block: LocationScale, rows: Rows, terms: Terms | None = None) -> Errors:
        setup, terms = self._problem.setup, terms or self._terms(block, rows)
        bounds = setup.support
        return errors_of(block, rows, self._moments(rows), terms, self._counts, bounds)

    def _left_out(
        self, terms: Terms, index: np.ndarray, weight: np.ndarray | int
    ) -> tuple[Rows, Terms]:
        terms = Terms._make(term[index] for term in terms)
        rows = self._problem.training_rows.take(index)
        errors = self._block.standardise(latent(rows.target, self._counts)) - terms.centre
        weight = weight * rows.relative_weight() * pull(self._problem.recipe.wild, errors)
        return rows._replace(weight=tf.constant(weight)), terms

    def _training_errors(self, rows: Rows, terms: Terms) -> Errors:
        found = self._errors(self._block, rows, terms)
        # The first GP's sd and the disagreement depend on a training row's own target, so they are
        # left out here. Among rare counts, its neighbours' errors do too.
        found.covariates[..., [0, 2, 3] if self._counts else [0, 2]] = 0
        return found

    def _log_growth(self, squares: np.ndarray) -> np.ndarray:
        """`[K]`: of the scale, if these standardised `squares` joined the left-out errors."""
        rows, terms = self.left_out
        errors = self._block.standardise(latent(rows.target, self._counts)) - terms.centre
        return np.log1p(squares / (average(errors**2, rows.presence) + 1e-300)) / 2

    def _hidden_share(self, hidden: np.ndarray) -> np.ndarray:
        """By how much the log scale must grow, for the error that ids have hidden."""
        sample, (rows, terms) = self._problem.training_rows, self.left_out
        own = np.square(sample.target - sample.mean).mean(0)
        errors = self._block.standardise(latent(rows.target, self._counts)) - terms.network
        return self._log_growth(hidden / (own + 1e-300) * np.mean(errors**2, 0))

    def _first_fit(self, errors: Errors, optimism: np.ndarray | float) -> ScaleModel:
        return fit_scale(
            self._recipe, errors, self._flat, optimism, self._recipe.training_prior_share
        )

    def populations(self, validation: Rows | None) -> list[Rows | None]:
        """The rows of each of the `POPULATIONS`, or None where they are too few to fit."""
        if validation is None:
            return [None for _ in POPULATIONS]
        kind, least = population_of(self._moments(validation)), self._recipe.least_population
        places = (np.flatnonzero(kind == i) for i in range(len(POPULATIONS)))
        return [
            validation.take(p) if len(p) >= min(least, validation.size) else None for p in places
        ]

    def block(
        self, validation: Rows | None, network_centre: np.ndarray | None = None
    ) -> LocationScale:
        """Outputs that are True in `network_centre` keep the network's prediction as that."""
        block, recipe = self._block, self._problem.recipe.predictive
        enough = self.populations(validation)
        # The network may have memorised known inputs, and it knows nothing of new categories.
        if ordinary := enough[0]:
            centre = self._centre._replace(block=block)
            block = restacked(recipe, centre, self._embedded(ordinary), ordinary, self._counts)
        back = np.zeros(len(block.ridge), bool) if network_centre is None else network_centre
        block = cast(with_network_centre(block, back), tf.float64)
        for field, model, rows, training in zip(
            POPULATIONS, self._priors, enough, self._training, strict=True
        ):
            if model is None:
                continue
            if rows:
                # An output that few of the rows have moves its prior little, and gains little.
                known, least = rows.presence.sum(0), min(self._recipe.least_population, rows.size)
                optimism = (
                    self._recipe.validation_optimism_rows * known / np.maximum(known, least) ** 2
                )
                optimism = np.minimum(optimism, self._recipe.most_optimism)
                errors = self._errors(block, rows)
                if field == "new_ids":
                    sizes = category_sizes(self.process.features, rows.inputs)
                    errors = errors.weighted(np.minimum(self._recipe.category_rows / sizes, 1))
                model = fit_scale(self._recipe, errors, model, optimism)
            # Censored targets do not show the mean, which a far tail may rule.
            if training and not self._problem.is_censored:
                # Alone in the block, since the training rows would all be taken for known inputs.
                alone = block._replace(scale_model=model, repeated=self._block.repeated)
                model = model.moved(self._unbiasing(alone, training, rows, back))
            block = block._replace(**{field: model})
        if ordinary:
            return block
        return block._replace(scale_model=block.scale_model.wider(self.network_growth(back)))

    def network_growth(self, back: np.ndarray) -> np.ndarray:
        """`[K]`, of the log scale: training rows show the smoother's errors, not the network's."""
        terms = self.left_out[1]
        return self._log_growth(back * np.mean((terms.network - terms.centre) ** 2, 0))

    def _unbiasing(
        self, block: LocationScale, training: Rows, validation: Rows | None, back: np.ndarray
    ) -> np.ndarray:
        """`[K]`: the move under which the mean is right on all the rows together.

        The likelihood cares little for the mean, and has seen only some rows. Validation rows that
        plainly differ from the training rows decide alone.
        """
        # The GPs have averaged the targets of all the rows, not only of these.
        features = self.process.features
        if self._counts:
            # The centre is of their roots. A rare count's sd is many times its mean.
            averaged = training.mean + self._moments(training).offset
            unit = np.minimum(features.target_scale, features.target_centre)
        else:
            centre = block.terms(self._embedded(training), training.mean).centre
            averaged, unit = block.target_mean + block.target_sd * centre, features.target_scale
        parts = [training._replace(target=averaged), *filter(None, [validation])]
        dists = [self.answers(block, rows).predictive for rows in parts]

        def biases(offset: np.ndarray) -> np.ndarray:
            """`[parts, 2, K]`: each with its standard error."""
            found = []
            for dist, rows in zip(dists, parts, strict=True):
                scale = dist.scale * block.scale_model.stretch(offset)
                mean = dist.copy(loc=dist.loc + offset * dist.scale, scale=scale).mean().numpy()
                errors = mean - np.where(back, rows.mean, rows.target)
                found += [mean_and_error(errors, rows.target_weight)]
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
