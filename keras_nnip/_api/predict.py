"""`predict`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._data.batches import Batches
from keras_nnip._data.models import Compiled, batch_size_for, ready_heads
from keras_nnip._layer import distribution
from keras_nnip._layer.distribution import PredictiveNormal


def _joined(*parts: Any) -> Any:
    if isinstance(parts[0], PredictiveNormal):
        return distribution.concatenate(parts)
    return tf.concat(parts, 0)


def predict(
    model: keras.Model, x: Any, *, batch_size: int | None = None, steps: int | None = None
) -> Any:
    """`model(x, training=False)` in compiled batches, for `x` in any form that `fit` takes.

    It uses XLA if the model was compiled with it. It raises if a head is uncalibrated, or if the
    weights have changed since calibration.

    >>> predict(calibrated_model, x).stddev().shape
    TensorShape([200, 1])
    """
    heads = ready_heads(model)
    cache = heads[0]._engine.compiled
    xla = bool(model.jit_compile)
    key = (id(model), xla, *((h._engine.likelihood(), h._engine.float32_suffices) for h in heads))
    if key not in cache:
        cache[key] = Compiled(lambda x: model(x, training=False), model, xla)
    batches = Batches((x, None, None), batch_size_for(model, batch_size), steps, once=True)
    parts = [cache[key](inputs) for inputs, _, _ in batches]
    if not parts:
        if not hasattr(keras.tree.flatten(x)[0], "shape"):
            raise ValueError("There are no rows to predict: the data is empty or used up.")
        return model(keras.tree.map_structure(np.asarray, x), training=False)
    return keras.tree.map_structure(_joined, *parts)
