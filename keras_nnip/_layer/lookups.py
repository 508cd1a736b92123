"""Reads a distribution's tables: at once where they are known, and else as a graph runs.

An eager call and an export know them. A user's `tf.function` does not, so it follows later calls.
"""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._conformal.groups import KEY_LIMIT
from keras_nnip._conformal.guarantees import Conformal
from keras_nnip._conformal.nonconformity import SIDES
from keras_nnip._conformal.thresholds import rows_needed
from keras_nnip._inference.schema import Packing
from keras_nnip._warnings import warn


def check_share(name: str, value: Any, example: float) -> float:
    number = np.asarray(value)[()] if tf.is_tensor(value) and hasattr(value, "numpy") else value
    if not isinstance(number, numbers.Real) or not 0 < float(number) < 1:
        raise ValueError(
            f"`{name}` must be one plain number between 0 and 1, such as {example}. Got {value!r}."
        )
    # As it was written: a float32's 0.99 is a little more than 0.99.
    return float(str(number)) if isinstance(number, np.floating) else float(number)


def normal_score(level: float, side: str) -> float:
    if not isinstance(side, str) or side not in SIDES:
        raise ValueError(f"`side` must be one of {list(SIDES)}. Got {side!r}.")
    return float(-special.ndtri((1 - level) / (2 if side == "both" else 1)))


def unpacked(places: Packing, vector: tf.Tensor) -> Any:
    """The block in float64, which the keys of cells and groups need."""
    if tf.is_symbolic_tensor(vector):
        return places.unpack(vector)
    with tf.init_scope():
        return places.unpack(vector)


def folded(dtype: tf.DType, function: Callable[..., tf.Tensor], *arguments: Any) -> tf.Tensor:
    """`function(*arguments)`. From known arguments it is a constant, also inside a graph."""
    if tf.executing_eagerly() or any(map(tf.is_symbolic_tensor, tf.nest.flatten(arguments))):
        return tf.cast(function(*arguments), dtype)
    with tf.init_scope():
        value = np.asarray(function(*arguments))
    return tf.constant(value, dtype)


def known_absent(block: Any) -> bool:
    return not tf.is_symbolic_tensor(block.rows) and not block.rows.numpy()


def if_present(block: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if tf.is_symbolic_tensor(block.rows):
        return tf.where(block.rows > 0, then(), otherwise())
    return otherwise() if known_absent(block) else then()


def threshold(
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
    result = (
        "Those intervals are as wide as the bounds"
        if conformal.acceptance is None
        else "Those sets are full" * (not by_class) or "Those classes are in every set"
    )
    warn(
        f"A guarantee at level {level:g} needs at least {rows_needed(level):,} held-out rows{had}. "
        f"{result}. Pass it more rows, or ask for a lower level."
    )
    return found


def ends(at_score: Callable[[Any], tf.Tensor], t: tf.Tensor, side: str) -> tuple[Any, Any]:
    endless = tf.constant(np.inf, t.dtype)
    return at_score(-(endless if side == "upper" else t)), at_score(
        endless if side == "lower" else t
    )
