"""Losses on the head's distribution."""

import math
from typing import Any

import keras
from keras import ops

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._layer.scored import errors
from keras_nnip._warnings import warn

__all__ = ["GaussianNLL"]


@keras.saving.register_keras_serializable("keras_nnip")
class GaussianNLL(keras.losses.Loss):
    """The negative log density of the targets, averaged over the outputs.

    Inside `fit` the variance is 1, so this trains as half the squared error does. On a calibrated
    model `evaluate` uses the real variance.

    >>> calibrated_model.compile("adam", losses.GaussianNLL())
    >>> bool(np.isfinite(calibrated_model.evaluate(x, y, verbose=0)))
    True
    """

    @backend.uncompiled
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        error, sd = errors(y_true, y_pred, for_loss=True)
        if sd is None:
            warn(
                "GaussianNLL got a plain tensor, which has no error bars, and so used a variance "
                "of 1. That suits training. To score a model, use evaluate, or pass model(x) or "
                "keras_nnip.predict(model, x)."
            )
            sd = ops.ones_like(error)
        nll = ops.log(sd) + (ops.square(error / sd) + math.log(2 * math.pi)) / 2
        _private.copy_annotations(y_pred, nll, logits=False)
        return super().__call__(y_true, nll, sample_weight)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return ops.mean(y_pred, -1)
