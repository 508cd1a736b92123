"""Calibrates and predicts with offsets: all other steps see the rest as a plain regression."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import Blocks
from keras_nnip._core.rows import Query, Rows, weighted_mean, without_offsets
from keras_nnip._core.sample import Sample
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Moments
from keras_nnip._likelihoods import LIKELIHOODS
from keras_nnip._offsets.counts import Counts, fit_counts
from keras_nnip._offsets.exposure import Exposure
from keras_nnip._predictive.fit_scale import rows_to_fit
from keras_nnip._predictive.johnson_su import mean_less_median
from keras_nnip._predictive.scoring import scores, validation_figures


def rest_setup(setup: Setup) -> Setup:
    """The rest is no count, and the targets' bounds and edges are not its own."""
    if not setup.layout.offsets or setup.likelihood.takes_logits:
        return setup
    bounds = (-np.inf,), (np.inf,)
    return replace(setup, likelihood=LIKELIHOODS["gaussian"], bounds=bounds, finds_edges=False)


def moments(setup: Setup, blocks: Blocks, rows: Query) -> Moments:
    """Of the whole prediction, with or without offsets."""
    found = blocks["process"].moments(setup.family, without_offsets(rows))
    return found if rows.offsets is None else blocks["exposure"].scaled(found, rows.factor)


def _count_terms(setup: Setup, blocks: Blocks, rows: Query) -> tuple[Moments, tf.Tensor]:
    """The moments, and how far the smoother would move the prediction."""
    correction, rest = tf.zeros_like(rows.mean), without_offsets(rows)
    if setup.layout.full:
        embedded = blocks["process"].features.embed(rows.inputs)
        correction = blocks["predictive"].correction(embedded, rest.mean)
    return moments(setup, blocks, rows), rows.factor * correction


def parameters(setup: Setup, blocks: Blocks, rows: Query) -> dict[str, tf.Tensor]:
    """The arguments of the likelihood's `predictive`, for rows with offsets."""
    zeros, factor = tf.zeros_like(rows.mean), rows.factor
    low, high = (zeros + tf.constant(end, zeros.dtype) for end in setup.likelihood.bounds(setup))
    if setup.likelihood.name == "poisson":
        found = blocks["counts"].parameters(rows.mean, *_count_terms(setup, blocks, rows))
        return found | {"low": low, "high": high}
    rest = without_offsets(rows)
    own = blocks["process"].moments(setup.family, rest)
    found = setup.likelihood.parameters(rest_setup(setup), blocks, rest, own)
    growth = tf.sqrt(blocks["exposure"].scaled(own, factor).variance / own.variance)
    # It is the mean that keeps in proportion to the factor, and under a skew not the median.
    lead = mean_less_median(found["scale"], found["tail"], found["skew"])
    moved = factor * (found["loc"] - rest.mean) + (factor - tf.sign(factor) * growth) * lead
    # Where a ReLU holds the prediction at 0, the rest is unknown, and so is any correction to it.
    moved *= 1 - blocks["exposure"].rectified * (1 - tf.sign(tf.abs(rows.mean)))
    return {
        "loc": rows.mean + moved,
        "scale": found["scale"] * growth,
        "tail": found["tail"],
        "skew": found["skew"] * tf.sign(factor),
        "low": low,
        "high": high,
    }


