"""Sets, abstention and p-values: guaranteed after `conformalize`, and estimated before it."""

from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from keras_nnip._conformal.groups import Keys
from keras_nnip._conformal.guarantees import MOST_SELECTED_CLASSES, Conformal
from keras_nnip._conformal.learn_then_test import fewest_rows
from keras_nnip._conformal.lookup import (
    NO_GROUPS,
    Condition,
    Tables,
    either,
    folded,
    holds,
    is_present,
    required,
    threshold,
)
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


def likeliest_labels(logits: tf.Tensor, counted: Condition, level: float) -> tf.Tensor:
    """The smallest set that has a share `level` of the number of labels that its row expects.

    `counted` is False at padding.
    """
    logs = either(counted, tf.math.log_sigmoid(logits), tf.constant(-1e30, logits.dtype))
    if logits.shape.rank <= 2:
        return likeliest_classes(logs, level)
    size = logits.shape[1:].num_elements() or tf.reduce_prod(tf.shape(logits)[1:])
    return tf.reshape(likeliest_classes(tf.reshape(logs, [-1, size]), level), tf.shape(logits))


def prediction_set(
    scores: tf.Tensor,
    likeliest: Callable[[], tf.Tensor],
    tables: Tables,
    level: float,
    keys: Keys,
    by_class: bool,
) -> tf.Tensor:
    """The classes or labels whose nonconformity `scores` do not exceed the threshold.

    The threshold is that of `conformalize`, or else calibration's estimate. A head with neither
    gives the `likeliest` classes, which errs on the full side.
    """
    conformal, served = tables("conformal"), True
    if keys is not None:
        served = required(holds(Conformal.has_groups, conformal), NO_GROUPS)
    elif by_class:
        served = required(is_present(conformal), NO_CLASSES)

    def guaranteed() -> tf.Tensor:
        slots = 1 + np.arange(scores.shape[-1]) if by_class else 0
        return ~(scores > threshold(conformal, level, slots, keys, scores.dtype))

    def estimated() -> tf.Tensor:
        estimates = tables("estimates")
        limit = partial(folded, scores.dtype, Thresholds.at, estimates.thresholds, 0, level)
        return either(is_present(estimates), lambda: ~(scores > limit()), likeliest)

    return either(served, either(is_present(conformal), guaranteed, estimated), True)


def warn_of_unscored_labels(tables: Tables) -> None:
    """Warns a multi-label head that has alarms but no thresholds, as in files of format 2."""
    if is_present(tables("conformal")) is False and is_present(tables("alarms")) is True:
        warn(
            "These multi-label sets are estimates: `conformalize` has set only this head's "
            "`p_value`. Call keras_nnip.conformalize(model, x_held_out, y_held_out) again."
        )


def never_empty(sets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The sets, with the likeliest class put into each empty one."""
    likeliest = tf.argmax(logits, -1, tf.int32)[..., None] == tf.range(logits.shape[-1])
    return sets | (likeliest & ~tf.reduce_any(sets, -1, keepdims=True))


def _require_held_out(method: str, conformal: Conformal) -> None:
    if is_present(conformal) is False:
        raise RuntimeError(
            f"`{method}` needs labelled rows that nothing else has seen. Call "
            "keras_nnip.conformalize(model, x_held_out, y_held_out), and then predict again."
        )


def accept(guess: tf.Tensor, logits: tf.Tensor, conformal: Conformal, error: float) -> tf.Tensor:
    """Whether the odds against the class `guess` are within Learn then Test's threshold."""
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


def select(odds: tf.Tensor, conformal: Conformal, precision: float) -> tf.Tensor:
    """Whether the `odds` against each class are within that class's threshold."""
    if conformal.selection is None:
        raise ValueError(
            f"`select` serves up to {MOST_SELECTED_CLASSES} classes, and this model has "
            f"{odds.shape[-1]:,}. Use `accept`, or `prediction_set`."
        )
    _require_held_out("select", conformal)
    if holds(lambda keys: keys[-1] > 0, conformal.selection.keys) is False:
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


def p_value(novelty: tf.Tensor, tables: Tables) -> tf.Tensor:
    """`(1 + #{ordinary rows at least as novel}) / (n + 1)`.

    The ordinary rows are those held out for `conformalize`, or else calibration's.
    """
    dtype, alarms = novelty.dtype, tables("alarms")

    def guaranteed() -> tf.Tensor:
        tails = folded(dtype, lambda levels: tf.concat([[1], 1 - levels], 0), alarms.novelties.keys)
        held_out = folded(dtype, tf.identity, alarms.novelties.scores)
        return tf.gather(tails, count_below(held_out, novelty))

    def estimated() -> tf.Tensor:
        reference = tables("reference")
        ordinary = folded(dtype, tf.identity, reference.novelties)
        n = folded(dtype, tf.identity, reference.count)
        if tf.get_static_value(n) == 0:
            raise RuntimeError(f"`p_value` needs ordinary rows' novelty, {CALIBRATE_AGAIN}")
        less_novel = tf.cast(count_below(ordinary, novelty), dtype)
        return (1 + tf.nn.relu(n - less_novel)) / (1 + n)

    p = either(is_present(alarms), guaranteed, estimated)
    # A NaN would fail every comparison, and so pass for an ordinary row.
    return tf.where(novelty <= 1, p, tf.zeros_like(p))
