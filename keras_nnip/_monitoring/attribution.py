"""Each of the kernel's inputs' share in why a row is unusual.

`shareⱼ ∝ sⱼ (1/d + |gⱼ| / Σ|g|)`. The surprise `sⱼ` says how far the column is from what the others
imply, and finds it even where the network ignores it. `gⱼ` is the novelty's gradient, integrated
from the average row to this one, and says how much the novelty depends on it.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from keras_nnip._core.layout import Blocks
from keras_nnip._gp.categories import Slot
from keras_nnip._sketch.pca import PCA

_STEPS = 6
_NEW_CATEGORY = 6.0**2  # it counts as a number that is 6 sd off


def usual_rows(blocks: Blocks, ids: int) -> PCA | None:
    """A format 1 file has only each column's centre and scale, and those only under "full"."""
    if blocks["columns"].each.rows:
        return blocks["columns"].arrays().pca
    if (metric := blocks["process"].features.metric) is None:
        return None
    centre, scale = (np.pad(value, (ids, 0)) for value in (metric.centre, metric.scale))
    return PCA(centre, scale, np.zeros((len(centre), 0)), np.ones(1))


def normalised(values: np.ndarray) -> np.ndarray:
    """Rows that sum to 1. One of all zeros is shared evenly."""
    values = np.where(values.any(1, keepdims=True), values, 1)
    return values / values.sum(1, keepdims=True)


def finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0)


def _integrated(
    gradient: Callable[[np.ndarray], np.ndarray],
    inputs: np.ndarray,
    way: np.ndarray,
    length: np.ndarray,
) -> np.ndarray:
    """The steps grow with the distance, since the novelty of a far row has long been flat."""
    ends = np.expm1(np.linspace(0, 1, _STEPS + 1)[:, None, None] * np.log1p(length)) / length
    start = inputs - way
    steps = pairwise(ends)
    return way * sum(finite(gradient(start + (a + b) / 2 * way)) * (b - a) for a, b in steps)


def blame(
    usual: PCA,
    blocks: Blocks,
    slots: Sequence[Slot],
    gradient: Callable[[np.ndarray], np.ndarray],
    inputs: np.ndarray,
) -> np.ndarray:
    """`[N, d]`, not negative, and larger for a more unusual row. NaN or infinity takes it all."""
    broken = ~np.isfinite(inputs)
    inputs = np.where(broken, usual.centre, inputs)
    way = (inputs - usual.centre) * (usual.scale > 0)
    length = np.abs(way * usual.scale).max(1, keepdims=True) + 1e-9
    pull = normalised(np.abs(_integrated(gradient, inputs, way, length)))
    found = usual.surprise(inputs) * (pull + 1 / inputs.shape[1])
    for i, slot in enumerate(slots):
        unseen = np.asarray(blocks["process"].features.categories.unseen)[slot.vocabulary]
        found[:, i] = _NEW_CATEGORY * unseen.take(inputs[:, i].astype(int), mode="clip")
    return np.where(broken.any(1, keepdims=True), 1e30 * broken, found)
