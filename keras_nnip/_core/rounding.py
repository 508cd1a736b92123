"""Allowances for float32, so that no comparison with a target or a threshold turns on one bit."""

import numpy as np
import tensorflow as tf

# In units of the dtype's epsilon. It covers the rounding of the target, that of an interval's end,
# and a last bit of the network's output that differs between eager, compiled and exported code.
_STEPS = 2
# The same row's score differs a little between batch sizes, and between eager and compiled code.
# That matters most where many rows share a score, since they would all fall outside together.
_MARGIN, _MARGIN_AT_TIES = 1e-5, 1e-3
# It keeps a divisor, or what is under a root or a logarithm, above 0 in float32.
TINY = 1e-30


def _share(dtype: tf.DType) -> float:
    return _STEPS * float(np.finfo(dtype.as_numpy_dtype).eps)


def rounding_error(size: tf.Tensor) -> tf.Tensor:
    """A bound on what rounding does to numbers of this size."""
    return _share(size.dtype) * tf.abs(size)


def least_sd(size: tf.Tensor) -> tf.Tensor:
    """About half the step between numbers of this size. No smaller error can be seen."""
    return _share(size.dtype) / (2 * _STEPS) * tf.abs(size)


def outward(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each end, moved by its `rounding_error`. As a product, it keeps infinite ends as they are."""
    less, more = 1 - _share(low.dtype), 1 + _share(low.dtype)
    return tf.minimum(low * less, low * more), tf.maximum(high * less, high * more)


def with_margin(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Thresholds that the `counts` rows with each score stay under, however they are computed."""
    return scores + np.where(counts > 1, _MARGIN_AT_TIES, _MARGIN) * np.hypot(1, scores)


def is_on(targets: np.ndarray, bound: np.ndarray) -> np.ndarray:
    """Also where they were rounded to float32, and the bound was not."""
    return (targets == bound) | (targets == bound.astype(np.float32))


def outer_bounds(bounds: np.ndarray, dtype: tf.DType) -> np.ndarray:
    """`[2, K]`: the nearest numbers of `dtype` that hold `bounds`, however targets write them.

    A float32 target on a bound of 0.05 is 0.0500000007, and a float32 bound may stand for 0.05.
    """
    sign, kind = np.array([[-1], [1]]), dtype.as_numpy_dtype
    with np.errstate(over="ignore"):
        single = bounds.astype(np.float32)
        written = np.where(single == bounds, single.astype(str).astype(float), single)
        wanted = np.maximum(sign * bounds, sign * written)
        nearest = wanted.astype(kind)
    return sign * np.where(nearest < wanted, np.nextafter(nearest, kind(np.inf)), nearest) + 0.0
