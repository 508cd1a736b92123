"""Finds copies of training rows, though rounded or jittered, among those and validation rows.

A row's copies are its neighbours below a gap in the distances to them: in `D` dimensions, chance
leaves a gap of ratio `g` above the `j` nearest with probability `g^(-jD)`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from keras_nnip._core.distances import BLOCK, nearest_rows, squared_distances
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.repeats import codes
from keras_nnip._core.rows import Rows, row_keys
from keras_nnip._gp.problem import Problem

_EXACT = 1e-6  # a distance that is only rounding
# Sums a function of rows over all the training data, which takes one more pass.
SumOverRows = Callable[[Callable[[Rows], np.ndarray]], np.ndarray]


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
    """Merges jittered copies into heavier rows. Apart, they would seem to show no noise."""
    sample = problem.training.merged()
    # Equal real targets can betray a copy, where equal labels cannot.
    regression = problem.setup.likelihood.regressed(sample.rows).target.shape[1] > 0
    groups = augmented_groups(sample.rows, regression)
    if groups is None:
        return problem
    merged = sample.merged(groups)
    count = round(sample.distinct * (1 - merged.rows.size / sample.rows.size))
    return replace(problem, training=merged, notes={**problem.notes, "near_copies": count})


def _counts_within(queries: np.ndarray, radius: float, rows: np.ndarray) -> np.ndarray:
    """How many of the rows lie within `radius` of each query."""
    blocks = (rows[start : start + BLOCK] for start in range(0, len(rows), BLOCK))
    near = (np.sum(squared_distances(queries, block) <= radius**2, 1) for block in blocks)
    return sum(near, np.zeros(len(queries)))


def _beyond_chance(hits: np.ndarray, rate: float, judged: float) -> bool:
    """Whether the hits exceed a `rate` that was itself estimated, from `judged` rows."""
    size, rate = len(hits), min(rate + 1 / (judged + 1), 1)
    # Those rows' repeats come in pairs, which doubles the estimate's variance.
    error = np.sqrt(size * rate * (1 - rate) * (1 + 2 * size / (judged + 1)))
    return bool(hits.sum() > size * rate + RECIPE.common.surprise * error + 1)


def _radius_of_near_copies(
    problem: Problem, space: Space, queries: np.ndarray, unexplained: float
) -> float | None:
    """How far a leaked copy may lie from its training row, or None if no such have leaked.

    The training rows that came once show how many `queries` would lie beside one by chance.
    """
    training, gap = problem.training, RECIPE.common.gap
    if not len(queries):
        return None
    first = np.sort(np.unique(training.rows.key, return_index=True)[1])
    alone = training.copies()[first] == 1
    known = space(training.rows)[np.r_[first[alone], first[~alone]]]
    judged, own = min(alone.sum(), RECIPE.rows.judged), 0.0
    if judged:
        own = Neighbours.of(known[:judged], known, among=True).is_copy.any(1).mean()
    # Rows on a grid are never near each other, but a fresh one often falls near one of them.
    on_a_grid = np.pi * gap ** -float(training.rows.inputs.shape[1])
    found = Neighbours.of(queries[: RECIPE.rows.judged], known, among=False)
    hits = found.is_copy[:, 0]
    if not _beyond_chance(hits, max(own, on_a_grid) + unexplained, judged):
        return None
    # The copies that were found tell how far one lies from its row.
    return gap * float(np.median(found.distance[hits, 0]))


def without_leaks(problem: Problem, total: SumOverRows) -> Problem:
    """Drops leaked validation rows, but for as many repeats as the training rows' rate explains."""
    training, validation = problem.training, problem.validation
    if validation is None:
        return problem
    rows, rate, width = validation.rows, training.repeat_rate(), training.rows.target.shape[1]
    alike = width == rows.target.shape[1]
    key = (
        rows.key if width else row_keys(rows.inputs, rows.target[:, :0], problem.network.raw_inputs)
    )
    repeats = training.tally.find(key)[0] > 0
    space = Space.of(training.rows, with_targets=alike)
    queries = space(rows)
    # Labels in another form change the keys, so natural repeats then look like near-copies.
    radius = _radius_of_near_copies(problem, space, queries[~repeats], rate * (width and not alike))
    hits = repeats[training.tally.judges(key)]
    if radius is None and not _beyond_chance(hits, rate, training.tally.counted.sum()):
        return problem
    reach = (radius or 0) + 1e-5
    leaked = repeats | (np.asarray(total(lambda r: _counts_within(queries, reach, space(r)))) > 0)
    natural = int(np.sum(~leaked) * rate / max(1 - rate, 1 / training.seen))
    leaked[np.flatnonzero(repeats)[: natural * (radius is None)]] = False
    rest = validation.narrowed(rows.take(np.flatnonzero(~leaked)))._replace(totals=None)
    notes = {"leaked_rows": validation.seen - rest.seen, "all_copies": not rest.seen}
    return replace(
        problem, validation=rest if rest.seen else None, notes={**problem.notes, **notes}
    )
