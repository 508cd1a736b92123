"""Runs a chain of ops as one graph, which calls of the same shapes share."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TypeVar

import numpy as np
import tensorflow as tf

from keras_nnip._core.rows import Rows

Result = TypeVar("Result")


@lru_cache(maxsize=256)
def _graph(function: Callable[..., Result], specs: tuple, fixed: tuple, xla: bool) -> Callable:
    def flat(*tensors: tf.Tensor) -> Result:
        given = iter(tensors)
        leaves = [spec and next(given) for spec in tf.nest.flatten(specs)]
        return function(*tf.nest.pack_sequence_as(specs, leaves), *fixed)

    traced = tf.function(flat, autograph=False, jit_compile=xla)
    return traced.get_concrete_function(*filter(None, tf.nest.flatten(specs)))


def in_graph(
    function: Callable[..., Result], tensors: tuple, *fixed: Hashable, xla: bool = False
) -> Result:
    """`function(*tensors, *fixed)`. The `tensors` may be nested, and the `fixed` need a hash."""
    specs = tf.nest.map_structure(
        lambda t: None if t is None else tf.TensorSpec(t.shape, t.dtype), tensors
    )
    leaves = (leaf for leaf in tf.nest.flatten(tensors) if leaf is not None)
    return _graph(function, specs, fixed, xla)(*leaves)


def if_any(
    stored: tf.Tensor, then: Callable[[], Result], otherwise: Callable[[], Result]
) -> Result:
    """`then()` if a stored array has any value but 0, and else `otherwise()`. It also traces."""
    if (known := tf.get_static_value(stored)) is None:
        return tf.cond(tf.reduce_any(stored != 0), then, otherwise)
    return then() if np.any(known) else otherwise()


def quickly(function: Callable[..., Result], block: tuple, rows: Rows, *fixed: Hashable) -> Result:
    """`function(block, rows, *fixed)`. On one row, a graph is several times as quick."""
    if rows.size == 1:  # A call with more is seldom one of many, which would repay the trace.
        return in_graph(function, (block, rows), *fixed)
    return function(block, rows, *fixed)
