"""Runs a chain of ops as one graph, which calls of the same shapes share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import tensorflow as tf

from keras_nnip._core.rows import Rows


@dataclass(frozen=True)
class _Signature:
    specs: tuple[tf.TensorSpec | None, ...]
    structure: Any = field(compare=False)


@lru_cache(maxsize=256)
def _graph(function: Callable[..., Any], signature: _Signature, fixed: Any, xla: bool) -> Any:
    def flat(*tensors: tf.Tensor) -> Any:
        given = iter(tensors)
        leaves = [spec and next(given) for spec in signature.specs]
        return function(*tf.nest.pack_sequence_as(signature.structure, leaves), *fixed)

    traced = tf.function(flat, autograph=False, jit_compile=xla)
    return traced.get_concrete_function(*filter(None, signature.specs))


def in_graph(function: Callable[..., Any], tensors: tuple, *fixed: Any, xla: bool = False) -> Any:
    """`function(*tensors, *fixed)`. The `tensors` may be nested, and the `fixed` need a hash."""
    specs = tf.nest.map_structure(
        lambda t: None if t is None else tf.TensorSpec(t.shape, t.dtype), tensors
    )
    graph = _graph(function, _Signature(tuple(tf.nest.flatten(specs)), specs), fixed, xla)
    return graph(*(leaf for leaf in tf.nest.flatten(tensors) if leaf is not None))


def quickly(function: Callable[..., Any], block: Any, rows: Rows, *fixed: Any) -> Any:
    """`function(block, rows, *fixed)`. On one row, a graph is several times as quick."""
    if rows.size == 1:  # A call with more is seldom one of many, which would repay the trace.
        return in_graph(function, (block, rows), *fixed)
    return function(block, rows, *fixed)
