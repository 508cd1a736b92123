"""Where an interval ends: at a conformal threshold, by a tracked factor, or by an estimate."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._conformal.adaptive import Tracking
from keras_nnip._conformal.groups import KEY_LIMIT, Keys, for_each_row
from keras_nnip._conformal.guarantees import Conformal, side_slot
from keras_nnip._conformal.lookup import either, folded, is_less, is_present, threshold
from keras_nnip._conformal.nonconformity import SIDES
from keras_nnip._predictive.johnson_su import Warped

# Gives a head's block by its name. Each is unpacked only if it is needed.
Tables = Callable[[str], Any]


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


def _log_factors(overall: Tracking, groups: Any, outputs: Any, keys: tf.Tensor | None) -> tf.Tensor:
    logs = tf.gather(overall.log_factors, outputs)
    return logs if keys is None else groups.at(keys, outputs, logs)


def _factors(tables: Tables, outputs: Any, keys: Keys, dtype: tf.DType) -> tf.Tensor:
    blocks = tables("tracking"), None if keys is None else tables("tracked_groups")
    return tf.exp(for_each_row(partial(folded, dtype, _log_factors, *blocks, outputs), keys))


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
    limit = estimate = tf.constant(normal_score(level, side), dtype)
    if positions is not None:
        loadings = tables("correlation").loadings
        limit = estimate = folded(dtype, band_score, level, side, loadings, positions)
    if (tracked := is_present(tables("tracking"))) is not False:
        factors = _factors(tables, outputs, keys, dtype)
        predictive = predictive.copy(scale=predictive.scale * factors)
    if tracked is not True and (held := is_present(conformal := tables("conformal"))) is not False:
        slots = side_slot(outputs, side)
        if positions is not None:
            level, slots = _band_slots(conformal, request, slots, loadings.shape[0], positions)
        limit = either(held, threshold(conformal, level, slots, keys, dtype), estimate)
        limit = either(tracked, estimate, limit)
    limits = [folded(dtype, tf.gather, end, outputs) for end in tables("bounds")]
    return predictive._interval(*_end_scores(limit, side), limits)


def scores_of_sum(
    tables: Tables, request: Request, outputs: int, plain: tf.Tensor, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """Where a total's interval ends, in sds. Only the `plain` sum is guaranteed, or tracked."""
    level, side, keys = request
    estimate = tf.constant(normal_score(level, side), dtype)
    if (known := tf.get_static_value(plain)) is not None and not known:
        return _end_scores(estimate, side)
    # The sum comes after the last output.
    limit = estimate * _factors(tables, outputs, keys, dtype)
    held = is_present(conformal := tables("conformal"))
    if keys is not None and held is not False:
        # With no guarantee for any group, there is none to outrank the groups' factors.
        tracked = is_less(0, tf.reduce_max(tables("tracked_groups").rows))
        held = either(tracked & is_less(KEY_LIMIT - 1, conformal.groups[0]), False, held)
    if held is not False:
        found = threshold(conformal, level, side_slot(outputs, side), keys, dtype)
        limit = either(held, found, limit)
    return _end_scores(tf.where(plain, limit, estimate), side)
