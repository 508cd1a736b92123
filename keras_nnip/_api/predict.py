"""`predict`."""

import itertools
from typing import Any

import keras
import numpy as np

from keras_nnip._data.batches import Batches
from keras_nnip._data.models import Compiled, kept, ready_heads
from keras_nnip._layer.distribution import (
    PredictiveNormal,
    concatenate,
    evaluation_of,
    without_tables,
)
from keras_nnip._layer.evaluation import Serving


def as_ready(outputs: Any, serving: Serving | None = None) -> Any:
    """A model's outputs, for heads that are known to be ready and so need not check."""

    def again(output: Any) -> Any:
        evaluation = evaluation_of(output)
        return PredictiveNormal._of(evaluation.as_ready(serving)) if evaluation else output

    return keras.tree.map_structure(again, outputs)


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

    def function(x: Any) -> Any:
        return as_ready(model(x, training=False))

    compiled = kept(model, "predict", lambda: Compiled(function, model, bool(model.jit_compile)))
    batches = Batches.for_calibrated(model, (x, None, None), batch_size, steps)
    results = (compiled(inputs) for inputs, _, _ in batches)
    parts = list(itertools.islice(results, 1))
    parts += [keras.tree.map_structure(without_tables, result) for result in results]
    if not parts:
        if batches.rows is None:
            raise ValueError("There are no rows to predict: the data is empty or used up.")
        return model(keras.tree.map_structure(np.asarray, x), training=False)
    return keras.tree.map_structure(concatenate, *parts)
