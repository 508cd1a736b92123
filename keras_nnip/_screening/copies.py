"""Finds rows that are copies of others, though rounded or jittered.

A row's copies are its neighbours below a gap in the distances to them: in `D` dimensions, chance
leaves a gap of ratio `g` above the `j` nearest with probability `g^(-jD)`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from keras_nnip._core.distances import BLOCK, nearest_rows
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.repeats import codes
from keras_nnip._core.rows import Rows
from keras_nnip._gp.problem import Problem

_EXACT = 1e-6  # a distance that is only rounding


class Space(NamedTuple):
    """Standardised inputs and targets, each projected onto a few directions."""

    centres: tuple[np.ndarray, ...]
    maps: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, rows: Rows, with_targets: bool) -> "Space":
        parts, maps = [np.nan_to_num(p) for p in (rows.inputs, rows.target)[: 1 + with_targets]], []
        for part in parts:
            sd, width = part.std(0, dtype=float), part.shape[1]
            axes, most = np.eye(width), RECIPE.common.most_columns
            if width > most:
                axes = np.random.default_rng(0).normal(size=(width, most)) / np.sqrt(width)
            maps.append(axes / np.where(sd > 0, sd, np.inf)[:, None])
        return cls(tuple(part.mean(0, dtype=float) for part in parts), tuple(maps))

    def __call__(self, rows: Rows) -> np.ndarray:
        parts = zip((rows.inputs, rows.target), self.centres, self.maps, strict=False)
        return np.hstack([(np.nan_to_num(part) - centre) @ axes for part, centre, axes in parts])


class Neighbours(NamedTuple):
    rows: np.ndarray  # [N, k], nearest first
    distance: np.ndarray  # [N, k]
    is_copy: np.ndarray  # [N, k]

    @classmethod
    def of(cls, queries: np.ndarray, rows: np.ndarray, among: bool) -> "Neighbours":
        """With `among`, the queries are the first rows, and none is its own neighbour."""
        count = min(RECIPE.rows.least, len(rows) - among)
        index = nearest_rows(queries, rows, count, among)
        apart = np.abs(rows[index] - queries[:, None])
        lengths = np.linalg.norm(apart, axis=2)
        next_lengths = np.c_[lengths[:, 1:], np.zeros((len(index), min(count, 1)))]
        gap = next_lengths > RECIPE.common.gap * lengths
        gap &= apart.max(2) <= RECIPE.screening.copy_reach
        below_a_gap = np.logical_or.accumulate(gap[:, ::-1], 1)[:, ::-1]
        return cls(index, lengths, below_a_gap | (lengths < _EXACT))


def augmented_groups(rows: Rows, regression: bool) -> np.ndarray | None:
    """A group for each row, if most rows have jittered copies with the very same target."""
    recipe, labels = RECIPE.screening, codes(np.nan_to_num(rows.target))
    sizes = np.bincount(labels)
    # Without a pair of equal targets there is nothing to look for, which is the usual case.
    if rows.size <= RECIPE.rows.least or np.mean(sizes[labels] > 1) < recipe.augmented_share:
        return None
    points = Space.of(rows, with_targets=False)(rows)
    inputs = np.asarray(rows.inputs)
    sds = inputs.std(0) + 1e-30
    rare = regression and np.sum(sizes**2.0) < RECIPE.shares.rare * rows.size**2

    def links(count: int) -> tuple[np.ndarray, np.ndarray]:
        near = Neighbours.of(points[:count], points, among=True)
        same = labels[near.rows] == labels[:count, None]
        # Rows that share one of many one-hot categories lie below a gap too. But they differ by
        # much in their few other columns, which a projection hides.
        farthest = near.rows[range(len(same)), np.maximum(near.is_copy.sum(1) - 1, 0)]
        apart = (inputs[:count] - inputs[farthest]) / sds
        close = np.sum(apart**2, 1) <= recipe.copy_reach**2 * np.count_nonzero(apart, 1)
        # Nearest rows with the same continuous target are copies, even without a gap.
        tied = rare & np.logical_and.accumulate(same, 1)
        return near.rows, same & near.is_copy & close[:, None] | tied

    if links(BLOCK)[1].any(1).mean() < recipe.augmented_share:
        return None
    index, linked = links(rows.size)
    pairs = np.nonzero(linked)[0], index[linked]
    graph = sparse.coo_array((np.ones(len(pairs[0])), pairs), (rows.size, rows.size))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def with_near_copies_merged(problem: Problem) -> Problem:
    """Merges jittered copies into heavier rows. Apart, they would seem to prove there is no noise."""
    sample = problem.training.merged()
    # Equal real targets can betray a copy, where equal labels cannot.
    regression = problem.setup.likelihood.regressed(sample.rows).target.shape[1] > 0
    groups = augmented_groups(sample.rows, regression)
    if groups is None:
        return problem
    merged = sample.merged(groups)
    count = round(sample.distinct * (1 - merged.rows.size / sample.rows.size))
    return replace(problem, training=merged, notes={**problem.notes, "near_copies": count})
