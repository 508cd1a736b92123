"""Euclidean distances between rows."""

import numpy as np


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
