"""The peers that need no other library. Most give a mean and a variance for the test rows."""

import numpy as np
import tensorflow as tf
from scipy import linalg

from benchmarks.regression.data import Split
from benchmarks.regression.networks import Weights
from benchmarks.regression.scoring import Forecast, of_distribution
from benchmarks.regression.training import MIN_VARIANCE
from keras_nnip._core.distances import distances
from keras_nnip._likelihoods.johnson_su import Warped
from keras_nnip._predictive.basis import learn_relevance
from keras_nnip._predictive.fit_scale import Intervals, fit_shape, tail_and_skew

Prediction = tuple[np.ndarray, np.ndarray]


def last_layer(weights: Weights, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The last hidden layer with a 1 appended, and the outputs."""
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = np.maximum(x @ kernel + bias, 0)
    return np.c_[x, np.ones(len(x))], x @ weights[-2] + weights[-1]


def constant(weights: Weights, split: Split) -> Prediction:
    x, y = split.validation
    mean = last_layer(weights, split.test[0])[1]
    return mean, np.full_like(mean, np.mean((y - last_layer(weights, x)[1]) ** 2))


def laplace(weights: Weights, split: Split) -> Prediction:
    """Last-layer Laplace with a full Hessian. Validation rows fit the noise and the prior."""
    (train, _), (valid, valid_mean), (test, mean) = (
        last_layer(weights, x) for x, _ in (split.train, split.validation, split.test)
    )
    values, vectors = np.linalg.eigh(train.T @ train)
    values, ridges = np.maximum(values, 0), np.logspace(-6, 4, 41)

    def relative(features: np.ndarray) -> np.ndarray:
        return 1 + (features @ vectors) ** 2 @ (1 / (values[:, None] + ridges))

    noise = np.mean((split.validation[1] - valid_mean) ** 2 / relative(valid), 0)
    best = np.argmin(np.log(noise * relative(valid)).mean(0))
    return mean, noise[best] * relative(test)[:, [best]]


def ensemble(members: list[Weights], x: np.ndarray) -> Prediction:
    """The moments of the mixture of mean-and-variance networks."""
    outputs = np.stack([last_layer(weights, x)[1] for weights in members]).astype(float)
    means, noises = outputs[..., :1], np.logaddexp(0, outputs[..., 1:]) + MIN_VARIANCE
    return means.mean(0), noises.mean(0) + means.var(0)


def plain_ensemble(members: list[Weights], split: Split) -> Prediction:
    """Networks of the mean alone: their spread, plus the noise that suits the validation rows."""
    valid, test = (
        np.stack([last_layer(weights, x)[1] for weights in members]).astype(float)
        for x, _ in (split.validation, split.test)
    )
    squares = (split.validation[1] - valid.mean(0)) ** 2
    noises = squares.mean() * np.logspace(-3, 0.3, 100)
    variances = valid.var(0) + noises
    best = np.argmin(np.mean(np.log(variances) + squares / variances, 0))
    return test.mean(0), test.var(0) + noises[best]


def shaped(split: Split, on_validation: Prediction, on_test: Prediction) -> Warped:
    """A Normal, given the shift, factor, tail and skew that suit its validation rows."""
    errors = ((split.validation[1] - on_validation[0]) / np.sqrt(on_validation[1])).T.astype(float)
    blur, ones, zeros = 0.05 * np.abs(errors).mean(), np.ones((*errors.shape, 1)), np.zeros((1, 4))
    rows = Intervals(errors - blur, errors + blur, ones[0, :, 0], ones[..., :0], ones)
    found = fit_shape(rows, zeros, zeros, np.full(4, 8.0))
    scale = np.sqrt(on_test[1]) * np.exp(found[0, 0])
    values = on_test[0] + found[0, 1] * scale, scale, *tail_and_skew(found), -np.inf, np.inf
    return Warped(*(tf.constant(np.float32(v)) for v in values))


def reshaped(split: Split, on_validation: Prediction, on_test: Prediction) -> Forecast:
    return of_distribution(split, shaped(split, on_validation, on_test))


def reshaped_ensemble(split: Split, members: list[Weights]) -> Forecast:
    return reshaped(split, *(ensemble(members, x) for x, _ in (split.validation, split.test)))


def blend(split: Split, members: list[Weights], boosted: list[Prediction]) -> Forecast:
    """The ensemble and a booster, with our shape fit.

    The validation rows choose one weight between their means, and one between their variances.
    """
    networks = [ensemble(members, x) for x, _ in (split.validation, split.test)]
    weights, y = np.linspace(0, 1, 21), split.validation[1]

    def mixed(rows: int, moment: int, weight: np.ndarray) -> np.ndarray:
        return weight * networks[rows][moment] + (1 - weight) * boosted[rows][moment]

    on_mean = weights[np.argmin(np.mean((y - mixed(0, 0, weights)) ** 2, 0))]
    # The likelihood is a Laplace's, with its best factor, so that a few large errors do not choose.
    errors, sds = np.abs(y - mixed(0, 0, on_mean)), np.sqrt(mixed(0, 1, weights))
    on_variance = weights[np.argmin(np.log(sds).mean(0) + np.log(np.mean(errors / sds, 0)))]
    return reshaped(split, *((mixed(i, 0, on_mean), mixed(i, 1, on_variance)) for i in range(2)))


def _matern(distance: np.ndarray) -> np.ndarray:
    return (1 + 3**0.5 * distance) * np.exp(-(3**0.5) * distance)


def exact_gp(split: Split) -> Prediction:
    """With no network: a Matérn-3/2 with a length for each column, on all the training rows.

    The lengths and the noise maximise the evidence of 1,000 rows; validation rows set the scale.
    """
    (x, y), width = (part.astype(float) for part in split.train), split.train[0].shape[1]
    start, few = 0.5 / width**0.5, min(len(x), 1000)
    factors, noise = learn_relevance(
        start * x[:few], y[:few], np.ones((few, 1)), np.arange(width), steps=30
    )
    points = start * factors * x
    factor = linalg.cholesky(
        _matern(distances(points, points)) + noise * np.eye(len(x)), lower=True
    )
    whitened = linalg.solve_triangular(factor, y, lower=True)

    def moments(rows: np.ndarray) -> Prediction:
        cross = _matern(distances(points, start * factors * rows))
        cross = linalg.solve_triangular(factor, cross, lower=True)
        return cross.T @ whitened, noise + np.maximum(1 - np.sum(cross**2, 0), 0)[:, None]

    (valid_mean, valid_variance), (mean, variance) = map(
        moments, (split.validation[0], split.test[0])
    )
    return mean, variance * np.mean((split.validation[1] - valid_mean) ** 2 / valid_variance)
