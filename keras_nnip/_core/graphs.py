"""Runs a chain of small ops as one graph. On a few rows, that is several times as quick."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import tensorflow as tf

from keras_nnip._core.rows import Rows, each_column

_FEW_ROWS = 8  # A call with more is seldom one of many, which would repay the trace.


@dataclass(frozen=True)
class _Signature:
    specs: tuple[tf.TensorSpec | None, ...]
    structure: Any = field(compare=False)


@lru_cache(maxsize=64)
def _graph(function: Callable[..., Any], signature: _Signature, fixed: tuple[Any, ...]) -> Any:
    def flat(*tensors: tf.Tensor) -> Any:
        given = iter(tensors)
        leaves = [spec and next(given) for spec in signature.specs]
        return function(*tf.nest.pack_sequence_as(signature.structure, leaves), *fixed)

    return tf.function(flat, autograph=False).get_concrete_function(*filter(None, signature.specs))


def quickly(function: Callable[..., Any], block: Any, rows: Rows, *fixed: Any) -> Any:
    """`function(block, rows, *fixed)`. Blocks of one shape share a graph."""
    if rows.size > _FEW_ROWS:
        return function(block, rows, *fixed)
    specs = tf.nest.map_structure(
        lambda t: None if t is None else tf.TensorSpec(t.shape, t.dtype), block
    )
    structure = specs, each_column(lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), rows)
    graph = _graph(function, _Signature(tuple(tf.nest.flatten(structure)), structure), fixed)
    return graph(*(leaf for leaf in tf.nest.flatten((block, rows)) if leaf is not None))
