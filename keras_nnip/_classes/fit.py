"""Fits a classifier's `Logits`.

Only rows that the network cannot have memorised show how far to trust it: the validation rows, or
the training rows of a network with few weights. Without those, each opinion keeps its prior weight.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._classes.logits import PROBIT, Doubt, Logits, centred, without_offset
from keras_nnip._classes.mix import Mix, to_come, varied
from keras_nnip._classes.smoothing import Smoothed
from keras_nnip._classes.stacking import Stack, Stacker
from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows, weighted_mean
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features, GaussianProcess
from keras_nnip._gp.scaling import unfitted
from keras_nnip._gp.sparse import Sums
from keras_nnip._likelihoods.classifier import Classifier

Opinions = list[np.ndarray]  # each [N, K]


class Fitted(NamedTuple):
    block: Logits
    rates: np.ndarray | None  # [K]; None if the labels tell nothing
    judged: Rows | None  # rows that the network has not memorised, with `z` as their mean
    warnings: list[str]
    hints: list[str]


def _variances(problem: Problem, process: GaussianProcess) -> np.ndarray:
    """The first GP's unscaled variance at rows that it has not seen."""
    family, validation = problem.setup.family, problem.validation_rows
    found = process.left_out(family, problem.distinct_rows)[0].numpy()
    if validation is None:
        return found
    return np.r_[found, process.moments(family, validation).function / process.scaling.within_cap]


def fit_process(problem: Problem, features: Features, statistics: Sums) -> GaussianProcess:
    """The first GP, with its variance in units of a cap that nearly no ordinary row exceeds."""
    recipe, process = RECIPE.classes, unfitted(problem, features, statistics)
    cap = tf.constant([np.quantile(_variances(problem, process), recipe.cap_quantile)], tf.float64)
    # Each further cap then adds the margin to the square of what divides the logits.
    factor = RECIPE.first_gp.far_margin / PROBIT / cap
    scaling = process.scaling._replace(
        within_cap=factor, beyond_cap=factor, cap=cap, unknown=factor[0]
    )
    return process._replace(scaling=scaling)


def _first_slope(logits: np.ndarray, exclusive: bool) -> float:
    """1, or the factor that brings huge or tiny logits to a size that a fit can start from."""
    if exclusive:
        margins = np.ptp(np.partition(logits, -2, 1)[:, -2:], axis=1)
    else:
        margins = np.abs(logits - np.median(logits, 0))
    margin = np.median(margins)
    return float(np.clip(margin, *RECIPE.classes.usual_margins) / margin) if margin else 1.0


def _doubt(
    problem: Problem,
    likelihood: Classifier,
    opinions: Opinions,
    stack: Stack,
    smoothed: Smoothed | None,
    judged: float,
    mix: Mix | None,
    usual: float,
) -> Doubt:
    """Estimates the variance of the log odds, from the `opinions` at the training rows.

    The level is a GP classifier's posterior variance, which falls as rows are added. A share of the
    network's mean squared gap to the smoother stands for the error that the kernel cannot see.
    `judged` is how many rows have set the `stack`.
    """
    recipe, rows, logits = RECIPE.classes, problem.training_rows, stack(opinions)
    log_odds = likelihood.log_odds(tf.constant(logits)).numpy()
    probs = np.asarray(likelihood.probs(logits if rows.shift is None else logits + rows.shift))
    # A row tells most of the logits where it is least sure.
    information = rows.relative_weight() * rows.presence * probs * (1 - probs) + 1e-12

    def average(values: np.ndarray) -> np.ndarray:
        return np.average(values, 0, information)

    if smoothed is None:
        freedom = np.sqrt(problem.network.parameters * (1 + problem.setup.layout.units))
        level = freedom / (problem.independent_rows * information.mean(0) + freedom / 4)
    else:
        smoothers = stack.factors[2:] > 0
        gap = opinions[0] - sum(map(np.multiply, smoothers / max(smoothers.sum(), 1), opinions[2:]))
        variance = average(smoothed.posterior.variances(probs)) * np.sqrt(problem.training.share)
        if likelihood.exclusive:  # Log odds are against the rival classes, which err too.
            others = 1 - 1 / gap.shape[1]
            gap, variance = centred(gap, logits).numpy() / others, 2 * others * variance
        squared_gap = np.average((gap - average(gap)) ** 2, weights=information)
        gap_share = np.interp(stack.factors[0], recipe.gap_shares[0], recipe.gap_shares[1])
        level = recipe.posterior_share * variance + gap_share * squared_gap
    middle = average(log_odds)
    slope_variance = 1 / (judged * np.sum(np.mean(information * (log_odds - middle) ** 2, 0)) + 1)
    level = np.minimum(level + (mix.variance if mix else 0), recipe.most_doubt)
    growth = recipe.doubt_growth * level + 2 * slope_variance
    return Doubt(level, growth, middle, usual)


