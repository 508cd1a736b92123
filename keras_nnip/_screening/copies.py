"""Finds rows that are copies of others, though rounded or jittered.

A row's copies are its neighbours below a gap in the distances to them: in `D` dimensions, chance
leaves a gap of ratio `g` above the `j` nearest with probability `g^(-jD)`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import sparse

from keras_nnip._core.distances import squared_distances
from keras_nnip._core.recipe import CopyRecipe
from keras_nnip._core.rows import Rows, Sample
from keras_nnip._gp.problem import Problem

EXACT = 1e-6  # a distance that is only rounding
_BLOCK = 512

# Sums a function of rows over all the training data, which takes one more pass.
SumOverRows = Callable[[Callable[[Rows], Any]], Any]


class Space(NamedTuple):
    """Standardised inputs and targets, each projected onto a few directions."""

    centres: tuple[np.ndarray, ...]
    maps: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, recipe: CopyRecipe, rows: Rows, with_targets: bool) -> "Space":
        parts, maps = [np.asarray(p) for p in (rows.inputs, rows.target)[: 1 + with_targets]], []
        for part in parts:
            sd, width = part.std(0, dtype=float), part.shape[1]
            axes = np.eye(width)
            if width > recipe.directions:
                axes = np.random.default_rng(0).normal(size=(width, recipe.directions)) / np.sqrt(
                    width
                )
            maps.append(axes / np.where(sd > 0, sd, np.inf)[:, None])
        return cls(tuple(part.mean(0, dtype=float) for part in parts), tuple(maps))

    def __call__(self, rows: Rows) -> np.ndarray:
        parts = zip((rows.inputs, rows.target), self.centres, self.maps, strict=False)
        return np.hstack([(np.asarray(part) - centre) @ axes for part, centre, axes in parts])


class Neighbours(NamedTuple):
    rows: np.ndarray  # [N, k], nearest first
    distance: np.ndarray  # [N, k]
    is_copy: np.ndarray  # [N, k]

    @classmethod
    def of(
        cls, recipe: CopyRecipe, queries: np.ndarray, rows: np.ndarray, among: bool
    ) -> "Neighbours":
        """With `among`, the queries are the first rows, and none is its own neighbour."""
        count, found = min(recipe.neighbours, len(rows) - among), []
        for start in range(0, len(queries), _BLOCK):
            squares = squared_distances(queries[start : start + _BLOCK], rows)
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
    near = (np.sum(squared_distances(queries, block) <= radius**2, 1) for block in blocks)
    return sum(near, np.zeros(len(queries)))


def _codes(values: np.ndarray) -> np.ndarray:
    """A number for each row, the same for equal ones."""
    return np.unique(
        values @ np.random.default_rng(0).uniform(1, 2, values.shape[1]), return_inverse=True
    )[1]


def augmented_groups(recipe: CopyRecipe, rows: Rows, regression: bool) -> np.ndarray | None:
    """A group for each row, if most rows have jittered copies with the very same target."""
    labels = _codes(np.asarray(rows.target, float))
    sizes = np.bincount(labels)
    # Without a pair of equal targets there is nothing to look for, which is the usual case.
    if rows.size <= recipe.neighbours or np.mean(sizes[labels] > 1) < recipe.augmented_share:
        return None
    points = Space.of(recipe, rows, with_targets=False)(rows)
    rare = regression and np.sum(sizes**2.0) < recipe.rare_ties * rows.size**2

    def links(count: int) -> tuple[np.ndarray, np.ndarray]:
        near = Neighbours.of(recipe, points[:count], points, among=True)
        same = labels[near.rows] == labels[:count, None]
        # Nearest rows with the same continuous target are copies, even without a gap.
        return near.rows, same & near.is_copy | (rare & np.logical_and.accumulate(same, 1))

    if links(_BLOCK)[1].any(1).mean() < recipe.augmented_share:
        return None
    index, linked = links(rows.size)
    pairs = np.nonzero(linked)[0], index[linked]
    graph = sparse.coo_array((np.ones(len(pairs[0])), pairs), (rows.size, rows.size))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def recur_by_nature(recipe: CopyRecipe, rows: Rows) -> bool:
    """Whether the inputs take so few values that different cases share them."""
    inputs = np.asarray(rows.inputs, float)[:, :128]
    distinct = _codes(np.asarray(rows.inputs, float)).max() + 1
    if distinct < max(recipe.distinct_share * rows.size, recipe.distinct_inputs):
        return True
    if max(len(np.unique(column)) for column in inputs.T) > recipe.distinct_share * distinct:
        return False
    codes = _codes(np.r_[inputs, np.random.default_rng(0).permuted(inputs, axis=0)])
    return bool(np.isin(codes[rows.size :], codes[: rows.size]).mean() > recipe.shuffled_matches)


def _has_real_targets(problem: Problem) -> bool:
    """Equal ones can betray a copy, where equal labels cannot."""
    return problem.setup.likelihood.regressed(problem.training.rows).target.shape[1] > 0


def with_near_copies_merged(problem: Problem) -> Problem:
    """As `Sample` merges exact ones: apart, they would pass for proof that there is no noise."""
    sample = problem.training
    groups = augmented_groups(problem.recipe.copies, sample.rows, _has_real_targets(problem))
    if groups is None:
        return problem
    first = np.sort(np.unique(groups, return_index=True)[1])
    weight = np.bincount(groups, np.ravel(sample.rows.weight))[groups[first], None]
    rows = sample.rows.take(first)._replace(weight=tf.constant(weight, sample.rows.weight.dtype))
    notes = {**problem.notes, "near_copies": round((sample.rows.size - rows.size) / sample.share)}
    return replace(problem, training=sample._replace(rows=rows), notes=notes)


def _honest_repeats(recipe: CopyRecipe, sample: Sample, tied: float = 0.0) -> float:
    """The chance that a fresh row repeats a training row. `tied` of them have a jittered copy."""
    # Each repeat makes two rows that have a copy.
    rate = min(1.0, 2 * (1 - sample.distinct / sample.seen) + tied / sample.share)
    suspect = rate > recipe.honest_repeats and not recur_by_nature(recipe, sample.rows)
    return recipe.honest_repeats if suspect else rate


def _beyond_chance(recipe: CopyRecipe, hits: np.ndarray, rate: float) -> bool:
    expected = len(hits) * min(rate, 1)
    return bool(
        hits.sum() > expected + recipe.surprise * np.sqrt(expected * (1 - min(rate, 1))) + 1
    )


def without_leaks(problem: Problem, total: SumOverRows) -> Problem:
    """Drops the validation rows that repeat a training row, if more do than chance would give."""
    recipe, training, validation = problem.recipe.copies, problem.training, problem.validation
    notes = {**problem.notes, "natural_repeats": _honest_repeats(recipe, training)}
    if validation is None:
        return replace(problem, notes=notes)
    widths = training.rows.target.shape[1], validation.rows.target.shape[1]
    space = Space.of(recipe, training.rows, with_targets=widths[0] == widths[1])
    known, queries = space(training.rows), space(validation.rows)
    own = Neighbours.of(recipe, known[: recipe.judged_rows], known, among=True)
    target, tied = np.asarray(training.rows.target), np.zeros(len(own.rows), bool)
    if _has_real_targets(problem):
        tied = (own.is_copy & (target[own.rows] == target[: len(tied), None]).all(2)).any(1)
    # Rows on a grid are never near each other, but a fresh one often falls near one of them.
    on_a_grid = np.pi * recipe.copy_gap ** -float(training.rows.inputs.shape[1])
    near_by_chance = max(np.mean(own.is_copy.any(1) & ~tied), on_a_grid)
    rate = _honest_repeats(recipe, training, tied.mean()) * training.share
    found = Neighbours.of(recipe, queries[: recipe.judged_rows], known, among=False)
    hits = found.is_copy[:, 0]
    if not _beyond_chance(recipe, hits, rate + near_by_chance):
        hits = found.distance[:, 0] < EXACT
        if not _beyond_chance(recipe, hits, rate):
            return replace(problem, notes=notes)
    # The copies that were found tell how far one lies from its row.
    radius = recipe.leak_radius * float(np.median(found.distance[hits, 0])) + 1e-5
    leaked = np.asarray(total(lambda rows: counts_within(queries, radius, space(rows)))) > 0
    leaked[: len(hits)] |= hits
    rest = validation.narrowed(validation.rows.take(np.flatnonzero(~leaked)))
    notes |= {"leaked_rows": validation.seen - rest.seen, "all_copies": not rest.seen}
    return replace(problem, validation=rest if rest.seen else None, notes=notes)
