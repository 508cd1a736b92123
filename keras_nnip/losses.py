"""Losses on the head's distribution."""

import math
import numbers
from typing import TYPE_CHECKING, TypeAlias

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._graph.losses import CENSORED_FORM, check_flags
from keras_nnip._layer.scored import errors
from keras_nnip._warnings import warn

if TYPE_CHECKING:
    import jax
    import tensorflow as tf
    import torch

__all__ = ["CensoredNLL", "GaussianNLL"]

Tensor: TypeAlias = "tf.Tensor | jax.Array | torch.Tensor"  # of the backend in use
# From this score on, so many terms of the continued fraction are exact in float32.
_FAR_SCORE, _TERMS = 2.5, 16


@keras.saving.register_keras_serializable("keras_nnip")
class GaussianNLL(keras.losses.Loss):
    """The negative log density of the targets, averaged over the outputs.

    Inside `fit` the variance is 1, so this trains as half the squared error does. On a calibrated
    model `evaluate` uses the real variance. A target that is NaN adds 0.

    >>> calibrated_model.compile("adam", losses.GaussianNLL())
    >>> bool(np.isfinite(calibrated_model.evaluate(x, y, verbose=0)))
    True
    """

    @backend.uncompiled
    def __call__(self, y_true: object, y_pred: object, sample_weight: object = None) -> Tensor:
        error, sd, known = errors(y_true, y_pred, for_loss=True)
        if sd is None:
            warn(
                "GaussianNLL got a plain tensor, which has no error bars, and so used a variance "
                "of 1. That suits training. To score a model, use evaluate, or pass model(x) or "
                "keras_nnip.predict(model, x)."
            )
            sd = ops.ones_like(error)
        nll = ops.log(sd) + (ops.square(error / sd) + math.log(2 * math.pi)) / 2
        nll = ops.where(known, nll, 0.0)
        _private.copy_annotations(y_pred, nll, logits=False)
        # Keras would turn a distribution into a tensor, so `call` gets the scores as `y_pred`.
        return super().__call__(y_true, nll, sample_weight)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return ops.mean(y_pred, -1)


def _log_survival(z: Tensor) -> Tensor:
    """`log(1 - Φ(z))`. For large `z` that cancels, so it uses Laplace's continued fraction."""
    near, far = ops.minimum(z, _FAR_SCORE), ops.maximum(z, _FAR_SCORE)
    hazard = far
    for term in range(_TERMS, 0, -1):
        hazard = far + term / hazard
    tail = -(ops.square(far) + math.log(2 * math.pi)) / 2 - ops.log(hazard)
    return ops.where(z < _FAR_SCORE, ops.log((1 - ops.erf(near / math.sqrt(2))) / 2), tail)


@keras.saving.register_keras_serializable("keras_nnip")
class CensoredNLL(keras.losses.Loss):
    """The Tobit loss, for a model of one output, with or without a head.

    Each target is a value and a flag, which is 1 if it was observed and 0 if the truth is greater.
    The network learns the true value's mean. On log times, this is a log-normal accelerated failure
    time model. A NaN value is skipped. Inside a graph, any other flag makes the loss NaN.

    Args:
        sd: Roughly the sd of the true values around the prediction, in the target's units.

    >>> round(float(losses.CensoredNLL()(np.array([[0.0, 0.0]]), np.zeros((1, 1)))), 3)
    0.693
    """

    def __init__(self, sd: float = 1.0, **kwargs: object) -> None:
        if isinstance(sd, bool) or not isinstance(sd, numbers.Real) or not 0 < float(sd) < math.inf:
            raise ValueError(f"`sd` must be a positive number, such as 1.0. Got {sd!r}.")
        super().__init__(**{"name": "censored_nll", **kwargs})
        self._sd: float = float(sd)

    def __call__(self, y_true: ArrayLike, y_pred: object, sample_weight: object = None) -> Tensor:
        if not keras.ops.is_tensor(y_true) and np.shape(y_true)[-1:] == (2,):
            value, flag = np.moveaxis(np.asarray(y_true, float), -1, 0)
            check_flags(np.isin(flag, (0, 1)) | np.isnan(value))
        return super().__call__(y_true, y_pred, sample_weight)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if y_true.shape[-1] != 2 or y_pred.shape[-1] != 1 or len(y_true.shape) != len(y_pred.shape):
            shapes = f"{tuple(y_true.shape)}, for an output of {tuple(y_pred.shape)}"
            raise ValueError(f"{CENSORED_FORM} The output must be 1 wide. Got shape {shapes}.")
        value, flag = y_true[..., 0], y_true[..., 1]
        z = (ops.where(ops.isnan(value), 0.0, value) - y_pred[..., 0]) / self._sd
        observed = (ops.square(z) + math.log(2 * math.pi)) / 2 + math.log(self._sd)
        censored = ops.where(ops.equal(flag, 0), -_log_survival(z), math.nan)
        return ops.where(ops.isnan(value), 0.0, ops.where(ops.equal(flag, 1), observed, censored))

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "sd": self._sd}
