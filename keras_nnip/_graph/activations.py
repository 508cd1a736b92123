"""Tells what an activation is from the numbers that it returns, however it was written."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from scipy import special

from keras_nnip._backend.interface import Native
from keras_nnip._graph import probe

Function = Callable[[Native], Native]


class Activation(NamedTuple):
    """What an activation does. `kind` is a likelihood's name, "relu", "linear" or "other".

    It is "linear" if the output could be logits.
    """

    kind: str
    exact: bool = False  # the plain softmax or sigmoid, whose input is therefore the logits
    slope: float | None = None  # of a ReLU, below zero


OTHER = Activation("other")


def _grid(like: keras.KerasTensor) -> np.ndarray:
    """Rows such as `like`, of eighths from -4 to 4, which every float type holds exactly."""
    middle, width = [min(size or 3, 3) for size in like.shape[1:-1]], like.shape[-1] or 3
    return np.random.default_rng(0).integers(-32, 33, [8 + 64 // width, *middle, width]) / 8


def _apply(function: Function, x: np.ndarray, dtype: str) -> np.ndarray:
    """`function(x)` as `[rows and positions, width]`; all NaN if it fails or changes the size."""
    dtype = dtype if "float" in dtype else "float32"
    found = probe.quietly(lambda: function(keras.ops.convert_to_tensor(x, dtype)))
    fits = found is not None and found.size == x.size and found.dtype.kind not in "OSU"
    values = found.astype(float) if fits else np.full(x.shape, np.nan)
    return values.reshape(-1, x.shape[-1])


def acts_on_each_position(function: Function, like: keras.KerasTensor) -> bool:
    """Whether the function treats each row, and each step or pixel, apart from the others."""
    x = np.abs(_grid(like)) + 1 / 8
    apart = x.reshape(-1, *(x.ndim - 2) * [1], x.shape[-1])
    half = len(apart) // 2
    together, alone = _apply(function, x, like.dtype), _apply(function, apart[:half], like.dtype)
    close = np.allclose(together[:half], alone, rtol=1e-2, atol=1e-4, equal_nan=True)
    return close and bool(np.isfinite(alone).any())


def _is_affine(x: np.ndarray, y: np.ndarray, tolerance: float) -> bool:
    """Whether each column of `y` is `a x + b` with `a` not 0."""
    x, y = x - x.mean(0), y - y.mean(0)
    fitted = x * (x * y).sum(0) / (x * x).sum(0)
    return bool((np.abs(y - fitted).max(0) < tolerance * np.abs(fitted).max(0)).all())


def classify(function: Function, like: keras.KerasTensor, half_precision: bool) -> Activation:
    """What `function` does to tensors such as `like`."""
    tolerance = 5e-2 if half_precision else 1e-4
    grid = _grid(like)
    x, y = grid.reshape(-1, grid.shape[-1]), _apply(function, grid, like.dtype)

    def equals(expected: np.ndarray, found: np.ndarray = y) -> bool:
        return np.allclose(found, expected, rtol=tolerance, atol=0)

    with np.errstate(all="ignore"):
        if x.shape[1] > 1 and (y > 0).all() and equals(np.ones(1), y.sum(1)):
            return Activation("categorical", equals(special.softmax(x, 1)))
        if x.shape[1] > 1 and equals(np.ones(1), np.exp(y).sum(1)):
            return Activation("linear")  # log-probabilities are logits
        if equals(special.expit(x)):
            return Activation("bernoulli", exact=True)
        # A scaled sigmoid is tried near 0, where even a steep one has not yet rounded to 1.
        if _is_affine(x, special.logit(_apply(function, grid / 4, like.dtype)), tolerance / 2):
            far = _apply(function, 16 * grid, like.dtype)
            if ((far >= 0) & (far <= 1)).all():
                return Activation("bernoulli")
        # A cap, as in ReLU6, shows only far out.
        stretch = 2.0**5 if half_precision else 2.0**20
        far = _apply(function, stretch * grid, like.dtype)
        if _is_affine(x, y, tolerance) and _is_affine(x, far, tolerance):
            return Activation("linear")
        slope = float(np.median(y[x < 0] / x[x < 0]))
        relu = np.where(x > 0, x, slope * x)
        if equals(relu) and equals(stretch * relu, far):
            return Activation("relu", slope=round(slope, 7) + 0.0)
    return OTHER
