"""An interval is `predictive()`'s quantiles at `Φ(±z)`. This module finds the normal score `z`.

By default `z = Φ⁻¹((1 + level) / 2)`, which is an estimate. After `conformalize` it is the quantile
of the held-out rows' nonconformity scores. After `track` it has a margin, and the scale has a
factor.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._conformal import adaptive
from keras_nnip._conformal.adaptive import TrackedGroups, Tracking
from keras_nnip._conformal.groups import Keys, for_each_row
from keras_nnip._conformal.guarantees import Conformal, side_slot
from keras_nnip._conformal.lookup import (
    NO_GROUPS,
    Condition,
    Tables,
    either,
    folded,
    holds,
    is_present,
    required,
    static,
    threshold,
)
from keras_nnip._conformal.nonconformity import SIDES
from keras_nnip._core.types import Array
from keras_nnip._likelihoods.johnson_su import Warped
from keras_nnip._warnings import warn

_ONLY_PLAIN = (
    "Only the plain sum of all outputs has an interval for each group. Leave out `groups`, or the "
    "weights and the slice."
)
_ONLY_LOWER = (
    "Some targets given to `conformalize` were censored, so they cannot show how high a true value "
    'may be. Ask for the guaranteed lower bound, with side="lower". For an estimate of the other '
    "end, use predictive().quantile."
)


class Request(NamedTuple):
    """The arguments of `interval`."""

    level: float
    side: str
    keys: Keys  # of the rows' groups


def interval(
    predictive: Warped,
    tables: Tables,
    request: Request,
    outputs: Array,
    positions: Array | np.float64 | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The quantiles of `predictive` at `Φ(±z)`, rounded outward and kept within the bounds.

    `outputs` says which of the head's outputs each entry is. Given the number of `positions` in
    each entry's row, in float64, the interval is a simultaneous band for the whole row.
    """
    (level, side, keys), dtype = request, predictive.dtype
    tracking, conformal = tables("tracking"), tables("conformal")
    estimate, served = normal_score(level, side), _serves_side(conformal, side)
    if keys is not None:
        has_groups = holds(_has_groups, tracking, tables("tracked_groups"), conformal)
        served &= required(has_groups, NO_GROUPS)
    if positions is not None:
        loadings = tables("correlation").loadings
        band = folded(tf.float64, band_score, level, side, loadings, positions)
        estimate = band if (known := tf.get_static_value(band)) is None else known

    def conformal_quantile() -> tf.Tensor:
        if positions is None:
            return threshold(conformal, level, side_slot(outputs, side), keys, dtype)
        return _band_threshold(conformal, request, outputs, loadings.shape[0], positions, dtype)

    z = folded(dtype, tf.identity, estimate)
    if (tracked := is_present(tracking)) is not False:
        factor, z = _tracked(tables, request, outputs, estimate, dtype)
        predictive = predictive.copy(scale=predictive.scale * factor)
    # Tracking replaces a guarantee.
    z = either(tracked, z, partial(either, is_present(conformal), conformal_quantile, z))
    bounds = [folded(dtype, tf.gather, end, outputs) for end in tables("bounds")]
    return predictive._interval(*_end_scores(z, side, served), bounds)


