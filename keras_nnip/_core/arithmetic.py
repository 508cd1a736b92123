"""How the head multiplies matrices.

The variance `k - Q` is a difference of nearly equal numbers, so it shows every lost bit.
"""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import tensorflow as tf

_TF32_MASK = ~(2**13 - 1)


class Arithmetic(enum.Enum):
    """Like a device, it is chosen for a block of code: `with arithmetic.in_use():`."""

    FLOAT64 = enum.auto()
    FLOAT32 = enum.auto()
    # Float32 with three products for each, which restores the bits that a GPU's TF32 drops.
    SPLIT = enum.auto()
    # Float32 where float64 is needed but missing, as in LiteRT. Sums that cancel are made exact,
    # and the variance is widened by what rounding can still do to it.
    COMPENSATED = enum.auto()
    # The same, with the variance narrowed by as much. The exact answer lies between the two.
    COMPENSATED_LOW = enum.auto()

    @property
    def margin(self) -> int:
        """The sign of the allowance for rounding. It is 0 where there is no compensation."""
        return {Arithmetic.COMPENSATED: 1, Arithmetic.COMPENSATED_LOW: -1}.get(self, 0)

    @property
    def dtype(self) -> tf.DType:
        return tf.float64 if self is Arithmetic.FLOAT64 else tf.float32

    @classmethod
    def float32_here(cls) -> "Arithmetic":
        """The quickest that has all of float32's bits on this machine."""
        tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        return cls.SPLIT if tf32 and tf.config.get_visible_devices("GPU") else cls.FLOAT32

    @staticmethod
    def current() -> "Arithmetic":
        return _CURRENT.get()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For this thread only. A trace keeps the arithmetic that it was made under."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT = ContextVar("arithmetic", default=Arithmetic.FLOAT64)


def _tf32_parts(matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The first part has only the bits that TF32 keeps."""
    bits = tf.bitcast(tf.stop_gradient(matrix), tf.int32)
    high = tf.bitcast(tf.bitwise.bitwise_and(bits, _TF32_MASK), tf.float32)
    return high, matrix - high


def _coarse_parts(matrix: tf.Tensor, axis: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The first part keeps 7 or 8 bits of the largest entry along `axis`, so its sums are exact."""
    large = tf.stop_gradient(tf.reduce_max(tf.abs(matrix), axis, keepdims=True)) * 2**16
    # The maximum keeps a converter from cancelling the sum, whose rounding is the point.
    coarse = tf.maximum(matrix + large, 0) - large
    return coarse, matrix - coarse


def matmul(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """`left @ right`, in the arithmetic that is in use."""
    if Arithmetic.current() is Arithmetic.SPLIT:
        (left_high, left_low), (high, low) = _tf32_parts(left), _tf32_parts(right)
        return left_high @ high + (left_low @ high + left_high @ low)
    if Arithmetic.current().margin:
        (left_coarse, left_fine), (coarse, fine) = _coarse_parts(left, 1), _coarse_parts(right, 0)
        return left_coarse @ coarse + (left_fine @ coarse + left @ fine)
    return tf.matmul(left, right)
