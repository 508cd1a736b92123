"""Tells wild values, such as typing slips and sentinels, from a heavy tail.

In a Pareto tail of index `α`, the gap below the `k` largest distances obeys
`k α log(d_k / d_{k+1}) ~ Exp(1)`. Wild values lie above a gap that no such tail would leave.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.linalg import squared_norm
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows
from keras_nnip._gp.problem import Problem, Setup, Wild
from keras_nnip._gp.process import GaussianProcess


def _radius(descending: np.ndarray, most: int, evidence: float, few: int) -> float:
    """The distance beyond which values are wild, from one column's positive distances.

    More than a `few` different values above a modest gap are not wild, but a segment of the data.
    """
    recipe, least = RECIPE.screening, RECIPE.rows.few
    gaps = descending[:-1][:most] / descending[1:][:most]
    for k in np.flatnonzero(gaps > RECIPE.common.gap)[::-1] + 1:
        bulk = descending[k:]
        if len(bulk) < max(least, k):
            continue
        tail = np.log(bulk[: max(least, int(RECIPE.shares.minor * len(bulk)))])
        index = 1 / max(np.mean(tail - tail[-1]), 1 / recipe.largest_index)  # Hill's estimate
        testable = len(np.unique(bulk)) >= least or gaps[k - 1] > recipe.plain_gap
        segment = gaps[k - 1] < recipe.plain_gap and len(np.unique(descending[:k])) > few
        if testable and not segment and k * index * np.log(gaps[k - 1]) > evidence:
            return bulk[0] * min(np.sqrt(gaps[k - 1]), recipe.plain_gap)
    return recipe.plain_gap * descending[0]


def _radii(distances: np.ndarray, few: int) -> np.ndarray:
    """Each column's `_radius`. Distances of 0, as in a sparse column, say nothing of its tail."""
    recipe = RECIPE.screening
    most = max(1, int(recipe.most_wild_share * len(distances)))
    ordered = np.sort(distances.T)[:, ::-1]
    enough = np.count_nonzero(ordered, 1) >= RECIPE.rows.few
    radii = np.where(enough, recipe.plain_gap * ordered[:, 0], np.inf)
    top = ordered[:, : most + 1]
    gapped = (top[:, :-1] > RECIPE.common.gap * top[:, 1:]) & (top[:, 1:] > 0)
    evidence = recipe.wild_evidence + np.log(len(ordered))
    for j in np.flatnonzero(enough & gapped.any(1)):
        radii[j] = _radius(ordered[j][ordered[j] > 0], most, evidence, few)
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
    def of(cls, rows: Rows, ids: int, raw: bool) -> "Limits":
        inputs, nothing = np.asarray(rows.inputs)[:, ids:], np.zeros(0)
        by_length = not raw and inputs.shape[1] > RECIPE.screening.wide_layer
        centre = np.zeros(1) if by_length else np.median(inputs, 0)
        limits = cls(ids, centre, by_length, nothing, nothing, nothing, nothing)
        limits = limits._replace(input_radius=_radii(limits.distances(rows), RECIPE.rows.handful))
        if not rows.target.shape[1]:
            return limits
        ordinary = ~limits.wild(rows)[0].any(1)
        if not ordinary.any():
            return limits
        target, mean = (
            np.asarray(v, float)[ordinary] for v in (rows.closest(rows.mean), rows.mean)
        )
        usual = np.ma.median(np.ma.masked_array(target, rows.missing[ordinary]), 0).filled(0)
        # Where most targets are one value, as with claims, only the others show the tail.
        residuals = np.abs(target - mean) * (target != usual)
        radius = _radii(residuals, len(residuals))
        kept = np.where(residuals <= radius, target, usual)
        return limits._replace(residual_radius=radius, low=kept.min(0), high=kept.max(0))

    def distances(self, rows: Rows) -> np.ndarray:
        centred = np.asarray(rows.inputs)[:, self.ids :] - self.centre
        if self.by_length:
            return np.linalg.norm(centred, axis=1, keepdims=True)
        return np.abs(centred)

    def flagrant(self, rows: Rows) -> bool:
        """Whether an input lies above a gap so wide that it can hardly be a real extreme."""
        limits = np.sqrt(RECIPE.screening.plain_gap) * self.input_radius
        return bool(np.any(self.distances(rows) > limits))

    def wild(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Booleans for the inputs and for the targets. A row with wild inputs has no others."""
        inputs = self.distances(rows) > self.input_radius
        width = len(self.residual_radius)
        target, mean = (np.asarray(v)[:, :width] for v in (rows.closest(rows.mean), rows.mean))
        outside = (target < self.low) | (target > self.high)
        targets = outside & (np.abs(target - mean) > self.residual_radius)
        return inputs, targets & ~inputs.any(1, keepdims=True)


def _kept(rows: Rows, inputs: np.ndarray, targets: np.ndarray) -> tuple[Rows, np.ndarray]:
    """The rows with no wild value, and counts: of the other rows, then for each column."""
    dropped = inputs.any(1) | targets.any(1)
    counts = np.r_[dropped.sum(), inputs.sum(0), targets.sum(0)]
    return (rows.take(np.flatnonzero(~dropped)) if dropped.any() else rows), counts


def without_wild(limits: Limits, rows: Rows) -> tuple[Rows, np.ndarray]:
    return _kept(rows, *limits.wild(rows))


def _only_wild(rows: Rows, targets: np.ndarray) -> Rows | None:
    """The rows with wild targets, and with the prediction in place of their other targets.

    A value that a third of them share, such as -999, is a code and no outcome.
    """
    targets, y = targets.copy(), np.asarray(rows.target)
    for k in np.flatnonzero(targets.any(0)):
        values, counts = np.unique(y[targets[:, k], k], return_counts=True)
        targets[:, k] &= ~np.isin(y[:, k], values[counts >= max(2, counts.sum() / 3)])
    if not targets.any():
        return None
    rows = rows._replace(target=tf.where(targets, rows.target, rows.mean))
    return rows.take(np.flatnonzero(targets.any(1)))


def places(
    counts: np.ndarray, limits: Limits, names: Sequence[str] | None = None
) -> dict[str, int]:
    """The counts of `without_wild` that are not 0, by where the values were."""
    width, outputs = len(limits.input_radius), len(limits.residual_radius)
    columns = names if names and len(names) == width else range(width)
    labels = ["the inputs"] if limits.by_length else [f"input column {name!r}" for name in columns]
    labels += ["the target"] if outputs == 1 else [f"target column {k}" for k in range(outputs)]
    return {label: int(count) for label, count in zip(labels, counts[1:], strict=True) if count}


def screened(problem: Problem) -> tuple[Problem, Limits, np.ndarray, np.ndarray]:
    """The problem without its wild rows, their limits, and their counts in the two samples."""
    training, validation = problem.training, problem.validation
    samples = filter(None, (training, validation))
    pooled = Rows.concat([problem.setup.likelihood.regressed(each.rows) for each in samples])
    limits = Limits.of(pooled, problem.setup.layout.ids, problem.network.raw_inputs)
    rows, counts = without_wild(limits, training.rows)
    share = counts[0] / training.rows.size
    flagrant = limits.flagrant(pooled) or bool(share > RECIPE.shares.rare)
    validation_counts, judged, wild_validation = 0 * counts, [training.rows], None
    if validation is not None:
        kept, found = without_wild(limits, validation.rows)
        # Many more wild rows than in training show a shift. They stay, to widen the error bars.
        most = 2 * max(RECIPE.screening.most_wild_share, share) * validation.rows.size
        if found[0] <= max(1, most) and kept.size:
            judged += [validation.rows]
            if len(places := np.flatnonzero(limits.wild(validation.rows)[1].any(1))):
                wild_validation = validation.rows.take(places)
            validation, validation_counts = validation.narrowed(kept), found
    both = Rows.concat([problem.setup.likelihood.regressed(each) for each in judged])
    wild = Wild(_only_wild(both, limits.wild(both)[1]), np.sum(~both.missing, 0), wild_validation)
    training = training.narrowed(rows) if rows.size else training
    notes = {**problem.notes, "flagrant": flagrant}
    problem = replace(problem, training=training, validation=validation, wild=wild, notes=notes)
    return problem, limits, counts, validation_counts


def without_wild_in_update(
    setup: Setup, process: GaussianProcess, raw: bool, rows: Rows
) -> tuple[Rows, dict[str, int], Rows | None]:
    """The rows that stay, the `places` of the others, and those with wild targets.

    New rows may well be far from the old ones, so they are mainly judged among themselves.
    """
    if not rows.size:
        return rows, {}, None
    outlying, absurd_size = RECIPE.common.outlying_sds, RECIPE.common.absurd_sds
    limits = Limits.of(setup.likelihood.regressed(rows), setup.layout.ids, raw)
    inputs, targets = limits.wild(rows)
    features, exact = process.features, rows.in_float64()
    if features.metric is not None:
        furthest = max(float(np.max(squared_norm(features.inducing.points))), 1.0)
        absurd = np.asarray(squared_norm(features.embed(exact.inputs))) > absurd_size**2 * furthest
        if absurd.any():
            metric = features.metric
            standard = np.abs((exact.inputs[:, limits.ids :] - metric.centre) * metric.scale)
            inputs |= absurd & (limits.by_length or standard == standard.max(1, keepdims=True))
    closest = exact.closest(exact.mean)
    sizes = np.abs(features.standardise(closest)) if targets.size else targets
    if targets.any() or np.any(sizes > outlying):
        moments = process.moments(setup.family, exact)
        errors = np.abs(closest - exact.mean) / np.sqrt(moments.function + moments.noise)
        targets &= errors > outlying
        far_off = (sizes > outlying) & (errors > 2 * outlying)
        # A small update cannot show a heavy tail, so its lone far rows go too. More are a change.
        are_lone = rows.size < RECIPE.rows.enough and far_off.any(1).sum() <= RECIPE.rows.lone
        targets |= far_off & (are_lone | (sizes > absurd_size))
    kept, counts = _kept(rows, inputs, targets)
    return kept, places(counts, limits), _only_wild(rows, targets)
