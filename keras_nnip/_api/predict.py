"""`predict`."""

import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._data.batches import Batches
from keras_nnip._data.models import Compiled, kept, ready_heads
from keras_nnip._layer import distribution
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.evaluation import Arithmetic


def call_ready(model: keras.Model, x: Any, arithmetic: Arithmetic) -> Any:
    """`model(x, training=False)` for heads that are known to be ready, and so do not check."""
    return as_ready(model, model(x, training=False), arithmetic)


def as_ready(model: keras.Model, outputs: Any, arithmetic: Arithmetic) -> Any:
    def again(output: Any) -> Any:
        source = output._source if isinstance(output, PredictiveNormal) else None
        if source is None or source.head is None:
            return output
        return source.head._distribution(
            source.reading,
            source.head._setup(),
            [model],
            training=source.training,
            arithmetic=arithmetic,
        )

    return keras.tree.map_structure(again, outputs)


def _joined(*parts: Any) -> Any:
    if isinstance(parts[0], PredictiveNormal):
        return distribution.concatenate(parts[0], parts[1:])
    return tf.concat(parts, 0)


def predict(
    model: keras.Model, x: Any, *, batch_size: int | None = None, steps: int | None = None
) -> Any:
    """`model(x, training=False)` in compiled batches, for `x` in any form that `fit` takes.

    It uses XLA if the model was compiled with it. It raises if a head is uncalibrated, or if the
    weights have changed since calibration. It has no gradient in `x`: use `model(x)` or `joint`.

    >>> predict(calibrated_model, x).stddev().shape
    TensorShape([200, 1])
    """
    ready_heads(model)
    xla = bool(model.jit_compile)
    compiled = kept(
        model, "predict", lambda: Compiled(lambda x: call_ready(model, x, Arithmetic()), model, xla)
    )
    batches = Batches.for_calibrated(model, (x, None, None), batch_size, steps)
    results = (compiled(inputs) for inputs, _, _ in batches)
    parts = list(itertools.islice(results, 1))
    parts += [keras.tree.map_structure(distribution.rows_of, result) for result in results]
    if not parts:
        if batches.rows is None:
            raise ValueError("There are no rows to predict: the data is empty or used up.")
        return model(keras.tree.map_structure(np.asarray, x), training=False)
    return keras.tree.map_structure(_joined, *parts)
