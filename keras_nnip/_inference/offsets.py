"""Calibrates and predicts with offsets: all other steps see the rest as a plain regression."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import Blocks
from keras_nnip._core.recipe import RECIPE, rows_to_fit
from keras_nnip._core.rows import Query, Rows, weighted_mean, without_offsets
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Moments
from keras_nnip._likelihoods import LIKELIHOODS
from keras_nnip._likelihoods.johnson_su import mean_less_median
from keras_nnip._offsets.counts import Counts, CountTerms, fit_counts
from keras_nnip._offsets.exposure import Exposure
from keras_nnip._predictive.answers import Answers
from keras_nnip._predictive.location_scale import Terms
from keras_nnip._predictive.scoring import validation_figures, with_wild_coverage
from keras_nnip._predictive.update import Arrival, firmness
from keras_nnip._tasks import task_of
from keras_nnip._tasks.protocol import Answered


def rest_setup(setup: Setup) -> Setup:
    """The setup for the rest, which is no count, and lacks the targets' bounds and edges."""
    if not setup.layout.offsets or setup.likelihood.takes_logits:
        return setup
    bounds = (-np.inf,), (np.inf,)
    return replace(setup, likelihood=LIKELIHOODS["gaussian"], bounds=bounds, finds_edges=False)


def _count_terms(own: Answers, rows: Query, normal: Moments) -> CountTerms:
    """A count's terms, from the rest's `own` answers and the whole prediction's `normal`."""
    change = revisited = tf.zeros_like(rows.mean)
    if own.block is not None:
        change = own.block.correction(own.terms)
        revisited += tf.clip_by_value(own.terms.revisited, 0, 1)
    moves = rows.factor * own.gp.offset, rows.factor * change
    return CountTerms(rows.mean, normal, *moves, revisited)


def answers(
    setup: Setup, blocks: Blocks, rows: Query, gp: Moments | None = None
) -> Answered | Answers:
    """`Task.answers` for the whole prediction, with or without offsets."""
    rest, plain = without_offsets(rows), rest_setup(setup)
    own = task_of(plain.likelihood).answers(plain, blocks, rest, gp)
    if rows.offsets is None or not isinstance(own, Answers):
        return own
    zeros, factor, exposure = tf.zeros_like(rows.mean), rows.factor, blocks["exposure"]
    low, high = (zeros + tf.constant(end, zeros.dtype) for end in setup.support)
    normal, tails = exposure.scaled(own.normal, factor), own.block and own.block.tails
    sizes = tails and tails.sizes[:, None] * exposure.noise_sd(factor)
    if setup.likelihood.counts:
        shape = blocks["counts"].parameters(_count_terms(own, rows, normal))
        sizes = tails and tf.sqrt(tf.square(shape["loc"]) + sizes) - tf.abs(shape["loc"])
    else:
        shape = _real_shape(exposure, rows, own, normal)
    shape |= {"low": low, "high": high}
    return Answered(tails.added(shape, sizes) if tails else shape, normal)


def _real_shape(
    exposure: Exposure, rows: Query, own: Answers, normal: Moments
) -> dict[str, tf.Tensor]:
    """A real target's parameters, from the rest's `own` answers and the whole `normal`."""
    found, factor = own.shape, rows.factor
    growth = tf.sqrt(normal.variance / own.normal.variance)
    # It is the mean that keeps in proportion to the factor, and under a skew not the median.
    lead = mean_less_median(found["scale"], found["tail"], found["skew"])
    moved = factor * (found["loc"] - own.rows.mean) + (factor - tf.sign(factor) * growth) * lead
    # Where a ReLU holds the prediction at 0, the rest is unknown, and so is any correction to it.
    moved *= 1 - exposure.rectified * (1 - tf.sign(tf.abs(rows.mean)))
    return {
        "loc": rows.mean + moved,
        "scale": found["scale"] * growth,
        "tail": found["tail"],
        "skew": found["skew"] * tf.sign(factor),
    }


def count_terms(setup: Setup, blocks: Blocks, rows: Rows, terms: Terms | None = None) -> CountTerms:
    plain = rest_setup(setup)
    block = blocks["predictive"] if setup.layout.full else None
    own = Answers(plain, blocks["process"], block, without_offsets(rows.query), terms=terms)
    return _count_terms(own, rows.query, blocks["exposure"].scaled(own.normal, rows.query.factor))


def _restored(setup: Setup, exposure: Exposure, rows: Rows) -> Rows:
    """The rows as they came, before their offsets were taken out."""
    rows, (low, high) = exposure.restored(rows), setup.support
    target = tf.round(rows.target) if setup.likelihood.counts else rows.target
    return rows._replace(target=tf.clip_by_value(target, low, high))