def _mean_logits(likelihood: Classifier, rows: Rows, logits: tf.Tensor) -> np.ndarray:
    """The logits `[K]` of the rows' mean probabilities."""
    return likelihood.link(weighted_mean(likelihood.probs(logits), rows.weight).numpy())


def _judge(problem: Problem) -> Rows | None:
    """The rows that show how far to trust the network, if any do."""
    if varied(problem.validation_rows):
        return problem.validation_rows
    safe = problem.independent_rows / RECIPE.rows.per_parameter
    fair = varied(problem.training_rows) and problem.network.parameters <= safe
    return problem.training_rows if fair else None


def _stacked(
    problem: Problem,
    stacker: Stacker,
    start: Stack,
    trained: Opinions,
    judging: Opinions,
    sds: np.ndarray,
) -> Stack:
    """Fits the biases to the training rows, and then all of the stack to the judge's rows."""
    training, judge, stack = problem.training_rows, _judge(problem), start
    if varied(training):
        stack = stacker.fit(training, trained, stack, sds * (judge is training))
    if judge and judge is not training:
        stack = stacker.fit(judge, judging, stack, sds)
    return stack


def fit_logits(
    problem: Problem, likelihood: Classifier, process: GaussianProcess, smoothed: Smoothed | None
) -> Fitted:
    """Weighs the network's logits against the smoother's, and gives the classes their rates."""
    training, judge = problem.training_rows, _judge(problem)
    mix, warnings, hints = to_come(problem, likelihood.exclusive)
    rest = without_offset(training)
    slope = _first_slope(rest.numpy(), likelihood.exclusive) if mix else 1.0
    centre = _mean_logits(likelihood, training, slope * rest)
    with_offset = _mean_logits(likelihood, training, slope * rest + training.mean - rest)

    def opinions(rows: Rows) -> Opinions:
        """The network's logits, and then those of a smoother that has not seen the row."""
        found = [slope * without_offset(rows) - centre]
        if smoothed and rows is training:
            found += smoothed.left_out
        elif smoothed:
            found += smoothed.means(process.features, rows, likelihood.exclusive)[0]
        return list(map(np.asarray, found))

    trained, stack, sharpness = opinions(training), Stack(np.ones(1), centre), 1.0
    judging = opinions(judge) if judge and judge is not training else trained
    if mix:
        trained_rates = Mix.of(problem.training).rates if varied(training) else mix.rates
        stacker = Stacker(likelihood, mix.rates, trained_rates)
        stack = Stack(np.ones(1), likelihood.link(mix.rates) + centre - with_offset)
        # The network's logits alone are fitted first, so that the priors suit any size of them.
        alone = stacker.fit(
            judge or training, judging[:1], stack, np.array([RECIPE.classes.vague_sd])
        )
        sharpness = alone.factors[0] if judge else min(alone.factors[0], 1)
        trained, judging = ([sharpness * each[0], *each[1:]] for each in (trained, judging))
        factors, sds = _priors(smoothed, training.shift is not None)
        stack = _stacked(problem, stacker, stack._replace(factors=factors), trained, judging, sds)

    usual = float(process.scaling.within_cap[0]) * np.median(_variances(problem, process))
    judged = (judge or training).size
    doubt = _doubt(problem, likelihood, trained, stack, smoothed, judged, mix, usual)
    a, b, c, g = np.pad(stack.factors, (0, 4 - len(stack.factors)))
    means = smoothed.means if smoothed else problem.setup.blank("predictive").means
    if means is not None and means.latent is not None:
        means = means._replace(latent=g * means.latent)
    factors = np.array([np.log(a * sharpness * slope), b, c])
    block = Logits(means, factors, stack.bias - a * sharpness * centre, doubt)
    if judge:
        judge = judge._replace(mean=judge.mean - without_offset(judge) + stack(judging))
    return Fitted(cast(block, tf.float64), mix.rates if mix else None, judge, warnings, hints)


def _priors(smoothed: Smoothed | None, has_offset: bool) -> tuple[np.ndarray, np.ndarray]:
    """The means and sds of the factors on the network's logits, `μ`, `log μ` and `g`."""
    means, sds = np.array(RECIPE.classes.factors), np.array(RECIPE.classes.factor_sds)
    # A regression on the labels cannot leave an offset aside.
    regresses = smoothed is not None and not has_offset
    used = np.array([1, regresses, regresses, bool(smoothed and smoothed.means.latent is not None)])
    return means * used / (means @ used), sds * used
