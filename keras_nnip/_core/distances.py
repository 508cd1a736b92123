"""Euclidean distances between rows."""

import numpy as np
import tensorflow as tf

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.linalg import squared_norm

BLOCK = 512  # of rows, whose distances to all others are held at once


def squared_distances(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The squared distance `[N, M]` from each row to each point. The fits use this NumPy form."""
    squares = rows @ (-2 * points.T)
    squares += np.sum(rows**2, 1)[:, None]
    squares += np.sum(points**2, 1)
    return np.maximum(squares, 0, out=squares)


def distances(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    squares = squared_distances(rows, points)
    return np.sqrt(squares, out=squares)


def squared_distance_matrix(
    rows: tf.Tensor, points: tf.Tensor, factor: float = 1, added: tf.Tensor | float = 0
) -> tf.Tensor:
    """`factor (|row - point|² + added)`, on the device. Rounding may leave it a little below 0.

    It is a single product, since each further pass over `[N, M]` would cost as much again.
    """
    norms = squared_norm(points) + added
    left = tf.concat([rows, squared_norm(rows), tf.ones_like(rows[:, :1])], 1)
    right = factor * tf.concat([-2 * points, tf.ones_like(norms), norms], 1)
    return matmul(left, tf.transpose(right))


def usual_distances(apart: np.ndarray) -> np.ndarray:
    """How far each row would be from its nearest point if it were new, given distances `[N, M]`.

    A point was made from the row that is nearest to it, so it does not count for that one.
    """
    most = apart.max()
    return apart.min(1, where=apart > apart.min(0) + 1e-6 * (1 + most), initial=most)


def farthest(rows: np.ndarray, points: np.ndarray, count: int, least: float) -> np.ndarray:
    """The places of up to `count` rows, each the farthest from the points and those before it."""
    squares, norms = squared_distances(rows, points).min(1), np.sum(rows**2, 1)
    limit, chosen = least**2 + 1e-12 * (1 + norms.max()), list[int]()
    while len(chosen) < count and squares[place := int(squares.argmax())] > limit:
        chosen.append(place)
        squares = np.minimum(squares, norms - rows @ (2 * rows[place]) + norms[place])
    return np.array(chosen, int)


def nearest_rows(queries: np.ndarray, rows: np.ndarray, count: int, among: bool) -> np.ndarray:
    """The places `[N, count]` of each query's nearest rows, nearest first.

    With `among`, the queries are the first of the rows, and none is its own neighbour.
    """
    found = []
    for start in range(0, len(queries), BLOCK):
        squares = squared_distances(queries[start : start + BLOCK], rows)
        if among:
            np.fill_diagonal(squares[:, start:], np.inf)
        found.append(np.argpartition(squares, max(count - 1, 0))[:, :count].copy())
    index = np.concatenate(found)
    order = np.linalg.norm(rows[index] - queries[:, None], axis=2).argsort()
    return np.take_along_axis(index, order, 1)
