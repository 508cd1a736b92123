"""Finds validation rows that repeat training rows more often than those repeat each other."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from keras_nnip._core.distances import BLOCK, squared_distances
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows, row_keys
from keras_nnip._gp.problem import Problem
from keras_nnip._screening.copies import Neighbours, Space

# Sums a function of rows over all the training data, which takes one more pass.
SumOverRows = Callable[[Callable[[Rows], np.ndarray]], np.ndarray]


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
    """Drops leaked validation rows. As many repeats stay as the training rows' own rate explains."""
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
