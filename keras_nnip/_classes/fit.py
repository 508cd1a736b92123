"""Fits a classifier's `Logits`.

Only rows that the network cannot have memorised show how far to trust it: the validation rows, or
the training rows of a network with few weights. Without those, each opinion keeps its prior weight.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._classes.logits import PROBIT, Doubt, Logits, centred, temper, without_offset
from keras_nnip._classes.mix import Mix, to_come
from keras_nnip._classes.smoothing import Smoothed
from keras_nnip._classes.stacking import Stack, Stacker
from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import ClassRecipe
from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import target_totals
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features, GaussianProcess
from keras_nnip._gp.scaling import unfitted
from keras_nnip._gp.sparse import Sums
from keras_nnip._likelihoods.classifier import Classifier


class Fitted(NamedTuple):
    block: Logits
    rates: np.ndarray  # [K]
    judged: Rows | None  # rows that the network has not memorised, with `z` as their mean
    warnings: list[str]


def fit_process(problem: Problem, features: Features, statistics: Sums) -> GaussianProcess:
    """Its variance is scaled to leave the logits of a typical new row as they are."""
    family, rows = problem.setup.family, problem.validation_rows
    process, share = unfitted(problem, features, statistics), problem.recipe.classes.tempering
    if rows is None:
        variance = process.left_out(family, problem.distinct_rows)[0]
    else:
        variance = process.moments(family, rows).function
    factor = tf.constant([share / PROBIT / np.median(variance)], tf.float64)
    scaling = process.scaling._replace(
        within_cap=factor,
        beyond_cap=factor,
        unknown=factor[0],
        temperature=tf.constant(1 - share, tf.float64),
    )
    return process._replace(scaling=scaling)


def _first_slope(recipe: ClassRecipe, logits: np.ndarray, exclusive: bool) -> float:
    """1, or the factor that brings huge or tiny logits to a size that a fit can start from."""
    if exclusive:
        margins = np.ptp(np.partition(logits, -2, 1)[:, -2:], axis=1)
    else:
        margins = np.abs(logits - np.median(logits, 0))
    margin = np.median(margins)
    return float(np.clip(margin, *recipe.usual_margins) / margin) if margin else 1.0


def _doubt(
    problem: Problem,
    likelihood: Classifier,
    opinions: list[np.ndarray],
    stack: Stack,
    smoothed: Smoothed | None,
    judged: float,
    mix: Mix,
) -> Doubt:
    """From the `opinions` at the training rows. `judged` is how many rows set the `stack`.

    The level is a GP classifier's posterior variance, which falls as rows are added. A share of the
    network's mean squared gap to the smoother stands for the error that the kernel cannot see.
    """
    recipe, rows, logits = problem.recipe.classes, problem.training_rows, stack(opinions)
    log_odds = likelihood.log_odds(tf.constant(logits)).numpy()
    probs = np.asarray(likelihood.probs(logits if rows.shift is None else logits + rows.shift))
    # A row tells most of the logits where it is least sure.
    information = rows.relative_weight() * probs * (1 - probs) + 1e-12

    def average(values: np.ndarray) -> np.ndarray:
        return np.average(values, 0, information)

    if smoothed is None:
        freedom = np.sqrt(problem.network.parameters * (1 + problem.setup.layout.units))
        level = freedom / (problem.independent_rows * information.mean(0) + freedom / 4)
    else:
        smoothers = stack.factors[2:] > 0
        gap = opinions[0] - sum(map(np.multiply, smoothers / max(smoothers.sum(), 1), opinions[2:]))
        gap = centred(gap, logits).numpy() if likelihood.exclusive else gap
        squared_gap = np.average((gap - average(gap)) ** 2, weights=information)
        variance = average(smoothed.posterior.variances(probs)) * np.sqrt(problem.training.share)
        gap_share = np.interp(stack.factors[0], recipe.gap_shares[0], recipe.gap_shares[1])
        level = recipe.posterior_share * variance + gap_share * squared_gap
    middle = average(log_odds)
    slope_variance = 1 / (judged * np.sum(np.mean(information * (log_odds - middle) ** 2, 0)) + 1)
    level = np.minimum(level + mix.variance, recipe.most_doubt)
    growth = recipe.doubt_growth * level + 2 * slope_variance
    return Doubt(level, growth, middle, recipe.tempering / PROBIT)


def _varied(rows: Rows | None) -> bool:
    """Whether the rows have different labels, without which they tell nothing of the logits."""
    return rows is not None and bool(np.ptp(rows.target, axis=0).any())


def fit_logits(
    problem: Problem, likelihood: Classifier, process: GaussianProcess, smoothed: Smoothed | None
) -> Fitted:
    recipe, family, exclusive = problem.recipe.classes, problem.setup.family, likelihood.exclusive
    training, validation = problem.training_rows, problem.validation_rows
    labelled = bool(training.target.shape[1])
    memorises = problem.network.parameters > (
        problem.recipe.advice.safe_weights_a_row * problem.independent_rows
    )
    judge = validation if _varied(validation) else None
    judge = judge or (training if _varied(training) and not memorises else None)

    def mean_logits(logits: tf.Tensor) -> np.ndarray:
        totals = target_totals(training._replace(target=likelihood.probs(logits)))
        return likelihood.link(totals[:-1] / totals[-1])

    rest = without_offset(training)
    slope = _first_slope(recipe, rest.numpy(), exclusive) if labelled or validation else 1.0
    centre, own = (mean_logits(slope * rest + shift) for shift in (0, training.mean - rest))
    samples = problem.training if labelled else None, problem.validation
    mixes = [None if sample is None else Mix.of(sample) for sample in samples]
    if any(mixes):
        mix, warnings = to_come(recipe, mixes[0], mixes[1], exclusive)
    else:
        mix, warnings = Mix(np.asarray(likelihood.probs(own)), problem.independent_rows), []
    rates = mix.rates
    stacker = Stacker(recipe, likelihood, rates, mixes[0].rates if mixes[0] else rates)

    def opinions(rows: Rows) -> list[np.ndarray]:
        """The network's, and then the smoother's. Neither GP has seen the row."""
        if rows is training:
            variance = process.scaling.within_cap * process.left_out(family, rows)[0]
        else:
            variance = process.moments(family, rows).epistemic
        centred = slope * without_offset(rows) - centre
        found = [temper(centred, variance, process.scaling.temperature)]
        if smoothed and rows is training:
            found += smoothed.left_out
        elif smoothed:
            found += smoothed.means(process.features, rows, exclusive)[0]
        return list(map(np.asarray, found))

    trained = opinions(training)
    judging = trained if judge is None or judge is training else opinions(judge)
    start = Stack(np.ones(1), likelihood.link(rates) + centre - own)
    sharpness = 1.0
    if judge or _varied(training):
        alone = stacker.fit(judge or training, judging[:1], start, np.array([recipe.slope_sd]))
        sharpness = alone.factors[0] if judge else min(alone.factors[0], 1)
    trained, judging = ([sharpness * each[0], *each[1:]] for each in (trained, judging))

    factors, sds = _priors(recipe, smoothed, training.shift is not None)
    stack = start._replace(factors=factors)
    if _varied(training):
        stack = stacker.fit(training, trained, stack, sds * (judge is training))
    if judge and judge is not training:
        stack = stacker.fit(judge, judging, stack, sds)

    doubt = _doubt(problem, likelihood, trained, stack, smoothed, (judge or training).size, mix)
    a, b, c, g = np.pad(stack.factors, (0, 4 - len(stack.factors)))
    means = smoothed.means if smoothed else problem.setup.blank("predictive").means
    if means is not None and means.latent is not None:
        means = means._replace(latent=g * means.latent)
    factors = np.array([np.log(a * sharpness * slope), b, c])
    block = Logits(means, factors, stack.bias, centre / slope, 1.0, doubt)
    if judge:
        judge = judge._replace(
            mean=tf.constant(stack(judging)) + judge.mean - without_offset(judge)
        )
    return Fitted(cast(block, tf.float64), rates, judge, warnings)


def _priors(
    recipe: ClassRecipe, smoothed: Smoothed | None, has_offset: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The means and sds of the factors on the network's logits, `μ`, `log μ` and `g`."""
    means, sds = np.array(recipe.factors), np.array(recipe.factor_sds)
    # A regression on the labels cannot leave an offset aside.
    regresses = smoothed is not None and not has_offset
    used = np.array([1, regresses, regresses, bool(smoothed and smoothed.means.latent is not None)])
    return means * used / (means @ used), sds * used