def followed_counts(
    setup: Setup, blocks: Blocks, arrival: Arrival, rows: Rows, terms: Terms
) -> Counts:
    """The block "counts", refitted to an `update`'s rows, each of which was left out."""
    rows = _restored(setup, blocks["exposure"], rows)
    if not (weight := np.mean(rows.weight)):
        return blocks["counts"]
    firm = firmness(arrival.earlier, rows.size / arrival.sample.seen)
    sds = [sd * np.sqrt(weight / firm) for sd in RECIPE.offsets.validation_sds]
    found = count_terms(setup, blocks, rows, terms)
    return fit_counts(rows, found, setup.support, blocks["counts"], sds)


class Removal(NamedTuple):
    """The offsets' part in one calibration. Without any, it changes nothing."""

    whole: Setup
    exposure: Exposure | None
    wild_validation: Rows | None = None

    @classmethod
    def of(cls, problem: Problem) -> "Removal":
        rows, known = problem.training_rows, not isinstance(problem.setup.noise, str)
        if rows.offsets is None:
            return cls(problem.setup, None)
        exposure = Exposure.of(rows, known, problem.network.rectified)
        return cls(problem.setup, exposure, problem.wild.validation)

    def rows(self, rows: Rows) -> Rows:
        return rows if self.exposure is None else self.exposure.removed(rows)

    def problem(self, problem: Problem) -> Problem:
        if self.exposure is None:
            return problem

        setup = rest_setup(self.whole)
        if not isinstance(setup.noise, str):
            setup = replace(setup, noise=setup.noise / np.exp(self.exposure.log_unit))
        training = problem.training.narrowed(self.rows(problem.training.rows))
        validation = problem.validation and problem.validation.narrowed(
            self.rows(problem.validation.rows)
        )
        validation = validation if validation and validation.rows.size else None
        wild = problem.wild._replace(rows=problem.wild.rows and self.rows(problem.wild.rows))
        return replace(
            problem,
            setup=setup,
            training=training,
            validation=validation,
            wild=wild._replace(validation=None),
        )

    def _restored(self, rows: Rows) -> Rows:
        assert self.exposure is not None
        return _restored(self.whole, self.exposure, rows)

    def _counts(self, problem: Problem, blocks: Blocks) -> Counts:
        """The training rows set the spread, but only validation rows can judge the centre."""
        recipe, setup, outputs = RECIPE.offsets, self.whole, self.whole.layout.outputs
        most = rows_to_fit(outputs)
        rest, bounds = problem.training_rows.last(most), setup.support
        rows = self._restored(rest)
        terms = count_terms(setup, blocks, rows)
        prior = Counts._make(np.zeros((len(Counts._fields), outputs)) + np.c_[list(recipe.prior)])
        # The GP has averaged the targets of all the rows, not only of these.
        means = tf.nn.relu(rows.mean + terms.process_offset), prior.mean_and_variance(terms)[0]
        wanted, given = (weighted_mean(mean, rows.weight) + 1e-12 for mean in means)
        prior = prior._replace(bias=np.log(wanted / given))
        counts = fit_counts(rows, terms, bounds, prior, recipe.training_sds)
        # The Normal allows for what the network has memorised, which those rows' errors hide.
        own = task_of(problem.setup.likelihood).answers(problem.setup, blocks, rest).normal
        noise = weighted_mean(own.noise, rest.weight)
        seen = weighted_mean(tf.square(rest.target - rest.mean), rest.target_weight)
        hidden = tf.nn.relu(tf.math.log(noise / (seen + 1e-300)))
        counts = counts._replace(
            log_dispersion=counts.log_dispersion + hidden, log_spread=counts.log_spread + hidden
        )
        if problem.validation_rows is None:
            return counts
        rows = self._restored(problem.validation_rows.part(0, most))
        terms = count_terms(setup, blocks, rows)
        return fit_counts(rows, terms, bounds, counts, recipe.validation_sds)

    def finished(self, problem: Problem, blocks: Blocks) -> tuple[Blocks, dict[str, object]]:
        """The offsets' blocks, and the report's figures that must be in the targets' own units."""
        if self.exposure is None:
            return {}, {}
        setup, new = self.whole, dict[str, object](exposure=self.exposure)
        unseen = {**blocks, **new, "predictive": blocks.get("unseen", blocks["predictive"])}
        rows = self._restored(problem.training_rows.last(RECIPE.rows.judged))
        figures: dict[str, object] = {}
        if setup.likelihood.counts:
            new["counts"] = unseen["counts"] = self._counts(problem, unseen)
        noise = tf.reduce_mean(answers(setup, unseen, rows.query).normal.noise, 0)
        figures["noise_sd"] = np.sqrt(noise).tolist()

        def judged(rows: Rows) -> dict[str, object]:
            found = answers(setup, unseen, rows.query)
            predictive = setup.likelihood.predictive(**found.parameters)
            return validation_figures(rows, found.normal.variance, predictive)

        if problem.validation_rows is not None:
            rows = self._restored(problem.validation_rows)
            figures |= with_wild_coverage(judged, rows, self.wild_validation)
        return new, figures
