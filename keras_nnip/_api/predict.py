"""`predict`: a model's distributions for any amount of data, in compiled batches."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._backend import backend
from keras_nnip._core.rows import Query, count_numbers
from keras_nnip._data import calls
from keras_nnip._data.models import kept, ready_heads
from keras_nnip._data.new_rows import new_rows
from keras_nnip._graph.reading import Reading
from keras_nnip._inference.prediction import ROW_BLOCKS
from keras_nnip._layer.distribution import (
    PredictiveNormal,
    concatenate,
    evaluation_of,
    with_tables,
)
from keras_nnip._layer.evaluation import Evaluation, Serving
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.state import Snapshot, Vectors
from keras_nnip._layer.status import Freshness, Status

# Beyond so many numbers of features, further batches compute all their parts at once.
_MOST_HELD = 2**28
# By an output's place and its head's: the mean, the mask and the rows of a head whose parts are
# computed later, or None if the graph has computed them.
_Deferred: TypeAlias = dict[tuple[int, int], tuple[tf.Tensor, tf.Tensor | None, Query] | None]


def as_ready(
    outputs: object,
    serving: Serving | None = None,
    states: Mapping[Freshness, Snapshot] | None = None,
) -> Any:
    """A model's outputs, for heads that are known to be ready and so need not check."""

    def again(output: object) -> object:
        call = evaluation_of(output)
        if call is None:
            return output
        return PredictiveNormal._of(call.as_ready(serving, (states or {}).get(call.freshness)))

    return keras.tree.map_structure(again, outputs)


def _given(heads: list[SparseGPHead], vectors: Sequence[Vectors]) -> dict[Freshness, Snapshot]:
    """The heads' states, for a graph that is given their blocks and so reads no variable."""
    states = {}
    for head, own in zip(heads, vectors, strict=True):
        sized = {name: tf.ensure_shape(own[name], [head._state.sizes[name]]) for name in own}
        states[head._freshness] = head._state.now()._replace(vectors=sized)
    return states


def _deferred(outputs: object, heads: list[SparseGPHead], xla: bool) -> tuple[object, _Deferred]:
    """The outputs with plain tensors for heads that have steps or pixels, and what those read.

    A distribution that leaves a graph computes all its parts. For each pixel, they cost many times
    the network, and most callers want only one.
    """
    flat, readings = keras.tree.flatten(outputs), _Deferred()
    for place, call in enumerate(map(evaluation_of, flat)):
        if call:
            reading, head = call.reading, [h._freshness for h in heads].index(call.freshness)
            readings[place, head] = None
            if reading.mean.shape.rank > 2 and not xla:
                flat[place] = reading.output
                readings[place, head] = reading.mean, reading.mask, reading.query()
    return keras.tree.pack_sequence_as(outputs, flat), readings


def _resumed(
    outputs: object, readings: _Deferred, states: list[tuple[Freshness, Snapshot]]
) -> object:
    """Undoes `_deferred`, and gives each distribution the rest of its head's state."""
    flat = keras.tree.flatten(outputs)
    for (place, index), read in readings.items():
        freshness, state = states[index]
        if read is None:
            flat[place] = with_tables(flat[place], state.vectors)
            continue
        mean, mask, query = read
        assert state.setup is not None
        reading = Reading(flat[place], mean, mask, partial(Query._make, query))
        call = Evaluation(freshness, state.setup, reading, [], status=Status.READY, snapshot=state)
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

    # Taken once, so that all batches see one state, whatever another thread does meanwhile.
    states = [(head._freshness, head._state.now()) for head in heads]
    blocks = [{b: s.vectors[b] for b in ROW_BLOCKS if b in s.vectors} for _, s in states]

    def function(outputs: object, *vectors: Vectors) -> tuple[object, _Deferred]:
        return _deferred(as_ready(outputs, states=_given(heads, vectors)), heads, xla)

    compiled = kept(model, "predict", lambda: calls.in_batches(model, function, xla))
    batches = new_rows(model, (x, None, None), batch_size, steps, labelled=False)
    parts, held = list[object](), 0
    for outputs, readings in compiled((inputs for inputs, _, _ in batches), *blocks):
        held += (count := count_numbers(readings))
        if count or not parts:
            outputs = _resumed(outputs, readings, states)
        if parts and count and held > _MOST_HELD:
            outputs = keras.tree.map_structure(with_tables, outputs)
        parts.append(outputs)
    if not parts:
        if batches.rows is None:
            raise ValueError("There are no rows to predict: the data is empty or used up.")
        return model(keras.tree.map_structure(np.asarray, batches.inputs), training=False)
    joined = keras.tree.map_structure(concatenate, *parts)
    for output in keras.tree.flatten(joined):
        if isinstance(output, PredictiveNormal):
            output._note_rows(x)
    return joined
