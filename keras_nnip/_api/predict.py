"""`predict`."""

from functools import partial
from typing import Any

import keras
import numpy as np

from keras_nnip._backend import backend
from keras_nnip._core.rows import Query, count_numbers
from keras_nnip._data import calls, frames
from keras_nnip._data.batches import Batches
from keras_nnip._data.models import kept, ready_heads
from keras_nnip._graph.reading import Reading
from keras_nnip._layer.distribution import (
    PredictiveNormal,
    concatenate,
    evaluation_of,
    without_tables,
)
from keras_nnip._layer.evaluation import Evaluation, Serving
from keras_nnip._layer.head import SparseGPHead

# Beyond so many numbers of features, further batches compute all their parts at once.
_MOST_HELD = 2**28


def as_ready(outputs: Any, serving: Serving | None = None) -> Any:
    """A model's outputs, for heads that are known to be ready and so need not check."""

    def again(output: Any) -> Any:
        evaluation = evaluation_of(output)
        return PredictiveNormal._of(evaluation.as_ready(serving)) if evaluation else output

    return keras.tree.map_structure(again, outputs)


def _deferred(outputs: Any, heads: list[SparseGPHead]) -> tuple[Any, dict[tuple[int, int], Any]]:
    """What heads with steps or pixels have read, by their outputs' places and their own.

    A distribution that leaves a graph computes all its parts. For each pixel, they cost many times
    the network, and most callers want only one.
    """
    flat, readings = keras.tree.flatten(outputs), {}
    for place, call in enumerate(map(evaluation_of, flat)):
        if call and call.reading.mean.shape.rank > 2:
            reading, head = call.reading, [h._freshness for h in heads].index(call.freshness)
            flat[place] = reading.output
            readings[place, head] = reading.mean, reading.mask, reading.query()
    return keras.tree.pack_sequence_as(outputs, flat) if readings else outputs, readings


def _resumed(outputs: Any, readings: dict[tuple[int, int], Any], heads: list[SparseGPHead]) -> Any:
    """Each holds the head's state as it is now, so it is still a snapshot."""
    flat = keras.tree.flatten(outputs)
    for (place, index), (mean, mask, query) in readings.items():
        head = heads[index]
        reading = Reading(flat[place], mean, mask, partial(Query._make, query))
        call = Evaluation(head._freshness, head._setup(), reading, [], ready=True)
        flat[place] = PredictiveNormal._of(call)
    return keras.tree.pack_sequence_as(outputs, flat)


def predict(
    model: keras.Model, x: Any, *, batch_size: int | None = None, steps: int | None = None
) -> Any:
    """`model(x, training=False)` in compiled batches, for `x` in any form that `fit` takes.

    On TensorFlow it uses XLA if the model was compiled with it. It raises if a head is uncalibrated
    or the weights have changed since. It has no gradient in `x`, unlike `joint`.
    With an answer for each step or pixel, each kind of error bar is computed when first asked for.

    >>> predict(calibrated_model, x).stddev().shape
    TensorShape([200, 1])
    """
    heads, xla = ready_heads(model), backend.wants_xla(model)

    def function(outputs: Any) -> tuple[Any, dict[tuple[int, int], Any]]:
        outputs = as_ready(outputs)
        return (outputs, {}) if xla else _deferred(outputs, heads)

    compiled = kept(model, "predict", lambda: calls.in_batches(model, function, xla))
    batches = Batches.for_calibrated(model, (x, None, None), batch_size, steps)
    parts, held = list[Any](), 0
    for outputs, readings in compiled(inputs for inputs, _, _ in batches):
        held += count_numbers(readings)
        outputs = _resumed(outputs, readings, heads) if readings else outputs
        if parts and (not readings or held > _MOST_HELD):
            outputs = keras.tree.map_structure(without_tables, outputs)
        parts.append(outputs)
    if not parts:
        if batches.rows is None:
            raise ValueError("There are no rows to predict: the data is empty or used up.")
        x = frames.as_inputs(model, frames.by_name(model, x))
        return model(keras.tree.map_structure(np.asarray, x), training=False)
    return keras.tree.map_structure(concatenate, *parts)
