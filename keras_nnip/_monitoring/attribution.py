"""Shares the blame for an unusual row among the kernel's inputs.

`shareⱼ ∝ sⱼ (1/d + |gⱼ| / Σ|g|)`. The surprise `sⱼ` says how far the column is from what the others
imply, and finds it even where the network ignores it. `gⱼ` is the novelty's gradient, integrated
from the average row to this one, and says how much the novelty depends on it.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from keras_nnip._core.layout import Blocks
from keras_nnip._sketch.pca import PCA

_STEPS = 6
_NEW_CATEGORY = 6.0**2  # A new category is as surprising as a number that is 6 sd off.


def usual_rows(blocks: Blocks, ids: int) -> PCA | None:
    """The training rows' PCA. Format 1 kept only a centre and scale, and only under "full"."""
    if blocks["columns"].each.rows:
        return blocks["columns"].arrays().pca
    if (metric := blocks["process"].features.metric) is None:
        return None
    centre, scale = (np.pad(value, (ids, 0)) for value in (metric.centre, metric.scale))
    return PCA(centre, scale, np.zeros((len(centre), 0)), np.ones(1))


def normalised(values: np.ndarray) -> np.ndarray:
    """Scales each row to sum to 1. A row of zeros gets equal shares."""
    values = np.where(values.any(1, keepdims=True), values, 1)
    return values / values.sum(1, keepdims=True)


def finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0)


def blame(
    usual: PCA,
    unseen: list[np.ndarray],
    gradient: Callable[[np.ndarray], np.ndarray],
    inputs: np.ndarray,
) -> np.ndarray:
    """`[N, d]`, not negative, and larger for a more unusual row. NaN or infinity takes it all.

    `unseen` marks the new ids of each column that has ids. `gradient` is the novelty's.
    """
    broken = ~np.isfinite(inputs)
    inputs = np.where(broken, usual.centre, inputs)
    path = (inputs - usual.centre) * (usual.scale > 0)
    length = np.abs(path * usual.scale).max(1, keepdims=True) + 1e-9
    # The steps grow along the path, since the novelty is flat far from the data.
    ends = np.expm1(np.linspace(0, 1, _STEPS + 1)[:, None, None] * np.log1p(length)) / length
    start, steps = inputs - path, pairwise(ends)
    integral = path * sum(finite(gradient(start + (a + b) / 2 * path)) * (b - a) for a, b in steps)
    found = usual.surprise(inputs) * (normalised(np.abs(integral)) + 1 / inputs.shape[1])
    for i, is_new in enumerate(unseen):
        found[:, i] = _NEW_CATEGORY * is_new.take(inputs[:, i].astype(int), mode="clip")
    return np.where(broken.any(1, keepdims=True), 1e30 * broken, found)
