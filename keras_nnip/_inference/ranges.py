"""Targets that are known only to lie above a floor: missing ones, and censored ones.

The GPs' sums need a value for each. So each gets a stand-in, drawn from a guess of its distribution
above the floor. The first guess is a Normal around the network. A censored target tells something,
so it is drawn again from each fit in turn (stochastic EM; Celeux and Diebolt, 1985). The scale and
the shape are fitted to the ranges themselves, and a missing target has no weight in any average.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import stats

from keras_nnip._conformal.nonconformity import draws, spread_scores
from keras_nnip._core.layout import Blocks
from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import Sample
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._likelihoods.johnson_su import Warped
from keras_nnip._predictive.regression import latent
from keras_nnip._tasks import task_of

Guess = Callable[[Rows], Warped]  # at rows in float64
# A draw from further out in a heavy tail would be a wild value.
_LAST_QUANTILE = 0.998


def drawn(dist: Warped, floor: Any, keys: np.ndarray, turn: int = 0) -> np.ndarray:
    """A value above each floor. It depends on the row's key, and not on the rows' order."""
    below = np.asarray(dist._scores(floor)[1], float)
    shares = 0.5 + (2 * _LAST_QUANTILE - 1) * (draws(keys, start=turn) - 0.5)
    scores = spread_scores(below, np.full_like(below, np.inf), shares)
    values = np.asarray(dist._at_score(tf.constant(scores, dist.dtype)))
    return np.where(np.isfinite(values) & (values > floor), values, floor)


def filled(rows: Rows, guess: Guess, turn: int = 0) -> Rows:
    """With stand-ins. Another `turn` gives other draws."""
    if rows.floor is None or not len(places := np.flatnonzero(~rows.exact.all(1))):
        return rows
    some, target = rows.take(places).in_float64(), np.array(rows.target)
    found = drawn(guess(some), some.floor, some.key.numpy(), turn)
    target[places] = np.where(some.exact, target[places], found)
    return rows._replace(target=tf.constant(target))


def with_stand_ins(problem: Problem, guess: Guess, turn: int = 0) -> Problem:
    def sample(given: Sample | None) -> Any:
        return given and given._replace(rows=filled(given.rows, guess, turn))

    return replace(
        problem, training=sample(problem.training), validation=sample(problem.validation)
    )


def around_network(problem: Problem) -> Guess:
    """With the bias and the sd of greatest likelihood: Tobin's model, if targets are censored."""
    setup, counts = problem.setup, problem.setup.likelihood.counts

    @cache
    def moments() -> np.ndarray:
        rows, found = problem.training_rows, []
        errors = np.asarray(latent(rows.target, counts) - latent(rows.mean, counts))
        for own, censored, missing in zip(errors.T, rows.censored.T, rows.missing.T, strict=True):
            unit = np.std(own[~missing]) + 1e-12
            known = stats.CensoredData.right_censored(own[~missing] / unit, censored[~missing])
            found.append(unit * np.array(stats.norm.fit(known)))
        return np.transpose(found)

    def guess(rows: Rows) -> Warped:
        (bias, sd), zeros = moments(), tf.zeros_like(rows.mean)
        low, high = (zeros + end for end in setup.support)
        shape = {"loc": latent(rows.mean, counts) + bias, "scale": zeros + sd + 1e-12}
        return setup.likelihood.predictive(**shape, tail=zeros, skew=zeros, low=low, high=high)

    return guess


def from_fit(setup: Setup, blocks: Blocks) -> Guess:
    return lambda rows: task_of(setup.likelihood).answers(setup, blocks, rows).predictive
