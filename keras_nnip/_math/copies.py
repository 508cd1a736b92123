"""Finds rows that are copies of others, though rounded or jittered.

A row's copies are its neighbours below a gap in the distances to them: in `D` dimensions, chance
leaves a gap of ratio `g` above the `j` nearest with probability `g^(-jD)`.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from keras_nnip._math.recipe import Recipe
from keras_nnip._math.rows import Rows

EXACT = 1e-6  # a distance that is only rounding
_WIDTH = 16
_NEIGHBOURS = 24
_BLOCK = 512
# Targets that tie less often than this are taken for continuous, so a tie betrays a copy.
_RARE_TIES = 0.01


class Space(NamedTuple):
    """Standardised inputs and targets, each projected onto at most `_WIDTH` directions."""

    centres: tuple[np.ndarray, ...]
    maps: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, rows: Rows, with_targets: bool) -> "Space":
        parts, maps = [np.asarray(p) for p in (rows.inputs, rows.target)[: 1 + with_targets]], []
        for part in parts:
            sd, width = part.std(0, dtype=float), part.shape[1]
            axes = np.eye(width)
            if width > _WIDTH:
                axes = np.random.default_rng(0).normal(size=(width, _WIDTH)) / np.sqrt(width)
            maps.append(axes / np.where(sd > 0, sd, np.inf)[:, None])
        return cls(tuple(part.mean(0, dtype=float) for part in parts), tuple(maps))

    def __call__(self, rows: Rows) -> np.ndarray:
        parts = zip((rows.inputs, rows.target), self.centres, self.maps, strict=False)
        return np.hstack([(np.asarray(part) - centre) @ axes for part, centre, axes in parts])


def _squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (
        np.c_[-2 * a, np.sum(a * a, 1), np.ones(len(a))]
        @ np.c_[b, np.ones(len(b)), np.sum(b * b, 1)].T
    )


class Neighbours(NamedTuple):
    rows: np.ndarray  # [N, k], nearest first
    distance: np.ndarray  # [N, k]
    is_copy: np.ndarray  # [N, k]

    @classmethod
    def of(cls, recipe: Recipe, queries: np.ndarray, rows: np.ndarray, among: bool) -> "Neighbours":
        """With `among`, the queries are the first rows, and none is its own neighbour."""
        count, found = min(_NEIGHBOURS, len(rows) - among), []
        for start in range(0, len(queries), _BLOCK):
            squares = _squared_distances(queries[start : start + _BLOCK], rows)
            if among:
                np.fill_diagonal(squares[:, start:], np.inf)
            found.append(np.argpartition(squares, max(count - 1, 0))[:, :count].copy())
        index = np.concatenate(found)
        index = np.take_along_axis(
            index, np.linalg.norm(rows[index] - queries[:, None], axis=2).argsort(), 1
        )
        apart = np.abs(rows[index] - queries[:, None])
        lengths = np.linalg.norm(apart, axis=2)
        gap = (
            np.c_[lengths[:, 1:], np.zeros((len(index), min(count, 1)))] > recipe.copy_gap * lengths
        )
        gap &= apart.max(2) <= recipe.copy_reach
        below_a_gap = np.logical_or.accumulate(gap[:, ::-1], 1)[:, ::-1]
        return cls(index, lengths, below_a_gap | (lengths < EXACT))


def counts_within(queries: np.ndarray, radius: float, rows: np.ndarray) -> np.ndarray:
    """How many of the rows lie within `radius` of each query."""
    blocks = (rows[start : start + _BLOCK] for start in range(0, len(rows), _BLOCK))
    near = (np.sum(_squared_distances(queries, block) <= radius**2, 1) for block in blocks)
    return sum(near, np.zeros(len(queries)))


def _codes(values: np.ndarray) -> np.ndarray:
    """A number for each row, the same for equal ones."""
    return np.unique(
        values @ np.random.default_rng(0).uniform(1, 2, values.shape[1]), return_inverse=True
    )[1]


def augmented_groups(recipe: Recipe, rows: Rows, regression: bool) -> np.ndarray | None:
    """A group for each row, if most rows have jittered copies with the very same target."""
    labels = _codes(np.asarray(rows.target, float))
    sizes = np.bincount(labels)
    # Without a pair of equal targets there is nothing to look for, which is the usual case.
    if rows.size <= _NEIGHBOURS or np.mean(sizes[labels] > 1) < recipe.augmented_share:
        return None
    points, rare = (
        Space.of(rows, with_targets=False)(rows),
        regression and np.sum(sizes**2.0) < _RARE_TIES * rows.size**2,
    )

    def links(count: int) -> tuple[np.ndarray, np.ndarray]:
        near = Neighbours.of(recipe, points[:count], points, among=True)
        same = labels[near.rows] == labels[:count, None]
        # A tie in a continuous target needs no gap, only to be the nearest rows of all.
        return near.rows, same & near.is_copy | (rare & np.logical_and.accumulate(same, 1))

    if links(_BLOCK)[1].any(1).mean() < recipe.augmented_share:
        return None
    index, linked = links(rows.size)
    pairs = np.nonzero(linked)[0], index[linked]
    graph = sparse.coo_array((np.ones(len(pairs[0])), pairs), (rows.size, rows.size))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def recur_by_nature(rows: Rows) -> bool:
    """Whether the inputs take so few values that different cases share them."""
    inputs = np.asarray(rows.inputs, float)[:, :128]
    distinct = _codes(np.asarray(rows.inputs, float)).max() + 1
    if distinct < max(0.9 * rows.size, 30):
        return True
    if max(len(np.unique(column)) for column in inputs.T) > 0.9 * distinct:
        return False
    codes = _codes(np.r_[inputs, np.random.default_rng(0).permuted(inputs, axis=0)])
    return bool(np.isin(codes[rows.size :], codes[: rows.size]).mean() > 0.2)
