"""Matrix products and factors that hold up in the precision at hand."""

from collections.abc import Callable

import tensorflow as tf

Product = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

_TF32_MASK = ~(2**13 - 1)


def _tf32_parts(matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    bits = tf.bitcast(tf.stop_gradient(matrix), tf.int32)
    high = tf.bitcast(tf.bitwise.bitwise_and(bits, _TF32_MASK), tf.float32)
    return high, matrix - high


def split_product(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """`left @ right` in float32, accurate even where a GPU rounds the factors to TF32."""
    (left_high, left_low), (right_high, right_low) = _tf32_parts(left), _tf32_parts(right)
    return left_high @ right_high + (left_low @ right_high + left_high @ right_low)


def _coarse_and_fine(matrix: tf.Tensor, axis: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The first part keeps 7 or 8 bits of the largest entry along `axis`, and is on its grid."""
    large = tf.stop_gradient(tf.reduce_max(tf.abs(matrix), axis, keepdims=True)) * 2**16
    # The maximum keeps a converter from cancelling the sum, whose rounding is the point.
    coarse = tf.maximum(matrix + large, 0) - large
    return coarse, matrix - coarse


def careful_product(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """`left @ right` in float32, where the terms cancel: the coarse parts' sums are exact.

    With this product the GP also widens its variance by what rounding can still do to it.
    """
    (left_coarse, left_fine), (coarse, fine) = _coarse_and_fine(left, 1), _coarse_and_fine(right, 0)
    return left_coarse @ coarse + (left_fine @ coarse + left @ fine)


def product_for_this_machine() -> Product:
    """`k - Q` cancels, so the 10 bits of TF32 are too few for it."""
    tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    return split_product if tf32 and tf.config.get_visible_devices("GPU") else tf.matmul


def squared_norm(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(rows), -1, keepdims=True)


def add_diagonal(matrix: tf.Tensor, diagonal: tf.Tensor | float) -> tf.Tensor:
    return tf.linalg.set_diag(matrix, tf.linalg.diag_part(matrix) + diagonal)


def whitener(matrix: tf.Tensor) -> tf.Tensor:
    """`W` with `W Wᵀ = matrix⁻¹`, from one Cholesky factor."""
    factor = tf.linalg.LinearOperatorLowerTriangular(tf.linalg.cholesky(matrix))
    return tf.transpose(factor.solve(tf.eye(len(matrix), dtype=matrix.dtype)))


def pad_to(tensor: tf.Tensor, *shape: int) -> tf.Tensor:
    """Fills up with zeros, since the layer's weights have fixed shapes."""
    return tf.pad(tensor, [(0, want - has) for want, has in zip(shape, tensor.shape, strict=True)])