def scores_of_sum(
    tables: Tables, request: Request, outputs: int, plain: tf.Tensor, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """The normal scores at which a total's interval ends.

    Only the `plain` sum of all the `outputs` is guaranteed or tracked. For it, a guarantee outranks
    tracking. In the blocks it comes after the last output.
    """
    (level, side, keys), conformal = request, tables("conformal")
    estimate, served = normal_score(level, side), _serves_side(conformal, side)
    guaranteed = is_present(conformal)
    if keys is not None:
        served &= required(static(plain), _ONLY_PLAIN)
        # With no guarantee for any group, there is none to outrank the groups' factors.
        guaranteed = holds(Conformal.has_groups, conformal)
        tracks_groups = holds(TrackedGroups.has_groups, tables("tracked_groups"))
        served &= required(guaranteed | tracks_groups, NO_GROUPS)

    def tracked_score() -> tf.Tensor:
        factor, z = _tracked(tables, request, outputs, estimate, dtype)
        return z * factor

    z = tf.constant(estimate, dtype)
    if static(plain) is False:
        return _end_scores(z, side, served=True)
    conformal_quantile = partial(threshold, conformal, level, side_slot(outputs, side), keys, dtype)
    z = tf.where(plain, either(guaranteed, conformal_quantile, tracked_score), z)
    return _end_scores(z, side, served)


def normal_score(level: float, side: str) -> np.float64:
    """The `z` for which a standard normal has the chance `level` within `±z`, or on one side."""
    if not isinstance(side, str) or side not in SIDES:
        raise ValueError(f"`side` must be one of {list(SIDES)}. Got {side!r}.")
    return -special.ndtri((1 - level) / (2 if side == "both" else 1))


def _end_scores(z: tf.Tensor, side: str, served: Condition) -> tuple[tf.Tensor, tf.Tensor]:
    """`(-z, z)`, but infinite at an open end, and at both if the request cannot be `served`."""
    infinity = tf.constant(np.inf, z.dtype)
    z = either(served, z, infinity)
    return -(infinity if side == "upper" else z), infinity if side == "lower" else z


def _serves_side(conformal: Conformal, side: str) -> Condition:
    return side == "lower" or required(holds(Conformal.has_all_sides, conformal), _ONLY_LOWER)


def band_score(level: float, side: str, loadings: tf.Tensor, positions: Array) -> tf.Tensor:
    """The normal score within which all of a row's errors lie, with a chance of about `level`.

    It is Šidák's, for a count that leaves out the misses which an output shares with the one before
    it (Hunter, 1976). Between two errors at an angle `θ`, a share `erf(z θ / √8)` of them is new.
    """

    def sidak(count: tf.Tensor) -> tf.Tensor:
        return -tf.math.ndtri(-tf.math.expm1(np.log(level) / count) / (2 if side == "both" else 1))

    positions = tf.cast(positions, tf.float64)
    correlation = tf.reduce_sum(loadings[1:] * loadings[:-1], 1)
    angle = tf.acos(tf.abs(correlation) if side == "both" else tf.nn.relu(correlation))
    z = tf.maximum(sidak(positions * loadings.shape[0]), 1)[..., None] / 8**0.5
    new = tf.math.erf(z * angle) / tf.math.erf(z * np.pi / 2)
    return sidak(positions * (1 + tf.reduce_sum(new, -1)))


def _band_threshold(
    conformal: Conformal,
    request: Request,
    outputs: Array,
    output_count: int,
    positions: Array | np.float64,
    dtype: tf.DType,
) -> tf.Tensor:
    """The quantile of each held-out row's worst score.

    Files of format 2 have no such scores, and take Bonferroni's level for each entry instead.
    """
    band = side_slot(output_count + 1, request.side)
    has_band, level = holds(lambda slots: band < slots, conformal.slots), np.float64(request.level)
    bonferroni = 1 - (1 - level) / (output_count * positions)
    slots = either(has_band, np.int32(band), side_slot(outputs, request.side))
    return threshold(conformal, either(has_band, level, bonferroni), slots, request.keys, dtype)


def _has_groups(tracking: Tracking, groups: TrackedGroups, conformal: Conformal) -> tf.Tensor:
    return tf.where(tracking.rows > 0, groups.has_groups(), conformal.has_groups())


def _tracked(
    tables: Tables, request: Request, outputs: Array | int, z: Array | float, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """What `track` has learnt: the factor on the scale, and `z` with its margin added."""
    keys, side = request.keys, SIDES.index(request.side)
    overall, groups = tables("tracking"), None if keys is None else tables("tracked_groups")
    if tf.executing_eagerly() and tf.is_tensor(keys) and groups and groups.has_new(keys):
        warn(
            "Some of these `groups` have had no outcomes in `track` yet, so they get the overall "
            "intervals, which may not suit them. If they are not new, check their spelling."
        )
    log_factor = partial(folded, dtype, adaptive.log_factor, overall, groups, outputs)
    margin = partial(folded, dtype, adaptive.margin, overall, groups, z, side, outputs)
    factor = tf.exp(for_each_row(log_factor, keys))
    return factor, folded(dtype, tf.identity, z) + for_each_row(margin, keys)
