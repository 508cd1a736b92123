"""Keeps one odd row from ruling a fit."""

import numpy as np
import tensorflow as tf

from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows
from keras_nnip._core.types import Array


def robust_weights(errors: Array) -> np.ndarray:
    """Weights `[N, 1]` under which no row's squared error counts for far more than the others'.

    They are 1, except for the few largest errors, if those stand far above all the rest.
    """
    sizes = np.abs(errors)
    sizes = np.max(sizes / (np.quantile(sizes, 0.9, axis=0) + 1e-100), 1, keepdims=True)
    odd = min(max(RECIPE.rows.lone, int(RECIPE.shares.tail * len(sizes))), len(sizes) // 4)
    limit = RECIPE.common.gap * np.sort(sizes[:, 0])[-1 - odd]
    return (limit / np.maximum(sizes, limit)) ** 2 if limit else np.ones_like(sizes)


def robustly_weighted(rows: Rows) -> Rows:
    """The rows with `robust_weights` for the network's errors. Their mean weight is about 1."""
    weight = rows.relative_weight() * robust_weights(rows.target - rows.mean)
    return rows._replace(weight=tf.constant(weight))
