"""Sets, abstention and p-values: guaranteed where a head has the thresholds, else estimated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._conformal.estimates import Estimates
from keras_nnip._conformal.groups import Keys
from keras_nnip._conformal.guarantees import MOST_SELECTED_CLASSES, Alarms, Conformal
from keras_nnip._conformal.learn_then_test import fewest_rows
from keras_nnip._conformal.lookup import NO_GROUPS, either, folded, is_present, required, threshold
from keras_nnip._conformal.thresholds import Thresholds, count_below
from keras_nnip._likelihoods.classifier import odds_against, of_class
from keras_nnip._warnings import warn

CALIBRATE_AGAIN = "which this head lacks. Call keras_nnip.calibrate(model, x, y) again."
NO_CLASSES = (
    "`by_class` needs labelled rows that nothing else has seen. Call "
    "keras_nnip.conformalize(model, x_held_out, y_held_out), and predict again; or leave it out."
)


def likeliest_classes(logits: tf.Tensor, level: float) -> tf.Tensor:
    """The smallest set whose probabilities sum to `level`."""
    probs = tf.nn.softmax(logits)
    descending = tf.math.top_k(probs, probs.shape[-1] or tf.shape(probs)[-1]).values
    needed = tf.cumsum(descending, -1) - descending < level
    least = tf.reduce_min(tf.where(needed, descending, tf.ones_like(probs)), -1, keepdims=True)
    return ~(probs < least)


def likeliest_labels(logits: tf.Tensor, counted: Any, level: float) -> tf.Tensor:
    """The smallest set that has a share `level` of the number of labels that its row expects.

    `counted` is False at padding.
    """
    logs = either(counted, tf.math.log_sigmoid(logits), tf.constant(-1e30, logits.dtype))
    if logits.shape.rank <= 2:
        return likeliest_classes(logs, level)
    size = logits.shape[1:].num_elements() or tf.reduce_prod(tf.shape(logits)[1:])
    return tf.reshape(likeliest_classes(tf.reshape(logs, [-1, size]), level), tf.shape(logits))


def _estimated_set(
    scores: tf.Tensor, likeliest: Callable[[], tf.Tensor], estimates: Estimates, level: float
) -> tf.Tensor:
    """Within calibration's threshold. Without one, the `likeliest`, which errs on the full side."""
    if (present := is_present(estimates)) is False:
        return likeliest()
    found = ~(scores > folded(scores.dtype, Thresholds.at, estimates.thresholds, 0, level))
    return found if present is True else tf.where(present, found, likeliest())


def _set(
    scores: tf.Tensor,
    likeliest: Callable[[], tf.Tensor],
    estimates: Estimates,
    conformal: Conformal,
    level: float,
    keys: Keys,
    by_class: bool,
) -> tf.Tensor:
    estimate = partial(_estimated_set, scores, likeliest, estimates, level)
    served: Any = True
    if keys is not None:
        served = required(NO_GROUPS, Conformal.has_groups, conformal)
    elif by_class:
        served = required(NO_CLASSES, is_present, conformal)
    if (present := is_present(conformal)) is False:
        return estimate()
    slots = 1 + np.arange(scores.shape[-1]) if by_class else 0
    found = ~(scores > threshold(conformal, level, slots, keys, scores.dtype))
    return either(served, found if present is True else tf.where(present, found, estimate()), True)


def class_set(
    logits: tf.Tensor, estimates: Estimates, conformal: Conformal, level: float, *by: Any
) -> tf.Tensor:
    """The classes whose odds against are within the threshold."""
    likeliest = partial(likeliest_classes, logits, level)
    return _set(odds_against(logits), likeliest, estimates, conformal, level, *by)


def label_set(
    logits: tf.Tensor,
    likeliest: Callable[[], tf.Tensor],
    alarms: Alarms,
    estimates: Estimates,
    conformal: Conformal,
    level: float,
    *by: Any,
) -> tf.Tensor:
    """The same for a row of several labels."""
    # Every `conformalize` writes the alarms, but that of format 2 scored no labels.
    if is_present(conformal) is False and is_present(alarms) is True:
        warn(
            "These multi-label sets are estimates: `conformalize` has set only this head's "
            "`p_value`. Call keras_nnip.conformalize(model, x_held_out, y_held_out) again."
        )
    return _set(-logits, likeliest, estimates, conformal, level, *by)


def never_empty(sets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """An empty set gets the likeliest class."""
    likeliest = tf.argmax(logits, -1, tf.int32)[..., None] == tf.range(logits.shape[-1])
    return sets | (likeliest & ~tf.reduce_any(sets, -1, keepdims=True))


def _require_held_out(method: str, conformal: Conformal) -> None:
    if is_present(conformal) is False:
        raise RuntimeError(
            f"`{method}` needs labelled rows that nothing else has seen. Call "
            "keras_nnip.conformalize(model, x_held_out, y_held_out), and then predict again."
        )


def accept(guess: tf.Tensor, logits: tf.Tensor, conformal: Conformal, error: float) -> tf.Tensor:
    """Whether the odds against the class `guess` are within those that Learn then Test passed."""
    _require_held_out("accept", conformal)
    limit = folded(logits.dtype, Thresholds.at, conformal.acceptance, 0, 1 - error, -np.inf)
    if tf.get_static_value(limit) == -np.inf:
        warn(
            f"The held-out rows cannot show an error of {error:g} or less, so no row is "
            f"accepted. That needs at least {fewest_rows(error):,} confident rows "
            "with no mistake, and often several times as many. Pass `conformalize` more rows, "
            "or allow a larger error."
        )
    return of_class(odds_against(logits), guess) <= limit


def _has_selection(conformal: Conformal) -> tf.Tensor:
    assert conformal.selection is not None
    return conformal.selection.keys[-1] > 0


def select(odds: tf.Tensor, conformal: Conformal, precision: float) -> tf.Tensor:
    """The same for each class, from the `odds` against it."""
    if conformal.selection is None:
        raise ValueError(
            f"`select` serves up to {MOST_SELECTED_CLASSES} classes, and this model has "
            f"{odds.shape[-1]:,}. Use `accept`, or `prediction_set`."
        )
    _require_held_out("select", conformal)
    if tf.get_static_value(folded(tf.bool, _has_selection, conformal)) == 0:
        raise RuntimeError(
            "`select` needs thresholds, which this head's guarantee lacks. Call "
            "keras_nnip.conformalize(model, x_held_out, y_held_out) again."
        )
    classes = np.arange(odds.shape[-1])
    limits = folded(odds.dtype, Thresholds.at, conformal.selection, classes, precision, -np.inf)
    known = tf.get_static_value(limits)
    if known is not None and (unmarked := classes[known == -np.inf].tolist()):
        warn(
            f"The held-out rows cannot show a precision of {precision:g} for "
            f"class{'es' * (len(unmarked) > 1)} {', '.join(map(str, unmarked[:10]))}"
            f"{' and more' * (len(unmarked) > 10)}, so no row is marked for "
            f"{'them' if len(unmarked) > 1 else 'it'}. That needs at least "
            f"{fewest_rows(1 - precision):,} confident rows with no mistake, and often several "
            "times as many. Pass `conformalize` more rows, or ask for a lower precision."
        )
    return odds <= limits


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
