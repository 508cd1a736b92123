"""Chooses inducing points among the rows of a sample, by pivoted Cholesky."""

from functools import lru_cache
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._math.kernels import KernelFamily

_MIN_CANDIDATES = 2048
# Up to this many points, XLA takes longer to compile the loop than it saves.
_FEW_POINTS = 256


@lru_cache(maxsize=32)
def _pivot_finder(family: KernelFamily, size: int, width: int, count: int) -> Any:
    def pivots(candidates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        kernel = family.at(tf.constant(family.usual_length, candidates.dtype))
        matrix = tfp.experimental.linalg.LinearOperatorPSDKernel(kernel, candidates)
        factor, rank, _ = tfp.math.low_rank_cholesky(matrix, count, trace_rtol=1e-12)
        # TFP does not return the pivots, but each holds the largest entry of its column.
        return tf.argmax(factor, 0), rank

    compiled = tf.function(pivots, jit_compile=count > _FEW_POINTS, autograph=False)
    return compiled.get_concrete_function(tf.TensorSpec([size, width], tf.float64))


def choose_points(family: KernelFamily, rows: tf.Tensor, count: int) -> tf.Tensor:
    """At most `count` distinct rows that leave the least prior variance unexplained."""
    if len(rows) <= count:
        return rows
    most = max(_MIN_CANDIDATES, 3 * count)
    # Repeating rows up to a power of two lets similar sample sizes share one trace.
    size = min(most, 1 << (len(rows) - 1).bit_length())
    index = tf.range(size) % len(rows)
    pivots, rank = _pivot_finder(family, size, rows.shape[1], count)(tf.gather(rows, index))
    return tf.gather(rows, tf.unique(tf.gather(index, pivots[:rank])).y)
