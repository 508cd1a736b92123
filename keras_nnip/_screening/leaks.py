"""Finds validation rows that repeat training rows more often than those repeat each other."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from keras_nnip._core.distances import BLOCK, squared_distances
from keras_nnip._core.recipe import CopyRecipe
from keras_nnip._core.rows import Rows, row_keys
from keras_nnip._gp.problem import Problem
from keras_nnip._screening.copies import Neighbours, Space

# Sums a function of rows over all the training data, which takes one more pass.
SumOverRows = Callable[[Callable[[Rows], Any]], Any]


def _counts_within(queries: np.ndarray, radius: float, rows: np.ndarray) -> np.ndarray:
    """How many of the rows lie within `radius` of each query."""
    blocks = (rows[start : start + BLOCK] for start in range(0, len(rows), BLOCK))
    near = (np.sum(squared_distances(queries, block) <= radius**2, 1) for block in blocks)
    return sum(near, np.zeros(len(queries)))


def _beyond_chance(recipe: CopyRecipe, hits: np.ndarray, rate: float, judged: float) -> bool:
    """The `rate` is itself an estimate, from `judged` rows whose repeats come in pairs."""
    size, rate = len(hits), min(rate + 1 / (judged + 1), 1)
    error = np.sqrt(size * rate * (1 - rate) * (1 + 2 * size / (judged + 1)))
    return bool(hits.sum() > size * rate + recipe.surprise * error + 1)


def _radius_of_near_copies(
    problem: Problem, space: Space, queries: np.ndarray, unexplained: float
) -> float | None:
    """If too many `queries` lie beside a training row. Rows that came once tell how many would."""
    recipe, training = problem.recipe.copies, problem.training
    if not len(queries):
        return None
    first = np.sort(np.unique(training.rows.key, return_index=True)[1])
    alone = training.copies()[first] == 1
    known = space(training.rows)[np.r_[first[alone], first[~alone]]]
    judged, own = min(alone.sum(), recipe.judged_rows), 0.0
    if judged:
        own = Neighbours.of(recipe, known[:judged], known, among=True).is_copy.any(1).mean()
    # Rows on a grid are never near each other, but a fresh one often falls near one of them.
    on_a_grid = np.pi * recipe.copy_gap ** -float(training.rows.inputs.shape[1])
    found = Neighbours.of(recipe, queries[: recipe.judged_rows], known, among=False)
    hits = found.is_copy[:, 0]
    if not _beyond_chance(recipe, hits, max(own, on_a_grid) + unexplained, judged):
        return None
    # The copies that were found tell how far one lies from its row.
    return recipe.leak_radius * float(np.median(found.distance[hits, 0]))


def without_leaks(problem: Problem, total: SumOverRows) -> Problem:
    """If there is a leak, only as many repeats stay as the training rows' own rate explains."""
    recipe, training, validation = problem.recipe.copies, problem.training, problem.validation
    if validation is None:
        return problem
    rows, rate, width = validation.rows, training.repeat_rate(), training.rows.target.shape[1]
    alike = width == rows.target.shape[1]
    key = (
        rows.key if width else row_keys(rows.inputs, rows.target[:, :0], problem.network.raw_inputs)
    )
    repeats = training.tally.find(key)[0] > 0
    space = Space.of(recipe, training.rows, with_targets=alike)
    queries = space(rows)
    # Labels in another form change the keys, so natural repeats then look like near-copies.
    radius = _radius_of_near_copies(problem, space, queries[~repeats], rate * (width and not alike))
    hits = repeats[training.tally.judges(key)]
    if radius is None and not _beyond_chance(recipe, hits, rate, training.tally.counted.sum()):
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
