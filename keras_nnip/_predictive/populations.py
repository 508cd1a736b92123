"""Gives each population of rows its scale: from training rows, then from its validation rows."""

import numpy as np
import tensorflow as tf

from keras_nnip._core import two_sample
from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import RECIPE, rows_to_fit
from keras_nnip._core.robust import robust_weights
from keras_nnip._core.rows import Rows, average
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import GaussianProcess, Moments
from keras_nnip._predictive.answers import Answers
from keras_nnip._predictive.clusters import design_effect
from keras_nnip._predictive.fit_centre import Centre, restacked
from keras_nnip._predictive.fit_scale import fit_scale, flat_model, knots_for
from keras_nnip._predictive.ids import category_sizes, with_new_categories
from keras_nnip._predictive.location_scale import LocationScale, Terms, latent
from keras_nnip._predictive.scale_model import ScaleModel
from keras_nnip._predictive.table import POPULATIONS, Errors, errors_of, population_of

_MATCHING_STEPS, _NUDGE = 4, 1e-2


def _mean_and_error(values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean over the rows, and its standard error."""
    share = weight / weight.sum(0)
    mean = np.sum(share * values, 0)
    return mean, np.linalg.norm(share * (values - mean), axis=0)


def _least_mean(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The least true mean from which chance could have given these rows' mean."""
    mean, error = _mean_and_error(values, weight)
    return mean - two_sample.critical_score(RECIPE.common.p_value) * error


def _optimism(parameters: float, rows: np.ndarray) -> np.ndarray:
    """By about how much a fit of so many parameters lowers the log scale of its own errors."""
    return np.minimum(parameters / rows, RECIPE.scale.most_optimism)


class ScaleFit:
    """The fit of the scale and the shape. `block()` is its result."""

    def __init__(
        self,
        problem: Problem,
        process: GaussianProcess,
        centre: Centre,
        hidden: np.ndarray,
        validation: Rows | None,
    ) -> None:
        """`hidden` is the squared error that the ids' vectors have taken from the training rows."""
        self._problem, self.process, self._centre = problem, process, centre
        self._counts, self.leverage = problem.setup.likelihood.counts, centre.means.leverage
        self._block = cast(centre.block, tf.float64)
        self._most_rows = rows_to_fit(problem.setup.layout.outputs)
        self.validation = self._by_population(validation and validation.part(0, self._most_rows))

        sample, repeats = problem.training_rows, problem.repeats
        known = sample.presence.mean(0)
        count = min(self._most_rows, round(RECIPE.rows.fitted / known.min()))
        last = np.arange(sample.size)[-count:]
        self.left_out = rows, terms = self._left_out(centre.without_input, last, repeats.once[last])
        ordinary = self._training_errors(rows, terms)
        knots = knots_for(terms.centre + centre.block.network_weight * terms.disagreement)
        # Small counts vary by little, but their `W` may lie anywhere in their intervals.
        self._flat = flat_model(knots, centre.block.usual_error + ordinary.targets.width)
        # The smoother has a relevance for each coordinate, and a few more numbers. A new input's
        # error depends on how many inputs were seen, and a known one's on how many rows.
        parameters = RECIPE.rows.few + problem.setup.layout.coordinates
        inputs = min(problem.independent_rows, problem.training.seen * repeats.once.mean())
        self.optimism, known_optimism = (
            _optimism(parameters, count * known) + self._hidden_growth(hidden)
            for count in (inputs, problem.independent_rows)
        )
        # For each population that there is: its fit to the training rows, and those rows.
        self._first: dict[str, tuple[ScaleModel, Rows | None]] = {
            "scale_model": (self._first_fit(ordinary, self.optimism), sample.last(self._most_rows))
        }
        if len(again := last[repeats.repeated[last]]):
            errors = self._training_errors(*self._left_out(centre.without_row, again, 1))
            copies = sample.take(np.flatnonzero(repeats.repeated)[-self._most_rows :])
            self._first["repeated"] = self._first_fit(errors, known_optimism), copies
        if stand_ins := with_new_categories(problem, process.features):
            self._fit_new_categories(stand_ins.last(self._most_rows))
        # What is added to new inputs' log scale, where validation overrules training.
        self.growth = np.zeros(problem.setup.layout.outputs)
        # What a validation row counts for when the centre learns from it, after this fit.
        effect, self.centre_weight = 1.0, 1.0
        if fresh := self.validation.get("scale_model"):
            effect, self.centre_weight = self._dependence(fresh)
            # Every later fit reads these weights. Even two groups must be able to move the scale.
            worth = max(1 / effect, min(RECIPE.rows.few / fresh.size, 1))
            self.validation["scale_model"] = fresh._replace(weight=worth * fresh.weight)
            self._block = self._restacked(self.validation["scale_model"])
        elif seen := self.validation.get("repeated"):
            self._block, self.growth = self._judged_by_known_inputs(seen)
        if validation and self.validation.keys() - {"new_ids"}:
            self._block = self._block._replace(intercept=self._shared_error(validation, effect))

    def answers(self, block: LocationScale, rows: Rows, terms: Terms | None = None) -> Answers:
        return Answers(self._problem.setup, self.process, block, rows, terms=terms)

    def _moments(self, rows: Rows) -> Moments:
        return self.process.moments(self._problem.setup.family, rows)

    def _embedded(self, rows: Rows) -> np.ndarray:
        return self.process.features.embed(rows.inputs).numpy()

    def _terms(self, block: LocationScale, rows: Rows, moments: Moments) -> Terms:
        mean = block.believed_mean(rows.mean, moments, self._counts)
        return block.terms(self._embedded(rows), latent(mean, self._counts))

    def _errors(self, block: LocationScale, rows: Rows) -> tuple[Errors, Terms]:
        """The table of rows that the smoother has not seen, and their terms."""
        moments = self._moments(rows)
        terms = self._terms(block, rows, moments)
        return errors_of(self._problem.setup, block, rows, moments, terms), terms

    def _standard_targets(self, rows: Rows) -> tf.Tensor:
        return self._block.standardise(latent(rows.target, self._counts))

    def _left_out(
        self, terms: Terms, index: np.ndarray, weight: np.ndarray | int
    ) -> tuple[Rows, Terms]:
        """The training rows at these places, with robust weights, and their leave-one-out terms."""
        terms = Terms._make(term[index] for term in terms)
        rows = self._problem.training_rows.take(index)
        robust = robust_weights(self._standard_targets(rows) - terms.centre)
        return rows._replace(weight=tf.constant(weight * rows.relative_weight() * robust)), terms

    def _training_errors(self, rows: Rows, terms: Terms) -> Errors:
        found = errors_of(self._problem.setup, self._block, rows, self._moments(rows), terms)
        # The first GP's sd and the disagreement depend on a training row's own target, so they are
        # left out here. Among rare counts, its neighbours' errors do too.
        found.covariates[..., [0, 2, 3] if self._counts else [0, 2]] = 0
        return found

    def _log_growth(self, squares: np.ndarray) -> np.ndarray:
        """How much `[K]` the log scale grows if these `squares` join the left-out errors'."""
        rows, terms = self.left_out
        errors = self._standard_targets(rows) - terms.centre
        return np.log1p(squares / (average(errors**2, rows.presence) + 1e-300)) / 2

    def _hidden_growth(self, hidden: np.ndarray) -> np.ndarray:
        """How much the log scale must grow for the error that ids have hidden."""
        sample, (rows, terms) = self._problem.training_rows, self.left_out
        own = np.square(sample.target - sample.mean).mean(0)
        errors = self._standard_targets(rows) - terms.network
        return self._log_growth(hidden / (own + 1e-300) * np.mean(errors**2, 0))

    def _first_fit(self, errors: Errors, optimism: np.ndarray | float) -> ScaleModel:
        return fit_scale(errors, self._flat, optimism, RECIPE.scale.training_prior_share)

    def _fit_new_categories(self, stand_ins: Rows) -> None:
        """The stand-ins are training rows, whose categories were swapped for unseen ones."""
        stand_ins = stand_ins._replace(weight=tf.constant(stand_ins.relative_weight()))
        errors, terms = self._errors(self._block, stand_ins)
        # Their other columns may still tell the network which category they had.
        margin = np.log(RECIPE.common.small_margin) / 2
        self._first["new_ids"] = self._first_fit(errors, margin), None
        usual = np.quantile(terms.nearest, RECIPE.shares.ordinary)
        radius = tf.nn.relu(usual - self._block.smoother.radius)
        self._block = self._block._replace(new_id_radius=radius)

    def _by_population(self, validation: Rows | None) -> dict[str, Rows]:
        """The validation rows of each of the `POPULATIONS` that has enough of them to fit."""
        if validation is None:
            return {}
        kind, least = population_of(self._moments(validation)), RECIPE.rows.few
        places = {name: np.flatnonzero(kind == i) for i, name in enumerate(POPULATIONS)}
        return {
            name: validation.take(own)
            for name, own in places.items()
            if len(own) >= min(least, validation.size)
        }

    def _signed_errors(self, block: LocationScale, rows: Rows) -> np.ndarray:
        """`[2, N, K]`: the centre's and the network's, at rows that need not be left out."""
        terms = self._terms(block, rows, self._moments(rows))
        return np.asarray(self._standard_targets(rows)) - [terms.centre, terms.network]

    def _dependence(self, rows: Rows) -> tuple[float, float]:
        """The design effect `D` of validation rows, and the weight that the centre gives each.

        Both are 1 for independent rows. The centre must not take a group's own error for a trend.
        So, like a fit with random effects, it weighs a row by `1 / (1 + (D - 1) r²)`, where `r` is
        the size of these rows' errors over that of the smoother's on the training rows.
        """
        problem, judged = self._problem, rows.part(0, RECIPE.rows.judged)
        errors = self._signed_errors(self._block, judged)[0]
        transform = np.asarray(self._block.smoother.transform)
        training, held_out = (
            self._embedded(r) @ transform for r in (problem.training_rows, judged)
        )
        chance = sum(each.size for each in self.validation.values()) / problem.training_rows.size
        known = np.where(judged.exact, errors, np.nan)
        effect = design_effect(training, held_out, known, chance, judged.size / rows.size)
        ratio = np.mean(average(np.abs(errors), judged.target_weight) / self._block.usual_error)
        return effect, 1 / (1 + (effect - 1) * ratio**2)

    def _shared_error(self, rows: Rows, effect: float) -> tf.Tensor:
        """`[K]`: the centre's mean error on rows with this design `effect`, or 0 if within chance.

        It becomes the centre's intercept. Left to the shape's offset, it would count twice once
        the centre has learnt from these rows, or from an `update`'s.
        """
        judged = rows.part(0, RECIPE.rows.judged)
        # New categories have errors of their own.
        weight = judged.target_weight * ~np.any(self._moments(judged).unknown, 1, keepdims=True)
        parts = self._signed_errors(self._block, judged)[0] * weight / (weight.sum(0) + 1e-300)
        # The standard error is taken about 0, since a few rows can agree with each other by chance.
        error = np.linalg.norm(parts, axis=0) * np.sqrt(1 + (effect - 1) * judged.size / rows.size)
        mean, limit = parts.sum(0), two_sample.critical_score(RECIPE.common.p_value)
        return tf.constant(mean * (np.abs(mean) > limit * error))

    def _network_is_better(self, rows: Rows) -> np.ndarray:
        """For each output, whether the network errs less than the centre, beyond chance."""
        centre, network = np.abs(self._signed_errors(self._block, rows))
        return _least_mean(centre - network, rows.target_weight) > 0

    def _restacked(self, rows: Rows, outputs: np.ndarray | bool = True) -> LocationScale:
        centre = self._centre._replace(block=self._block)
        found = restacked(centre, self._embedded(rows), rows, self._counts, outputs)
        return cast(found, tf.float64)

    def _judged_by_known_inputs(self, known: Rows) -> tuple[LocationScale, np.ndarray]:
        """The centre and `growth`, where all the validation rows repeat training rows' inputs.

        The network may have memorised those inputs, so as a rule such rows leave the centre alone.
        But they can show that the training targets are at fault, in either of two ways:

        - The network is the better on them, though not on the training rows. They then refit the
          centre.
        - Their errors are far larger than the training rows' left-out ones.

        Those left-out errors then say nothing of new inputs, whose scale must grow.
        """
        training, terms = self._problem.training_rows.last(self._most_rows), self.left_out[1]
        misled = self._network_is_better(known) & ~self._network_is_better(training)
        block = self._restacked(known, misled) if misled.any() else self._block
        ratios = np.abs(self._signed_errors(block, known)[0]) / np.exp(self._flat.log_scales[:, 0])
        overruled = misled | (_least_mean(ratios, known.target_weight) > RECIPE.common.margin)
        moved = self._log_growth(misled * np.mean((terms.network - terms.centre) ** 2, 0))
        growth = np.maximum(moved, np.log(average(ratios, known.target_weight) + 1e-300))
        return block, overruled * (growth + np.log(RECIPE.common.small_margin))

    def block(self) -> LocationScale:
        """The block, with each population's scale refitted to its validation rows."""
        block = self._block
        for name, (model, training) in self._first.items():
            if rows := self.validation.get(name):
                model = self._validated(block, model, rows, name == "new_ids")
            # Censored targets do not show the mean, which a far tail may rule.
            if training and not self._problem.is_censored:
                # Alone in the block, since the training rows would all be taken for known inputs.
                alone = block._replace(scale_model=model, repeated=self._block.repeated)
                model = model.moved(self._unbiasing(alone, training, rows))
            block = block._replace(**{name: model})
        # An output whose training rows were overruled gets one scale for all new inputs.
        pairs = zip(self._flat.wider(self.growth), block.scale_model, strict=True)
        chosen = (np.where(self.growth > 0, flat.T, np.transpose(own)).T for flat, own in pairs)
        return block._replace(scale_model=cast(ScaleModel._make(chosen), tf.float64))

    def _validated(
        self, block: LocationScale, prior: ScaleModel, rows: Rows, are_new: bool
    ) -> ScaleModel:
        """Refits one population's model to its validation rows."""
        errors, known = self._errors(block, rows)[0], rows.presence.sum(0)
        if are_new:
            # The rows of one new category err together, so they count as no more than a handful.
            sizes = category_sizes(self.process.features, rows.inputs)
            errors = errors.weighted(np.minimum(RECIPE.rows.handful / sizes, 1))
        # The rows have set β and b. An output that few of them have stays near its prior, and so
        # has gained little from them.
        counted = np.maximum(known, min(RECIPE.rows.few, rows.size))
        return fit_scale(errors, prior, _optimism(2 * known / counted, counted))

    def _unbiasing(
        self, block: LocationScale, training: Rows, validation: Rows | None
    ) -> np.ndarray:
        """The move `[K]` of the median, in scales, that makes the mean right on all the rows.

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

        def biases(move: np.ndarray) -> np.ndarray:
            """`[parts, 2, K]`: each part's bias after this move, and its standard error."""
            found = []
            for dist, rows in zip(dists, parts, strict=True):
                scale = dist.scale * block.scale_model.stretch(move)
                mean = dist.copy(loc=dist.loc + move * dist.scale, scale=scale).mean()
                found += [_mean_and_error(np.asarray(mean - rows.target), rows.target_weight)]
            return np.array(found)

        move = np.zeros(len(block.ridge))
        found, chance = biases(move), two_sample.critical_score(RECIPE.common.p_value)
        sizes = np.outer([self._problem.independent_rows, *(r.size for r in parts[1:])], move + 1)
        sizes[0] *= np.abs(found[0, 0] - found[-1, 0]) <= chance * found[-1, 1]
        bias = np.average(found[:, 0], 0, sizes)
        limit = RECIPE.scale.tolerated_bias * np.array(unit)
        goal = np.clip(bias, -limit, limit)
        for _ in range(_MATCHING_STEPS if np.any(goal != bias) else 0):
            now, nudged = (np.average(biases(move + d)[:, 0], 0, sizes) for d in (0, _NUDGE))
            move += np.clip(_NUDGE * (goal - now) / np.maximum(nudged - now, 1e-100), -0.5, 0.5)
        return move
