"""Reads a head's thresholds, eagerly or in a graph.

An eager call and an export know at once which blocks a head has. A user's `tf.function` finds out
as it runs, so that it follows a later `conformalize`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._conformal.groups import Keys, for_each_row
from keras_nnip._conformal.guarantees import Conformal
from keras_nnip._conformal.thresholds import rows_needed
from keras_nnip._warnings import warn

NO_GROUPS = (
    "This head has no groups, so it cannot keep the level in each. First pass `groups` to "
    "keras_nnip.conformalize or keras_nnip.track, and predict again; or leave them out here. "
    "`calibrate` and `update` end those of `conformalize`."
)


def folded(dtype: tf.DType, function: Callable[..., tf.Tensor], *arguments: Any) -> tf.Tensor:
    """`function(*arguments)`. From known arguments it is a constant, also inside a graph."""
    if tf.executing_eagerly() or any(map(tf.is_symbolic_tensor, tf.nest.flatten(arguments))):
        return tf.cast(function(*arguments), dtype)
    with tf.init_scope():
        value = np.asarray(function(*arguments))
    return tf.constant(value, dtype)


def is_less(number: float, stored: tf.Tensor) -> Any:
    """True or False where that is known now, and else a tensor."""
    return number < stored if tf.is_symbolic_tensor(stored) else bool(number < stored.numpy())


def is_present(block: Any) -> Any:
    return is_less(0, block.rows)


def either(condition: Any, yes: Any, no: Any) -> Any:
    """`tf.where`, which leaves nothing in a graph if the condition is a bool."""
    if isinstance(condition, bool):
        return yes if condition else no
    return tf.where(condition, yes, no)


def required(problem: str, holds: Callable[..., Any], *blocks: Any) -> Any:
    """True if `holds(*blocks)`, or it raises `problem`; or a tensor, for a graph to find out.

    A graph cannot raise, and must then give the widest answer.
    """
    found = folded(tf.bool, holds, *blocks)
    if (known := tf.get_static_value(found)) is None:
        return found
    if not known:
        raise ValueError(problem)
    return True


def threshold(
    conformal: Conformal, level: Any, slots: Any, keys: Keys, dtype: tf.DType
) -> tf.Tensor:
    """`Conformal.at`, with a warning where it is known to be infinite."""
    return for_each_row(partial(_threshold, conformal, level, slots, dtype), keys)


def _threshold(
    conformal: Conformal, level: Any, slots: Any, dtype: tf.DType, keys: tf.Tensor | None
) -> tf.Tensor:
    found = folded(dtype, Conformal.at, conformal, level, slots, keys)
    if (known := tf.get_static_value(found)) is None or np.isfinite(known).all():
        return found
    level = float(np.max(level))
    by_class = conformal.acceptance is not None and np.ndim(slots) > 0
    each = " and ".join(["group"] * (keys is not None) + ["class"] * by_class)
    needed, rows = rows_needed(level), int(conformal.rows.numpy())
    had = f", and `conformalize` had {rows:,}"
    if each:
        had = f" in each {each}, and some had fewer or were not given to `conformalize`"
    elif rows >= needed and not conformal.effective_rows.numpy():
        had = " that have this output, or for a band or a total all outputs"
    if conformal.effective_rows.numpy():
        had += ". With weights, each row counts as its own over the largest"
    sets = "Those classes are in every set" if by_class else "Those sets are full"
    result = "Those intervals are as wide as the bounds" if conformal.acceptance is None else sets
    warn(
        f"A guarantee at level {level:g} needs at least {needed:,} held-out rows{had}. "
        f"{result}. Pass it more rows, or ask for a lower level."
    )
    return found
