"""Keras metrics of a regression head's error bars, for `compile` or to call directly.

They are NaN until the head is calibrated, and so inside `fit`. Read them from `evaluate`. They
skip a target that is NaN.
"""

import math

import keras
import numpy as np
from keras import ops
from scipy import special

from keras_nnip._backend import backend
from keras_nnip._layer.scored import errors, mask_of
from keras_nnip.losses import Tensor

__all__ = ["CRPS", "NLL", "CalibrationError", "Coverage", "IntervalWidth"]

_register = keras.saving.register_keras_serializable("keras_nnip")
_LEVELS = np.arange(0.05, 1, 0.05)


def _half_width(level: float | np.ndarray) -> np.ndarray:
    """Half the width of the standard Normal's central interval with this probability."""
    return special.ndtri((1 + level) / 2)


class _Average(keras.metrics.Metric):
    """The weighted mean of a score of the standardised error `z` and the sd."""

    _scores = 1  # how many `_score` gives for each target
    _default_name: str

    def __init__(self, name: str | None = None, dtype: str | None = None) -> None:
        super().__init__(name=name or self._default_name, dtype=dtype)
        self._total = self.add_variable((self._scores,), "zeros", name="total")
        self._count = self.add_variable((), "zeros", name="count")

    def _score(self, z: Tensor, sd: Tensor) -> Tensor:
        raise NotImplementedError

    @backend.uncompiled
    def update_state(self, y_true: object, y_pred: object, sample_weight: object = None) -> None:
        error, sd, known = errors(y_true, y_pred, for_loss=False)
        if sd is None:
            raise TypeError(
                f"{type(self).__name__} needs a distribution, such as model(x) or "
                "keras_nnip.predict(model, x) returns. model.predict gives only the mean."
            )
        weight = ops.ones_like(error, self.dtype) * ops.cast(known, self.dtype)
        for factor in (sample_weight, mask_of(y_pred)):
            if factor is not None:
                factor = ops.cast(ops.convert_to_tensor(factor), self.dtype)
                weight = weight * factor[(..., *(len(error.shape) - len(factor.shape)) * [None])]
        scores = ops.cast(self._score((error / sd)[..., None], sd[..., None]), self.dtype)
        scores = ops.where(ops.isnan(sd)[..., None], math.nan, scores)
        weighted = ops.where(weight[..., None] == 0, 0, scores) * weight[..., None]
        self._total.assign_add(ops.sum(ops.reshape(weighted, [-1, self._scores]), 0))
        self._count.assign_add(ops.sum(weight))

    def _means(self) -> Tensor:
        return ops.divide_no_nan(self._total, self._count)

    def result(self) -> Tensor:
        return self._means()[0]


@_register
class NLL(_Average):
    """Negative log-likelihood, in nats for each target value. Lower is better.

    >>> round(float(metrics.NLL()([0.0], tfp.distributions.Normal([[0.0]], 1.0))), 3)
    0.919
    """

    _default_name = "nll"

    def _score(self, z: Tensor, sd: Tensor) -> Tensor:
        return ops.log(sd) + (ops.square(z) + math.log(2 * math.pi)) / 2


@_register
class CRPS(_Average):
    """Continuous ranked probability score, in the target's units. Lower is better.

    >>> round(float(metrics.CRPS()([0.0], tfp.distributions.Normal([[0.0]], 1.0))), 3)
    0.234
    """

    _default_name = "crps"

    def _score(self, z: Tensor, sd: Tensor) -> Tensor:
        density = ops.exp(-ops.square(z) / 2) / math.sqrt(2 * math.pi)
        return sd * (z * ops.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))


class _Interval(_Average):
    def __init__(
        self, level: float = 0.95, name: str | None = None, dtype: str | None = None
    ) -> None:
        if not 0 < level < 1:
            raise ValueError(f"`level` must be between 0 and 1, such as 0.95. Got {level}.")
        super().__init__(name, dtype)
        self._level = float(level)

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "level": self._level}


@_register
class Coverage(_Interval):
    """The share of targets inside the central interval of probability `level`.

    >>> float(metrics.Coverage(0.95)([0.0, 3.0], tfp.distributions.Normal([[0.0], [0.0]], 1.0)))
    0.5
    """

    _default_name = "coverage"

    def _score(self, z: Tensor, sd: Tensor) -> Tensor:
        return ops.abs(z) <= float(_half_width(self._level))


@_register
class IntervalWidth(_Interval):
    """The mean width of the central interval of probability `level`.

    >>> round(float(metrics.IntervalWidth(0.95)([0.0], tfp.distributions.Normal([[0.0]], 1.0))), 2)
    3.92
    """

    _default_name = "interval_width"

    def _score(self, z: Tensor, sd: Tensor) -> Tensor:
        return 2 * float(_half_width(self._level)) * sd


@_register
class CalibrationError(_Average):
    """The mean distance between coverage and level, over the central 5%, 10% ... 95% intervals.

    >>> round(float(metrics.CalibrationError()([0.0], tfp.distributions.Normal([[0.0]], 1.0))), 2)
    0.5
    """

    _default_name = "calibration_error"
    _scores = len(_LEVELS)

    def _score(self, z: Tensor, sd: Tensor) -> Tensor:
        return ops.abs(z) <= ops.convert_to_tensor(_half_width(_LEVELS), ops.dtype(z))

    def result(self) -> Tensor:
        return ops.mean(ops.abs(self._means() - ops.convert_to_tensor(_LEVELS, self.dtype)))
