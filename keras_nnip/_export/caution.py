"""Keeps the answers of LiteRT and ONNX on the safe side of the live model's."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._graph.reading import Reading
from keras_nnip._layer.distribution import PredictiveNormal

Named = dict[str, tf.Tensor]
# LiteRT's arithmetic stops at 3.4e38, which a small scale may then shrink.
_HUGE = 1e30


class _Decision(NamedTuple):
    safer: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    at_nan: float | bool  # what the live model answers for a row with NaN


_DECISIONS = {
    "lower": _Decision(tf.minimum, np.nan),
    "upper": _Decision(tf.maximum, np.nan),
    "set": _Decision(tf.logical_or, True),
    "accept": _Decision(tf.logical_and, False),
    "select": _Decision(tf.logical_and, False),
    "p_value": _Decision(tf.maximum, 0),
}
_KINDS = re.compile(r"(lower|upper|set|accept|select)(?=_[\d_]+$)|(p_value|stddev|novelty)$")


def kind_of(name: str) -> str | None:
    """The kind of answer that an output's name shows. None if it has no safe side, as a mean."""
    return found[0] if (found := _KINDS.search(name)) else None


def safer(high: Named, low: Named) -> Named:
    """For each decision, the safer of those made at the two ends of the variance's rounding.

    Either end alone moves the scores, and rows that tie on a threshold would all cross it.
    """
    kinds = {name: kind for name in high if (kind := kind_of(name)) in _DECISIONS}
    return high | {name: _DECISIONS[k].safer(high[name], low[name]) for name, k in kinds.items()}


def unchecked_inputs(inputs: object) -> list[tf.Tensor]:
    """The float inputs; or none, if the network that was just traced looks for missing values."""
    ops = tf.compat.v1.get_default_graph().get_operations()
    if any(op.type in ("IsNan", "IsFinite", "IsInf") for op in ops):
        return []
    dense = [each for each in tf.nest.flatten(inputs) if isinstance(each, tf.Tensor)]
    return [each for each in dense if each.dtype.is_floating and each.shape.rank]


def _finite(tensor: tf.Tensor, axes: int | list[int]) -> tf.Tensor:
    return tf.reduce_all(tf.abs(tf.cast(tensor, tf.float32)) < _HUGE, axes)


def for_finite_rows(
    named: Named, dist: PredictiveNormal, reading: Reading, inputs: Sequence[tf.Tensor]
) -> Named:
    """A head's outputs, with the live model's answers at NaN and at an open end.

    A converter may turn a comparison around, and a runtime's ReLU or pooling may drop a NaN.
    """
    positions = tf.shape(dist.loc)[:-1]
    finite = _finite(dist.loc, -1) & tf.reshape(_finite(reading.query().inputs, -1), positions)
    for each in inputs:
        rows = _finite(each, list(range(1, each.shape.rank)))
        finite &= tf.reshape(rows, [-1] + [1] * (dist.loc.shape.rank - 2))
    result = {}
    for name, value in named.items():
        kind = kind_of(name)
        if kind in ("lower", "upper"):
            value = tf.where(value > _HUGE, np.inf, tf.where(value < -_HUGE, -np.inf, value))
        at_nan = _DECISIONS[kind].at_nan if kind in _DECISIONS else np.nan
        otherwise = tf.constant(at_nan, value.dtype)
        result[name] = tf.where(finite if kind == "accept" else finite[..., None], value, otherwise)
    return result
