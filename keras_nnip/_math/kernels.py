"""Zonal kernels `k = r r' κ(u·u')`, where `r u` is the input with a 1 appended.

The radial factor lets the variance keep growing far from the data, as a ReLU network's error does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._math.linalg import Product, squared_norm

PSDKernel = tfp.math.psd_kernels.PositiveSemidefiniteKernel
# κ, from the cosine and a length scale.
Profile = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def _angle_terms(cosine: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    sine = tf.sqrt(tf.maximum(1 - tf.square(cosine), 1e-30))
    # LiteRT has no `acos`.
    order_zero = 1 - tf.atan2(sine, cosine) / np.pi
    return order_zero, cosine * order_zero + sine / np.pi


def arc_cosine(cosine: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    return _angle_terms(cosine)[1]


def neural_tangent(cosine: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    order_zero, order_one = _angle_terms(cosine)
    return (order_one + cosine * order_zero) / 2


def _chord(cosine: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    # The floor keeps the gradient finite on top of an inducing point.
    return tf.sqrt(tf.maximum(1 - cosine, 1e-30)) * (2**0.5 * scale)


def matern12(cosine: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    return tf.exp(_chord(cosine, -1 / length))


def matern32(cosine: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    exponent = _chord(cosine, -(3**0.5) / length)
    return (1 - exponent) * tf.exp(exponent)


def matern52(cosine: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    exponent = _chord(cosine, -(5**0.5) / length)
    return (1 + exponent * (exponent / 3 - 1)) * tf.exp(exponent)


def rbf(cosine: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    return tf.exp((cosine - 1) / tf.square(length))


def polar(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Radius `[..., 1]` and direction `[..., E + 1]` of `x` with a 1 appended."""
    radius = tf.sqrt(squared_norm(x) + 1)
    return radius, tf.concat([x, tf.ones_like(radius)], -1) / radius


class ZonalKernel(PSDKernel):  # type: ignore[valid-type, misc]
    """A TFP kernel whose matrix is one product and one elementwise pass."""

    def __init__(self, profile: Profile, length: tf.Tensor, product: Product = tf.matmul) -> None:
        self.profile, self.length, self.product = profile, length, product
        super().__init__(feature_ndims=1, dtype=length.dtype, name="ZonalKernel", parameters={})

    def _batch_shape(self) -> tf.TensorShape:
        return tf.TensorShape([])

    def _batch_shape_tensor(self) -> tf.Tensor:
        return tf.zeros([0], tf.int32)

    def _apply(self, x1: tf.Tensor, x2: tf.Tensor, example_ndims: int = 0) -> tf.Tensor:
        (r1, u1), (r2, u2) = polar(x1), polar(x2)
        return (r1 * r2)[..., 0] * self.profile(tf.reduce_sum(u1 * u2, -1), self.length)

    def _matrix(self, x1: tf.Tensor, x2: tf.Tensor) -> tf.Tensor:
        (r1, u1), (r2, u2) = polar(x1), polar(x2)
        cosine = self.product(u1, tf.linalg.matrix_transpose(u2))
        return r1 * self.profile(cosine, self.length) * tf.linalg.matrix_transpose(r2)


def diagonal(kernel: Any, x: tf.Tensor) -> tf.Tensor:
    """`k(x, x)` as a column. For a zonal kernel `κ(1) = 1`, which rounding would spoil."""
    return squared_norm(x) + 1 if isinstance(kernel, ZonalKernel) else kernel.apply(x, x)[:, None]


@dataclass(frozen=True)
class KernelFamily:
    """A kernel up to its length scale: zonal with a `profile`, or else the user's `custom` one."""

    profile: Profile | None = None
    lengths: tuple[float, ...] = (1.0,)
    custom: Callable[[tf.DType], Any] | None = None

    @property
    def usual_length(self) -> float:
        return min(self.lengths, key=lambda length: abs(np.log(length)))

    def at(self, length: tf.Tensor, product: Product = tf.matmul) -> Any:
        if self.profile is not None:
            return ZonalKernel(self.profile, length, product)
        assert self.custom is not None
        return self.custom(length.dtype)
