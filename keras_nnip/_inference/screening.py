"""Before any step: sets wild values aside, merges near-copies, and drops leaked validation rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._likelihoods.protocol import Problem, Setup
from keras_nnip._math import copies
from keras_nnip._math.linalg import squared_norm
from keras_nnip._math.outliers import Limits
from keras_nnip._math.process import GaussianProcess
from keras_nnip._math.recipe import Recipe
from keras_nnip._math.rows import Rows, Sample

# Sums a function of rows over all the training data, which takes one more pass.
Total = Callable[[Callable[[Rows], Any]], Any]

_JUDGED_ROWS = 1024
# Of the rows: to set more aside is worth a warning, however mild their values.
_NOTICEABLE_SHARE = 0.01
# What is wild in any `update`: in the target's sds and the row's own, and as a multiple of the
# furthest inducing point's distance.
_ABSURD_TARGET, _ABSURD_ERROR, _ABSURD_INPUT = 100, 20, 200
# And in up to two rows of a small one, which cannot show a heavy tail. More rows are a change.
_FEW_ROWS, _LONE_ROWS, _LONE_TARGET, _LONE_ERROR = 100, 2, 6, 10


def _kept(rows: Rows, inputs: np.ndarray, targets: np.ndarray) -> tuple[Rows, np.ndarray]:
    """The rows with no wild value, and counts: of the other rows, then for each column."""
    dropped = inputs.any(1) | targets.any(1)
    counts = np.r_[dropped.sum(), inputs.sum(0), targets.sum(0)]
    return (rows.take(np.flatnonzero(~dropped)) if dropped.any() else rows), counts


def tame(limits: Limits, rows: Rows) -> tuple[Rows, np.ndarray]:
    return _kept(rows, *limits.wild(rows))


def _limits(recipe: Recipe, setup: Setup, raw: bool, rows: Rows) -> Limits:
    return Limits.of(recipe, rows, setup.layout.ids, raw, not setup.likelihood.classifies)


def places(counts: np.ndarray, limits: Limits, names: Any = None) -> dict[str, int]:
    """The counts of `tame` that are not 0, by where the values were."""
    width, outputs = len(limits.input_radius), len(limits.residual_radius)
    names = names if names and len(names) == width else range(width)
    labels = ["the inputs"] if limits.by_length else [f"input column {name!r}" for name in names]
    labels += ["the target"] if outputs == 1 else [f"target column {k}" for k in range(outputs)]
    return {label: int(count) for label, count in zip(labels, counts[1:], strict=True) if count}


def without_wild_values(problem: Problem) -> tuple[Problem, Limits, np.ndarray, np.ndarray]:
    """The problem, the limits, and the counts of `tame` for the two samples."""
    training, validation = problem.training, problem.validation
    pooled = training.rows
    if validation is not None:
        parts = [training.rows, validation.rows]
        pooled = Rows.concat(
            list(map(Rows.unlabelled, parts)) if problem.setup.likelihood.classifies else parts
        )
    limits = _limits(problem.recipe, problem.setup, problem.network.raw_inputs, pooled)
    rows, counts = tame(limits, training.rows)
    share = counts[0] / training.rows.size
    notes = {
        **problem.notes,
        "flagrant": limits.flagrant(pooled) or bool(share > _NOTICEABLE_SHARE),
    }
    held_out_counts = 0 * counts
    if validation is not None:
        held_out, found = tame(limits, validation.rows)
        # Many more than in training are a shift, which the error bars must answer for.
        if (
            found[0]
            <= max(1, 2 * max(problem.recipe.most_wild_share, share) * validation.rows.size)
            and held_out.size
        ):
            validation, held_out_counts = validation.narrowed(held_out), found
    training = training.narrowed(rows) if rows.size else training
    return (
        replace(problem, training=training, validation=validation, notes=notes),
        limits,
        counts,
        held_out_counts,
    )


def tame_update(
    setup: Setup, process: GaussianProcess, raw: bool, rows: Rows
) -> tuple[Rows, dict[str, int]]:
    """New rows may well be far from the old ones, so they are mainly judged among themselves."""
    if not rows.size:
        return rows, {}
    limits = _limits(Recipe(), setup, raw, rows)
    inputs, targets = limits.wild(rows)
    features, exact = process.features, rows.in_float64()
    if features.metric is not None:
        furthest = max(float(np.max(squared_norm(features.inducing.points))), 1.0)
        absurd = (
            np.asarray(squared_norm(features.embed(exact.inputs))) > _ABSURD_INPUT**2 * furthest
        )
        if absurd.any():
            metric = features.metric
            standard = np.abs((exact.inputs[:, limits.ids :] - metric.centre) * metric.scale)
            inputs |= absurd & (limits.by_length or standard == standard.max(1, keepdims=True))
    sizes = np.abs(features.standardise(exact.target)) if targets.size else targets
    if targets.any() or np.any(sizes > _LONE_TARGET):
        moments = process.moments(setup.family, exact)
        errors = np.abs(exact.target - exact.mean) / np.sqrt(moments.function + moments.noise)
        lone = (sizes > _LONE_TARGET) & (errors > _LONE_ERROR)
        targets &= errors > _ABSURD_ERROR / 4
        targets |= (sizes > _ABSURD_TARGET) & (errors > _ABSURD_ERROR)
        targets |= lone & (rows.size < _FEW_ROWS and lone.any(1).sum() <= _LONE_ROWS)
    rows, counts = _kept(rows, inputs, targets)
    return rows, places(counts, limits)


def with_near_copies_merged(problem: Problem) -> Problem:
    """As `Sample` merges exact ones: apart, they would pass for proof that there is no noise."""
    sample, regression = problem.training, not problem.setup.likelihood.classifies
    groups = copies.augmented_groups(problem.recipe, sample.rows, regression)
    if groups is None:
        return problem
    first = np.sort(np.unique(groups, return_index=True)[1])
    weight = np.bincount(groups, np.ravel(sample.rows.weight))[groups[first], None]
    rows = sample.rows.take(first)._replace(weight=tf.constant(weight, sample.rows.weight.dtype))
    notes = {**problem.notes, "near_copies": round((sample.rows.size - rows.size) / sample.share)}
    return replace(problem, training=sample._replace(rows=rows), notes=notes)


def _honest_repeats(recipe: Recipe, sample: Sample, tied: float = 0.0) -> float:
    """The chance that a fresh row repeats a training row. `tied` of them have a jittered copy."""
    # A row that came twice is two rows with a copy.
    rate = min(1.0, 2 * (1 - sample.distinct / sample.seen) + tied / sample.share)
    suspect = rate > recipe.honest_repeats and not copies.recur_by_nature(sample.rows)
    return recipe.honest_repeats if suspect else rate


def _beyond_chance(hits: np.ndarray, rate: float) -> bool:
    expected = len(hits) * min(rate, 1)
    return bool(hits.sum() > expected + 4 * np.sqrt(expected * (1 - min(rate, 1))) + 1)


def without_leaks(problem: Problem, total: Total) -> Problem:
    """Drops the validation rows that repeat a training row, if more do than chance would give."""
    recipe, training, validation = problem.recipe, problem.training, problem.validation
    notes = {**problem.notes, "natural_repeats": _honest_repeats(recipe, training)}
    if validation is None:
        return replace(problem, notes=notes)
    widths = training.rows.target.shape[1], validation.rows.target.shape[1]
    space = copies.Space.of(training.rows, with_targets=widths[0] == widths[1])
    known, queries = space(training.rows), space(validation.rows)
    own = copies.Neighbours.of(recipe, known[:_JUDGED_ROWS], known, among=True)
    target, tied = np.asarray(training.rows.target), np.zeros(len(own.rows), bool)
    if not problem.setup.likelihood.classifies:
        tied = (own.is_copy & (target[own.rows] == target[: len(tied), None]).all(2)).any(1)
    # Rows on a grid are never near each other, but a fresh one often falls near one of them.
    on_a_grid = np.pi * recipe.copy_gap ** -float(training.rows.inputs.shape[1])
    near_by_chance = max(np.mean(own.is_copy.any(1) & ~tied), on_a_grid)
    rate = _honest_repeats(recipe, training, tied.mean()) * training.share
    found = copies.Neighbours.of(recipe, queries[:_JUDGED_ROWS], known, among=False)
    hits = found.is_copy[:, 0]
    if not _beyond_chance(hits, rate + near_by_chance):
        hits = found.distance[:, 0] < copies.EXACT
        if not _beyond_chance(hits, rate):
            return replace(problem, notes=notes)
    # The copies that were found tell how far one lies from its row.
    radius = 3 * float(np.median(found.distance[hits, 0])) + 1e-5
    leaked = np.asarray(total(lambda rows: copies.counts_within(queries, radius, space(rows)))) > 0
    leaked[: len(hits)] |= hits
    rest = validation.narrowed(validation.rows.take(np.flatnonzero(~leaked)))
    notes |= {"leaked_rows": validation.seen - rest.seen, "all_copies": not rest.seen}
    return replace(problem, validation=rest if rest.seen else None, notes=notes)
