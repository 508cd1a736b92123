"""Tells wild values, such as typing slips and sentinels, from a heavy tail.

In a Pareto tail of index `α`, the gap below the `k` largest distances obeys
`k α log(d_k / d_{k+1}) ~ Exp(1)`. Wild values lie above a gap that no such tail would leave.
"""

from typing import NamedTuple

import numpy as np

from keras_nnip._math.recipe import Recipe
from keras_nnip._math.rows import Rows

# A Normal's tail has about this index, and an estimate above it is chance.
_LARGEST_INDEX = 5.0
_LEAST_BULK = 10
_FEW_INPUTS = 5
# A gap this wide needs no test: for columns of a few values, and for rows outside the sample.
_PLAIN_GAP = 30.0
# In more of a layer's outputs than this, only a row's length is judged.
_WIDE = 256


def _radius(
    descending: np.ndarray, most: int, evidence: float, least_gap: float, few: int
) -> float:
    """The distance beyond which values are wild, from one column's positive distances.

    More than a `few` different values above a modest gap are a segment of the data.
    """
    gaps = descending[:-1][:most] / descending[1:][:most]
    for k in np.flatnonzero(gaps > least_gap)[::-1] + 1:
        bulk = descending[k:]
        if len(bulk) < max(_LEAST_BULK, k):
            continue
        tail = np.log(bulk[: max(_LEAST_BULK, len(bulk) // 10)])
        index = 1 / max(np.mean(tail - tail[-1]), 1 / _LARGEST_INDEX)  # Hill's estimate
        testable = len(np.unique(bulk)) >= _LEAST_BULK or gaps[k - 1] > _PLAIN_GAP
        segment = gaps[k - 1] < _PLAIN_GAP and len(np.unique(descending[:k])) > few
        if testable and not segment and k * index * np.log(gaps[k - 1]) > evidence:
            return bulk[0] * min(np.sqrt(gaps[k - 1]), _PLAIN_GAP)
    return _PLAIN_GAP * descending[0]


def _radii(recipe: Recipe, distances: np.ndarray, few: int) -> np.ndarray:
    """One for each column. Distances of 0, as in a sparse column, say nothing of its tail."""
    most = max(1, int(recipe.most_wild_share * len(distances)))
    ordered = np.sort(distances.T)[:, ::-1]
    enough = np.count_nonzero(ordered, 1) >= _LEAST_BULK
    radii = np.where(enough, _PLAIN_GAP * ordered[:, 0], np.inf)
    top = ordered[:, : most + 1]
    gapped = (top[:, :-1] > recipe.least_wild_gap * top[:, 1:]) & (top[:, 1:] > 0)
    evidence = recipe.wild_evidence + np.log(len(ordered))
    for j in np.flatnonzero(enough & gapped.any(1)):
        radii[j] = _radius(ordered[j][ordered[j] > 0], most, evidence, recipe.least_wild_gap, few)
    return radii


class Limits(NamedTuple):
    """A target is wild if it is both far from the network's prediction and outside the rest."""

    ids: int  # the first inputs, which are not judged
    centre: np.ndarray  # [d]
    by_length: bool
    input_radius: np.ndarray  # [d], or [1] by length
    residual_radius: np.ndarray  # [K], or [0] for labels
    low: np.ndarray  # [K]
    high: np.ndarray  # [K]

    @classmethod
    def of(cls, recipe: Recipe, rows: Rows, ids: int, raw: bool, regression: bool) -> "Limits":
        inputs, nothing = np.asarray(rows.inputs)[:, ids:], np.zeros(0)
        by_length = not raw and inputs.shape[1] > _WIDE
        centre = np.zeros(1) if by_length else np.median(inputs, 0)
        limits = cls(ids, centre, by_length, nothing, nothing, nothing, nothing)
        limits = limits._replace(input_radius=_radii(recipe, limits.distances(rows), _FEW_INPUTS))
        if not regression:
            return limits
        tame = ~limits.wild(rows)[0].any(1)
        if not tame.any():
            return limits
        target, mean = (np.asarray(column, float)[tame] for column in (rows.target, rows.mean))
        # Where most targets are one value, as with claims, the others are the population.
        residuals = np.abs(target - mean) * (target != np.median(target, 0))
        radius = _radii(recipe, residuals, len(residuals))
        kept = np.where(residuals <= radius, target, np.median(target, 0))
        return limits._replace(residual_radius=radius, low=kept.min(0), high=kept.max(0))

    def distances(self, rows: Rows) -> np.ndarray:
        centred = np.asarray(rows.inputs)[:, self.ids :] - self.centre
        if self.by_length:
            return np.linalg.norm(centred, axis=1, keepdims=True)
        return np.abs(centred)

    def flagrant(self, rows: Rows) -> bool:
        """Whether an input lies above a gap so wide that it can hardly be a real extreme."""
        return bool(np.any(self.distances(rows) > np.sqrt(_PLAIN_GAP) * self.input_radius))

    def wild(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Booleans for the inputs and for the targets. A row with wild inputs has no others."""
        inputs = self.distances(rows) > self.input_radius
        width = len(self.residual_radius)
        target, mean = (np.asarray(column)[:, :width] for column in (rows.target, rows.mean))
        outside = (target < self.low) | (target > self.high)
        targets = outside & (np.abs(target - mean) > self.residual_radius)
        return inputs, targets & ~inputs.any(1, keepdims=True)