class Removal(NamedTuple):
    """The offsets' part in one calibration. Without any, it changes nothing."""

    whole: Setup
    exposure: Exposure | None

    @classmethod
    def of(cls, problem: Problem) -> "Removal":
        rows, known = problem.training_rows, not isinstance(problem.setup.noise, str)
        if rows.offsets is None:
            return cls(problem.setup, None)
        return cls(problem.setup, Exposure.of(rows, known, problem.network.rectified))

    def rows(self, rows: Rows) -> Rows:
        return rows if self.exposure is None else self.exposure.removed(rows)

    def problem(self, problem: Problem) -> Problem:
        if self.exposure is None:
            return problem

        def rest(sample: Sample | None) -> Any:
            sample = sample and sample.narrowed(self.rows(sample.rows))
            return sample if sample and sample.rows.size else None

        setup = rest_setup(self.whole)
        if not isinstance(setup.noise, str):
            setup = replace(setup, noise=setup.noise / np.exp(self.exposure.log_unit))
        samples = {"training": rest(problem.training), "validation": rest(problem.validation)}
        return replace(problem, setup=setup, **samples)

    def _restored(self, rows: Rows) -> Rows:
        assert self.exposure is not None
        rows = self.exposure.restored(rows)
        low, high = self.whole.likelihood.bounds(self.whole)
        target = tf.round(rows.target) if self.whole.likelihood.name == "poisson" else rows.target
        return rows._replace(target=tf.clip_by_value(target, low, high))

    def _counts(self, problem: Problem, blocks: Blocks) -> Counts:
        """The training rows set the spread, but only validation rows can judge the centre."""
        recipe, setup, outputs = problem.recipe.offsets, self.whole, self.whole.layout.outputs
        most = rows_to_fit(problem.recipe.predictive.scale, outputs)
        rest, bounds = problem.training_rows.last(most), setup.likelihood.bounds(setup)
        rows = self._restored(rest)
        terms = found, _ = _count_terms(setup, blocks, rows.query)
        prior = Counts._make(np.zeros((len(Counts._fields), outputs)) + np.c_[list(recipe.prior)])
        # The GP has averaged the targets of all the rows, not only of these.
        means = tf.nn.relu(rows.mean + found.offset), prior.mean_and_variance(rows.mean, *terms)[0]
        wanted, given = (weighted_mean(mean, rows.weight) + 1e-12 for mean in means)
        prior = prior._replace(bias=np.log(wanted / given))
        counts = fit_counts(recipe, rows, terms, bounds, prior, Counts(*recipe.training_sds))
        # The Normal allows for what the network has memorised, which those rows' errors hide.
        noise = weighted_mean(blocks["process"].moments(setup.family, rest).noise, rest.weight)
        seen = weighted_mean(tf.square(rest.target - rest.mean), rest.weight)
        hidden = tf.nn.relu(tf.math.log(noise / (seen + 1e-300)))
        counts = counts._replace(
            log_dispersion=counts.log_dispersion + hidden, log_spread=counts.log_spread + hidden
        )
        if problem.validation_rows is None:
            return counts
        rows = self._restored(problem.validation_rows.part(0, most))
        terms = _count_terms(setup, blocks, rows.query)
        return fit_counts(recipe, rows, terms, bounds, counts, Counts(*recipe.validation_sds))

    def finished(self, problem: Problem, blocks: Blocks) -> tuple[dict[str, Any], dict[str, Any]]:
        """The offsets' blocks, and the report's figures that must be in the targets' own units."""
        if self.exposure is None:
            return {}, {}
        setup, new = self.whole, dict[str, Any](exposure=self.exposure)
        unseen = {**blocks, **new, "predictive": blocks.get("unseen", blocks["predictive"])}
        rows = self._restored(problem.training_rows.last(problem.recipe.advice.judged_rows))
        noise = tf.reduce_mean(moments(setup, unseen, rows.query).noise, 0)
        figures: dict[str, Any] = {"noise_sd": np.sqrt(noise).tolist()}
        if setup.likelihood.name == "poisson":
            new["counts"] = unseen["counts"] = self._counts(problem, unseen)
            figures["network_centre"] = None
        if problem.validation_rows is not None:
            rows = self._restored(problem.validation_rows)
            predictive = setup.likelihood.predictive(**parameters(setup, unseen, rows.query))
            variance = moments(setup, unseen, rows.query).variance
            figures |= validation_figures(rows, variance, scores(predictive, rows))
        return new, figures
