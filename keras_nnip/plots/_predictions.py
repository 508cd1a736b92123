"""The model's distribution, and numbers from it."""

from typing import Any

import keras
import numpy as np
from scipy import special

from keras_nnip._api.predict import predict
from keras_nnip._layer.distribution import PredictiveNormal


def checked_predict(model: keras.Model, x: Any) -> PredictiveNormal:
    dist = predict(model, x)
    if not isinstance(dist, PredictiveNormal):
        raise ValueError(
            "A plot needs a model whose only output is a SparseGPHead's. Make one for the output "
            "that you want: keras.Model(model.input, head.output)."
        )
    if not len(dist):
        raise ValueError("x has no rows. Pass at least one.")
    if not np.isfinite(to_numpy(dist.mean()) + to_numpy(dist.variance())).all():
        raise ValueError(
            "Some predictions are not finite. Drop the rows of x with NaN or infinity."
        )
    return dist


def classifies(dist: PredictiveNormal) -> bool:
    return dist._likelihood.takes_logits


def to_numpy(tensor: Any) -> np.ndarray:
    return np.asarray(tensor, np.float64)


def half_width(level: float) -> float:
    return special.ndtri((1 + level) / 2)
