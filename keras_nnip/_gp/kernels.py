"""Zonal kernels `k = r r' κ(u·u')`, where `r u` is the input with a 1 appended.

The radial factor lets the variance keep growing far from the data, as a ReLU network's error does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._core.arithmetic import Arithmetic, matmul
from keras_nnip._core.linalg import squared_norm

psd = tfp.math.psd_kernels
Kernel: TypeAlias = tfp.math.psd_kernels.PositiveSemidefiniteKernel
# κ, from the versine `1 - u·u'` and a length scale. A cosine would round the near ones to 1.
Profile = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def _angle_terms(versine: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    sine, cosine = tf.sqrt(tf.maximum(versine * (2 - versine), 1e-30)), 1 - versine
    # LiteRT has no `acos`.
    order_zero = 1 - tf.atan2(sine, cosine) / np.pi
    return order_zero, cosine * order_zero + sine / np.pi


def arc_cosine(versine: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    return _angle_terms(versine)[1]


def neural_tangent(versine: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    order_zero, order_one = _angle_terms(versine)
    return (order_one + (1 - versine) * order_zero) / 2


def _of_chord(stationary: type) -> Profile:
    def profile(versine: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        # TFP's own `matrix` would take no notice of `Arithmetic`.
        kernel = stationary(length_scale=length)
        return kernel._apply_with_distance(None, None, 2 * tf.nn.relu(versine))

    return profile


matern12, rbf = _of_chord(psd.MaternOneHalf), _of_chord(psd.ExponentiatedQuadratic)


def _chord(versine: tf.Tensor, scale: tf.Tensor | float) -> tf.Tensor:
    # The floor keeps the gradient finite on top of an inducing point.
    return tf.sqrt(tf.maximum(versine, 1e-30)) * (2**0.5 * scale)


def three_halves(scaled: tf.Tensor) -> tf.Tensor:
    """Matérn-3/2, from `√3 r`. TFP's smoother Matérns use `log1p`, which ONNX lacks."""
    return (1 + scaled) * tf.exp(-scaled)


def matern32(versine: tf.Tensor, length: tf.Tensor | float) -> tf.Tensor:
    return three_halves(_chord(versine, 3**0.5 / length))


def matern52(versine: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    exponent = _chord(versine, -(5**0.5) / length)
    return (1 + (versine * (10 / 3 / tf.square(length)) - exponent)) * tf.exp(exponent)


def polar(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Radius `[..., 1]` and direction `[..., E + 1]` of `x` with a 1 appended."""
    radius = tf.sqrt(squared_norm(x) + 1)
    return radius, tf.concat([x, tf.ones_like(radius)], -1) / radius


class ZonalKernel(Kernel):
    """A TFP kernel whose matrix is one product and one elementwise pass."""

    def __init__(self, profile: Profile, length: tf.Tensor) -> None:
        self.profile, self.length = profile, length
        super().__init__(feature_ndims=1, dtype=length.dtype, name="ZonalKernel", parameters={})

    def _batch_shape(self) -> tf.TensorShape:
        return tf.TensorShape([])

    def _batch_shape_tensor(self) -> tf.Tensor:
        return tf.zeros([0], tf.int32)

    def _apply(self, x1: tf.Tensor, x2: tf.Tensor, example_ndims: int = 0) -> tf.Tensor:
        (r1, u1), (r2, u2) = polar(x1), polar(x2)
        return (r1 * r2)[..., 0] * self.profile(1 - tf.reduce_sum(u1 * u2, -1), self.length)

    def _matrix(self, x1: tf.Tensor, x2: tf.Tensor) -> tf.Tensor:
        (r1, u1), (r2, u2) = polar(x1), polar(x2)
        if Arithmetic.current().margin:
            versine = tf.reduce_sum(tf.square(u1[:, None] - u2), -1) / 2
        else:
            # The product takes the 1 too, which saves a pass over the matrix.
            left = tf.concat([u1, tf.ones_like(r1)], -1)
            right = tf.concat([-u2, tf.ones_like(r2)], -1)
            versine = matmul(left, tf.linalg.matrix_transpose(right))
        return r1 * self.profile(versine, self.length) * tf.linalg.matrix_transpose(r2)


class _PlainMatern(psd.MaternThreeHalves):  # type: ignore[name-defined]
    def _apply_with_distance(
        self, x1: tf.Tensor, x2: tf.Tensor, squares: tf.Tensor, **_: object
    ) -> tf.Tensor:
        return matern32(squares / 2, 1.0)


class KernelMatrix(tfp.experimental.linalg.LinearOperatorPSDKernel):
    def _to_dense(self) -> tf.Tensor:
        """The matrix itself. TFP would multiply it by the identity, at the cost of all the sums."""
        return self._kernel().matrix(*self._x1_x2())


@dataclass(frozen=True)
class KernelFamily:
    """A kernel up to its length scale: zonal with a `profile`, or else a `custom` one of TFP's."""

    profile: Profile | None = None
    lengths: tuple[float, ...] = (1.0,)
    custom: Callable[[tf.DType], Kernel] | None = None
    compiles: bool = True  # whether XLA is known to take it

    @property
    def usual_length(self) -> float:
        return min(self.lengths, key=lambda length: abs(np.log(length)))

    def at(self, length: tf.Tensor) -> Kernel:
        if self.profile is not None:
            return ZonalKernel(self.profile, length)
        assert self.custom is not None
        return self.custom(length.dtype)

    def operator(
        self, length: tf.Tensor, x1: tf.Tensor, x2: tf.Tensor | None = None
    ) -> KernelMatrix:
        """The kernel's matrix, as TFP's linear operator."""
        return KernelMatrix(self.at(length), x1, x2)


# For means alone, which need not grow far from the data.
PLAIN_MATERN = KernelFamily(custom=lambda dtype: _PlainMatern())
