"""Reads a head's thresholds, eagerly or in a graph.

An eager call and an export know at once which blocks a head has. A user's `tf.function` finds out
as it runs, so that it follows a later `conformalize`.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_nnip._conformal.groups import Keys, for_each_row
from keras_nnip._conformal.guarantees import Conformal
from keras_nnip._conformal.thresholds import rows_needed
from keras_nnip._core.types import Array
from keras_nnip._warnings import warn

NO_GROUPS = (
    "This head has no groups, so it cannot keep the level in each. First pass `groups` to "
    "keras_nnip.conformalize or keras_nnip.track, and predict again; or leave them out here. "
    "`calibrate` and `update` end those of `conformalize`."
)

# A bool where the answer is known now, and a tensor where only the running graph can tell.
Condition: TypeAlias = bool | tf.Tensor
# A value, or a function that computes it if it is needed.
Branch: TypeAlias = tf.Tensor | ArrayLike | Callable[[], tf.Tensor]
# Unpacks one of a head's blocks, given its name.
Tables: TypeAlias = Callable[[str], Any]


class _FittedToRows(Protocol):
    @property
    def rows(self) -> Array: ...


def folded(dtype: tf.DType, function: Callable[..., tf.Tensor], *arguments: object) -> tf.Tensor:
    """`function(*arguments)`, folded to a constant in a graph if the arguments are all known."""
    if tf.executing_eagerly() or any(map(tf.is_symbolic_tensor, tf.nest.flatten(arguments))):
        return tf.cast(function(*arguments), dtype)
    with tf.init_scope():
        value = np.asarray(function(*arguments))
    return tf.constant(value, dtype)


def static(tensor: tf.Tensor) -> Condition:
    """A boolean tensor as a bool, if its value is known now."""
    return tensor if (value := tf.get_static_value(tensor)) is None else bool(value)


def holds(predicate: Callable[..., tf.Tensor], *blocks: object) -> Condition:
    """Whether `predicate(*blocks)` is true."""
    return static(folded(tf.bool, predicate, *blocks))


def is_present(block: _FittedToRows) -> Condition:
    """Whether the head has this block. An absent one is all zeros."""
    return block.rows > 0 if tf.is_symbolic_tensor(block.rows) else float(block.rows) > 0


def either(condition: Condition, yes: Branch, no: Branch) -> tf.Tensor:
    """`tf.where`, which computes only one branch if the condition is known now."""

    def value(branch: Branch) -> tf.Tensor:
        return branch() if callable(branch) else branch

    if isinstance(condition, bool):
        return value(yes if condition else no)
    return tf.where(condition, value(yes), value(no))


def required(condition: Condition, problem: str) -> Condition:
    """Raises if the condition is known to be false, and otherwise returns it.

    A running graph cannot raise, so the caller must give the widest answer where it is false.
    """
    if condition is False:
        raise ValueError(problem)
    return condition


def threshold(
    conformal: Conformal, level: Array | float, slots: Array | int, keys: Keys, dtype: tf.DType
) -> tf.Tensor:
    """The held-out scores' quantile at `level`, for each slot and for each row's group.

    It is infinite where there were too few held-out rows, with a warning if that is known now.
    """

    def of_groups(keys: Array | None) -> tf.Tensor:
        found = folded(dtype, Conformal.at, conformal, level, slots, keys)
        if (known := tf.get_static_value(found)) is not None and not np.isfinite(known).all():
            by_class = conformal.acceptance is not None and np.ndim(slots) > 0
            warn(_too_few_rows(conformal, float(np.max(level)), keys is not None, by_class))
        return found

    return for_each_row(of_groups, keys)


def _too_few_rows(conformal: Conformal, level: float, by_group: bool, by_class: bool) -> str:
    needed, rows, weighted = rows_needed(level), int(conformal.rows), bool(conformal.effective_rows)
    had = f", and `conformalize` had {rows:,}"
    if each := " and ".join(["group"] * by_group + ["class"] * by_class):
        had = f" in each {each}, and some had fewer or were not given to `conformalize`"
    elif rows >= needed and not weighted:
        had = " that have this output, or for a band or a total all outputs"
    if weighted:
        had += ". With weights, each row counts as its own over the largest"
    sets = "Those classes are in every set" if by_class else "Those sets are full"
    result = "Those intervals are as wide as the bounds" if conformal.acceptance is None else sets
    return (
        f"A guarantee at level {level:g} needs at least {needed:,} held-out rows{had}. "
        f"{result}. Pass it more rows, or ask for a lower level."
    )
