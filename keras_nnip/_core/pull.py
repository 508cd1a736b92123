"""Keeps one odd row from ruling a fit."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._core.recipe import WildRecipe
from keras_nnip._core.rows import Rows


def pull(recipe: WildRecipe, errors: Any) -> np.ndarray:
    """Weights `[N, 1]` under which no row's squared error counts for far more than all others'.

    They are 1 but for a few rows, and for those too unless they stand far above the rest.
    """
    sizes = np.abs(errors)
    sizes = np.max(sizes / (np.quantile(sizes, 0.9, axis=0) + 1e-100), 1, keepdims=True)
    odd = min(max(recipe.lone_rows, int(recipe.odd_share * len(sizes))), len(sizes) // 4)
    limit = recipe.most_pull * np.sort(sizes[:, 0])[-1 - odd]
    return (limit / np.maximum(sizes, limit)) ** 2 if limit else np.ones_like(sizes)


def with_bounded_pull(recipe: WildRecipe, rows: Rows) -> Rows:
    """By the network's errors. The weights have a mean of about 1."""
    weight = rows.relative_weight() * pull(recipe, rows.target - rows.mean)
    return rows._replace(weight=tf.constant(weight))
