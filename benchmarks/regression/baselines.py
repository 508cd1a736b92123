"""The peers made of networks. Each gives a mean and a variance for the test rows."""

import numpy as np

from benchmarks.regression.data import Split
from benchmarks.regression.networks import Weights
from benchmarks.regression.training import MIN_VARIANCE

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


def laplace(weights: Weights, split: Split, by_evidence: bool) -> Prediction:
    """Last-layer Laplace with a full Hessian. The noise is fitted to the validation rows.

    The prior precision comes from the evidence, or else from the validation rows too.
    """
    (train, fitted), (valid, valid_mean), (test, mean) = (
        last_layer(weights, x) for x, _ in (split.train, split.validation, split.test)
    )
    values, vectors = np.linalg.eigh(train.T @ train)
    values, ridges = np.maximum(values, 0), np.logspace(-6, 4, 41)

    def relative(features: np.ndarray) -> np.ndarray:
        return 1 + (features @ vectors) ** 2 @ (1 / (values[:, None] + ridges))

    noise = np.mean((split.validation[1] - valid_mean) ** 2 / relative(valid), 0)
    if by_evidence:
        norm = np.sum(weights[-2] ** 2) + np.sum(weights[-1] ** 2)
        residual = np.sum((split.train[1] - fitted) ** 2) + ridges * norm
        cost = len(train) * np.log(residual) + np.log1p(values[:, None] / ridges).sum(0)
    else:
        cost = np.log(noise * relative(valid)).mean(0)
    best = np.argmin(cost)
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
