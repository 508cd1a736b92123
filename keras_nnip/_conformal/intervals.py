"""Where an interval ends: at a conformal threshold, by a tracked factor, or by an estimate."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._conformal.adaptive import TrackedGroups, Tracking
from keras_nnip._conformal.groups import Keys, for_each_row
from keras_nnip._conformal.guarantees import Conformal, side_slot
from keras_nnip._conformal.lookup import (
    NO_GROUPS,
    either,
    folded,
    is_less,
    is_present,
    required,
    threshold,
)
from keras_nnip._conformal.nonconformity import SIDES
from keras_nnip._likelihoods.johnson_su import Warped
from keras_nnip._warnings import warn

# Gives a head's block by its name. Each is unpacked only if it is needed.
Tables = Callable[[str], Any]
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
    level: float
    side: str
    keys: Keys  # of the rows' groups


def normal_score(level: float, side: str) -> float:
    if not isinstance(side, str) or side not in SIDES:
        raise ValueError(f"`side` must be one of {list(SIDES)}. Got {side!r}.")
    return float(-special.ndtri((1 - level) / (2 if side == "both" else 1)))


def band_score(level: float, side: str, loadings: tf.Tensor, positions: Any) -> tf.Tensor:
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


def _band_slots(
    conformal: Conformal, request: Request, slots: Any, outputs: int, positions: Any
) -> tuple[Any, Any]:
    """The band's level and slot. Format 2 has none, and takes Bonferroni's level for each entry."""
    slot = side_slot(outputs + 1, request.side)
    scored, level = is_less(slot, conformal.slots), np.float64(request.level)
    each = 1 - (1 - level) / (outputs * positions)
    return either(scored, level, each), either(scored, np.int32(slot), slots)


def _has_tracked_groups(groups: TrackedGroups) -> tf.Tensor:
    return tf.reduce_any(groups.rows > 0)


def _has_groups(tracking: Tracking, groups: TrackedGroups, conformal: Conformal) -> tf.Tensor:
    return tf.where(tracking.rows > 0, _has_tracked_groups(groups), conformal.has_groups())


def _log_factors(overall: Tracking, groups: Any, outputs: Any, keys: tf.Tensor | None) -> tf.Tensor:
    logs = tf.gather(overall.log_factors, outputs)
    return logs if keys is None else groups.at(keys, outputs, logs)


def _margins(overall: Tracking, groups: Any, at: tuple[Any, ...], keys: Any) -> tf.Tensor:
    found = overall.margins.at(*at)
    return found if keys is None else tf.where(groups.find(keys)[1], groups.margins.at(*at), found)


def _tracked(
    tables: Tables, request: Request, outputs: Any, score: Any, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """The factors on the scale, and the normal `score` with its margin."""
    keys, at = request.keys, (score, SIDES.index(request.side), outputs)
    overall = tables("tracking")
    groups: Any = None if keys is None else tables("tracked_groups")
    if tf.executing_eagerly() and tf.is_tensor(keys) and _has_tracked_groups(groups):
        _warn_of_new_groups(groups.find(keys)[1].numpy())
    logs = for_each_row(partial(folded, dtype, _log_factors, overall, groups, outputs), keys)
    margins = for_each_row(partial(folded, dtype, _margins, overall, groups, at), keys)
    return tf.exp(logs), folded(dtype, tf.identity, score) + margins


def _warn_of_new_groups(known: np.ndarray) -> None:
    if not known.all():
        warn(
            "Some of these `groups` have had no outcomes in `track` yet, so they get the overall "
            "intervals, which may not suit them. If they are not new, check their spelling."
        )


def _known(tensor: tf.Tensor) -> Any:
    """Its value where a trace knows that, so that what follows from it is a constant too."""
    if (value := tf.get_static_value(tensor)) is None:
        return tensor
    return bool(value) if tensor.dtype == tf.bool else value


def _is_promised(tables: Tables, side: str) -> Any:
    return side == "lower" or required(_ONLY_LOWER, Conformal.has_all_sides, tables("conformal"))


def _end_scores(limit: tf.Tensor, side: str) -> tuple[tf.Tensor, tf.Tensor]:
    endless = tf.constant(np.inf, limit.dtype)
    return -(endless if side == "upper" else limit), endless if side == "lower" else limit


def interval(
    predictive: Warped, tables: Tables, request: Request, outputs: Any, positions: Any = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """The quantiles of `predictive` at `Φ(±limit)`. Tracking rescales it, and ends a guarantee.

    Given the number of `positions` in each entry's row, in float64, it is a band for the whole row.
    """
    (level, side, keys), dtype = request, predictive.dtype
    score: Any = np.float64(normal_score(level, side))
    served = _is_promised(tables, side)
    if keys is not None:
        blocks = map(tables, ("tracking", "tracked_groups", "conformal"))
        served &= required(NO_GROUPS, _has_groups, *blocks)
    if positions is not None:
        loadings = tables("correlation").loadings
        score = _known(folded(tf.float64, band_score, level, side, loadings, positions))
    limit = estimate = folded(dtype, tf.identity, score)
    if (tracked := is_present(tables("tracking"))) is not False:
        factors, limit = _tracked(tables, request, outputs, score, dtype)
        predictive, estimate = predictive.copy(scale=predictive.scale * factors), limit
    if tracked is not True and (held := is_present(conformal := tables("conformal"))) is not False:
        slots = side_slot(outputs, side)
        if positions is not None:
            level, slots = _band_slots(conformal, request, slots, loadings.shape[0], positions)
        limit = either(held, threshold(conformal, level, slots, keys, dtype), estimate)
        limit = either(tracked, estimate, limit)
    limit = either(served, limit, tf.constant(np.inf, dtype))
    limits = [folded(dtype, tf.gather, end, outputs) for end in tables("bounds")]
    return predictive._interval(*_end_scores(limit, side), limits)


def scores_of_sum(
    tables: Tables, request: Request, outputs: int, plain: tf.Tensor, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """Where a total's interval ends, in sds. Only the `plain` sum is guaranteed, or tracked."""
    level, side, keys = request
    estimate = tf.constant(score := np.float64(normal_score(level, side)), dtype)
    conformal, served = tables("conformal"), _is_promised(tables, side)
    held = is_present(conformal)
    if keys is not None:
        groups = tables("tracked_groups")
        served &= required(_ONLY_PLAIN, tf.identity, _known(plain)) & required(
            NO_GROUPS, lambda c, g: c.has_groups() | _has_tracked_groups(g), conformal, groups
        )
        # With no guarantee for any group, there is none to outrank the groups' factors.
        held = _known(folded(tf.bool, Conformal.has_groups, conformal))
    if _known(plain) is False:
        return _end_scores(estimate, side)
    limit = estimate
    if held is not True:
        # The sum comes after the last output.
        factors, limit = _tracked(tables, request, outputs, score, dtype)
        limit *= factors
    if held is not False:
        found = threshold(conformal, level, side_slot(outputs, side), keys, dtype)
        limit = either(held, found, limit)
    limit = either(served, tf.where(plain, limit, estimate), tf.constant(np.inf, dtype))
    return _end_scores(limit, side)
