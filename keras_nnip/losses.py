"""Losses on the head's distribution."""

import math
from typing import Any

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._core.distributions import align
from keras_nnip._layer.distribution import PredictiveNormal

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

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if isinstance(y_pred, PredictiveNormal):
            nll = -y_pred.log_prob(y_true)
        else:
            # Keras first tries a loss on a bare placeholder.
            mean = tf.convert_to_tensor(y_pred)
            nll = (tf.square(align(y_true, mean) - mean) + math.log(2 * math.pi)) / 2
        _private.copy_annotations(y_pred, nll, logits=False)
        return super().__call__(y_true, nll, sample_weight)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return tf.reduce_mean(y_pred, -1)
