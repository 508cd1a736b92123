"""Intervals, sets and p-values: guaranteed where a head has the thresholds, and else estimated.

An eager call and an export know at once which it has. A user's `tf.function` finds out as it runs,
so that it follows a later `conformalize`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._conformal.groups import KEY_LIMIT
from keras_nnip._conformal.guarantees import Alarms, Conformal, Tracking, side_slot
from keras_nnip._conformal.learn_then_test import fewest_rows
from keras_nnip._conformal.nonconformity import SIDES, likeliest_classes, odds_against, of_class
from keras_nnip._conformal.thresholds import Thresholds, count_below, rows_needed
from keras_nnip._predictive.johnson_su import Warped
from keras_nnip._warnings import warn

CALIBRATE_AGAIN = "which this head lacks. Call keras_nnip.calibrate(model, x, y) again."


def normal_score(level: float, side: str) -> float:
    if not isinstance(side, str) or side not in SIDES:
        raise ValueError(f"`side` must be one of {list(SIDES)}. Got {side!r}.")
    return float(-special.ndtri((1 - level) / (2 if side == "both" else 1)))


def folded(dtype: tf.DType, function: Callable[..., tf.Tensor], *arguments: Any) -> tf.Tensor:
    """`function(*arguments)`. From known arguments it is a constant, also inside a graph."""
    if tf.executing_eagerly() or any(map(tf.is_symbolic_tensor, tf.nest.flatten(arguments))):
        return tf.cast(function(*arguments), dtype)
    with tf.init_scope():
        value = np.asarray(function(*arguments))
    return tf.constant(value, dtype)


def is_present(block: Any) -> Any:
    """True or False where that is known now, and else a tensor."""
    return block.rows > 0 if tf.is_symbolic_tensor(block.rows) else bool(block.rows.numpy())


def _threshold(
    conformal: Conformal, level: float, slots: Any, keys: tf.Tensor | None, dtype: tf.DType
) -> tf.Tensor:
    """`Conformal.at`, with a warning where it is known to be infinite."""
    found = folded(dtype, Conformal.at, conformal, level, slots, keys)
    if (known := tf.get_static_value(found)) is None or np.isfinite(known).all():
        return found
    if keys is not None and conformal.groups.numpy()[0] == KEY_LIMIT:
        warn(
            "`conformalize` was given no `groups`, so these intervals are as wide as the bounds, "
            "and these sets full. Pass it `groups` too, or leave them out here."
        )
        return found
    by_class = conformal.acceptance is not None and np.ndim(slots) > 0
    each = " and ".join(["group"] * (keys is not None) + ["class"] * by_class)
    had = (
        f" in each {each}, and some had fewer or were not given to `conformalize`"
        if each
        else f", and `conformalize` had {int(conformal.rows.numpy()):,}"
    )
    sets = "Those classes are in every set" if by_class else "Those sets are full"
    result = "Those intervals are as wide as the bounds" if conformal.acceptance is None else sets
    warn(
        f"A guarantee at level {level:g} needs at least {rows_needed(level):,} held-out rows{had}. "
        f"{result}. Pass it more rows, or ask for a lower level."
    )
    return found


def score_limit(
    conformal: Conformal, output: Any, level: float, side: str, keys: Any, dtype: tf.DType
) -> tf.Tensor:
    """The normal score at which an interval ends: the threshold, or without one `Φ⁻¹(level)`."""
    estimate = tf.constant(normal_score(level, side), dtype)
    if (present := is_present(conformal)) is False:
        return estimate
    threshold = _threshold(conformal, level, side_slot(output, side), keys, dtype)
    return threshold if present is True else tf.where(present, threshold, estimate)


def end_scores(limit: tf.Tensor, side: str) -> tuple[tf.Tensor, tf.Tensor]:
    endless = tf.constant(np.inf, limit.dtype)
    return -(endless if side == "upper" else limit), endless if side == "lower" else limit


def interval(
    predictive: Warped,
    conformal: Conformal,
    tracking: Tracking,
    outputs: Any,
    level: float,
    side: str,
    keys: tf.Tensor | None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The quantiles of `predictive` at `Φ(±limit)`. Tracking rescales it, and ends a guarantee."""
    dtype, tracked = predictive.dtype, is_present(tracking)
    limit = estimate = tf.constant(normal_score(level, side), dtype)
    if tracked is not True:
        limit = score_limit(conformal, outputs, level, side, keys, dtype)
    if tracked is not False:
        limit = estimate if tracked is True else tf.where(tracked, estimate, limit)
        factors = tf.exp(folded(dtype, tf.gather, tracking.log_factors, outputs))
        predictive = predictive.copy(scale=predictive.scale * factors)
    return predictive._interval(*end_scores(limit, side))


def prediction_set(
    logits: tf.Tensor, conformal: Conformal, level: float, keys: tf.Tensor | None, by_class: bool
) -> tf.Tensor:
    """The classes whose odds against are within the threshold; or without one, the likeliest."""
    if (present := is_present(conformal)) is False:
        return likeliest_classes(logits, level)
    slots = 1 + np.arange(logits.shape[-1]) if by_class else 0
    found = ~(odds_against(logits) > _threshold(conformal, level, slots, keys, logits.dtype))
    return found if present is True else tf.where(present, found, likeliest_classes(logits, level))


def accept(guess: tf.Tensor, logits: tf.Tensor, conformal: Conformal, error: float) -> tf.Tensor:
    """Whether the odds against the class `guess` are within those that Learn then Test passed."""
    if is_present(conformal) is False:
        raise RuntimeError(
            "`accept` needs labelled rows that nothing else has seen. Call "
            "keras_nnip.conformalize(model, x_held_out, y_held_out), and then predict again."
        )
    limit = folded(logits.dtype, Thresholds.at, conformal.acceptance, 0, 1 - error, -np.inf)
    if tf.get_static_value(limit) == -np.inf:
        warn(
            f"The held-out rows cannot show an error of {error:g} or less, so no row is "
            f"accepted. That needs at least {fewest_rows(error):,} confident rows "
            "with no mistake, and often several times as many. Pass `conformalize` more rows, "
            "or allow a larger error."
        )
    return of_class(odds_against(logits), guess) <= limit


def p_value(novelty: tf.Tensor, alarms: Alarms, reference: Any) -> tf.Tensor:
    """From the held-out rows' novelties, or without them from the calibration's `reference`."""
    dtype, present = novelty.dtype, is_present(alarms)
    if present is not False:
        tails = folded(dtype, lambda keys: tf.concat([[1], 1 - keys], 0), alarms.novelties.keys)
        limits = folded(dtype, tf.identity, alarms.novelties.scores)
        found = tf.gather(tails, count_below(limits, novelty))
    if present is not True:
        usual = folded(dtype, tf.identity, reference.novelties)
        count = folded(dtype, tf.identity, reference.count)
        if tf.get_static_value(count) == 0:
            raise RuntimeError(f"`p_value` needs ordinary rows' novelty, {CALIBRATE_AGAIN}")
        less = tf.cast(count_below(usual, novelty), dtype)
        estimate = (1 + tf.nn.relu(count - less)) / (1 + count)
        found = estimate if present is False else tf.where(present, found, estimate)
    # A NaN would fail every comparison, and so pass for an ordinary row.
    return tf.where(novelty <= 1, found, tf.zeros_like(found))
