"""Distances in NumPy, and how much each coordinate should count in them."""

import numpy as np
from scipy import optimize
from scipy.linalg import lapack

ROOT_THREE = 3**0.5
_PRIOR_DEGREES = 4.0
_LOG_RIDGE_START, _LOG_RIDGE_RANGE, _LOG_FACTOR_RANGE = -4.0, (-14, 4), (-9, 5)


def distances(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    squares = rows @ (-2 * points.T)
    squares += np.sum(rows**2, 1)[:, None]
    squares += np.sum(points**2, 1)
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


def usual_distance(apart: np.ndarray, size: float, quantile: float) -> float:
    """From rows to their nearest point, given all distances `[N, M]` and the rows' usual norm.

    A row that is a point is as far as its nearest other one.
    """
    others = np.where(apart > 1e-6 * (1 + size), apart, 2 * size)
    return float(np.quantile(others.min(1), quantile))


def farthest(rows: np.ndarray, points: np.ndarray, count: int, least: float) -> np.ndarray:
    """The points, and up to `count` rows, each the farthest from those before it."""
    squares, norms = distances(rows, points).min(1) ** 2, np.sum(rows**2, 1)
    chosen: list[int] = []
    while len(chosen) < count and squares.max() > least**2 + 1e-12 * (1 + norms.max()):
        chosen.append(int(squares.argmax()))
        squares = np.minimum(squares, norms - 2 * rows @ rows[chosen[-1]] + norms[chosen[-1]])
    return np.r_[points, rows[chosen]]


def matern(distance: np.ndarray) -> np.ndarray:
    """Matérn-3/2: `(1 + √3 r) exp(-√3 r)`."""
    exponent = -ROOT_THREE * distance
    return (1 - exponent) * np.exp(exponent)


def learn_relevance(
    rows: np.ndarray, targets: np.ndarray, weight: np.ndarray, groups: np.ndarray, steps: int
) -> tuple[np.ndarray, float]:
    """A factor `[C]` for each column, and the noise over the signal, by an exact GP's evidence.

    Columns with the same number in `groups` share a factor, whose log has a Student's t prior.
    Each of the `targets` `[N, K]` has its own signal, which is at its best throughout.
    """
    count, targets = len(rows), targets - targets.mean(0)

    def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
        scaled, noise = rows * np.exp(logs[groups]), np.exp(logs[-1]) / weight[:, 0]
        exponent = -ROOT_THREE * distances(scaled, scaled)
        decay = np.exp(exponent)
        factor, failed = lapack.dpotrf((1 - exponent) * decay + np.diag(noise), lower=True)
        if failed:
            return 1e6, np.zeros_like(logs)
        inverse = lapack.dpotri(factor, lower=True)[0]
        inverse += np.tril(inverse, -1).T
        solved = inverse @ targets
        fit = np.sum(targets * solved, 0) + 1e-12
        value = count * np.log(fit).mean() + 2 * np.log(np.diag(factor)).sum()
        by_entry = inverse - solved * (count / fit / len(fit)) @ solved.T  # d value / d K
        pull = by_entry * decay
        by_column = 6 * (np.sum(scaled * (pull @ scaled), 0) - pull.sum(1) @ scaled**2)
        away = logs[:-1] ** 2 / _PRIOR_DEGREES
        by_group = np.bincount(groups, by_column) + 2 * logs[:-1] / (1 + away)
        gradient = np.r_[by_group, np.diag(by_entry) @ noise]
        return (value + _PRIOR_DEGREES * np.log1p(away).sum()) / count, gradient / count

    logs = np.r_[np.zeros(groups.max() + 1), _LOG_RIDGE_START]
    if steps:
        bounds = [*(len(logs) - 1) * [_LOG_FACTOR_RANGE], _LOG_RIDGE_RANGE]
        options = {"maxfun": steps, "ftol": 1e-4}
        logs = optimize.minimize(cost, logs, jac=True, bounds=bounds, options=options).x
    return np.exp(logs[groups]), float(np.exp(logs[-1]))
